"""The entry point of a Slurm or Grid Engine job: a worker on the job's cores and GPUs."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, InputError, Interrupted


def gpu_ids(listed: str, most: int, names: Mapping[str, str] | None = None) -> list[str]:
    """Convert a batch system's GPU list, such as "0,1" or "gpu2 gpu3", to CUDA device ids.

    A site may name its GPUs freely, and count from 1, so other names must be mapped in `names`.
    """
    ids = []
    for entry in filter(None, re.split(r"[\s,]+", listed)):
        if names and entry in names:
            ids.append(names[entry])
        elif entry.startswith(("GPU-", "MIG-")):
            ids.append(entry)
        elif numbered := re.fullmatch(r"(\d+)" if names else r"(?:gpu|/dev/nvidia)?(\d+)", entry):
            ids.append(str(int(numbered[1])))
        elif entry not in ("-1", "NoDevFiles"):  # how batch systems spell "no GPU"
            raise InputError(
                f'the queue gave this job the GPU "{entry}", and which GPU that is cannot be '
                f"told; say it in the pipeline, as in queues.gpu_names: {{{entry}: 0}}"
            )
    return list(dict.fromkeys(ids))[:most]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("join_file", type=Path)
    parser.add_argument("--job", required=True)
    parser.add_argument("--wait", type=float, required=True)
    parser.add_argument("--cpus", type=int, required=True)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--cards", default="")
    parser.add_argument("--names", type=json.loads)
    parser.add_argument("--label", action="append", default=[])
    given = parser.parse_args()

    from dasktrain.cli.worker import serve_node

    try:
        serve_node(
            given.join_file,
            cpus=given.cpus,
            gpu_ids=",".join(gpu_ids(given.cards, given.gpus, given.names)),
            labels=given.label,
            cache_size="20GB",
            wait=given.wait,
            job=given.job,
        )
    except Interrupted as stopped:  # as at the wall time, which the queue should not log as failed
        write_line(str(stopped))
    except DasktrainError as error:
        write_line(str(error), sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
