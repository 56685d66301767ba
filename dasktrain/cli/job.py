"""What a queue job's script starts: a worker with the cores and GPUs that the job was given."""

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
    """CUDA's ids for a queue's list of GPUs, such as "0,1", "gpu2 gpu3" or "GPU-8f2e...".

    A site may call its GPUs what it likes, and count from 1. So any other name needs `names`.
    """
    ids = []
    for entry in filter(None, re.split(r"[\s,]+", listed)):
        if names and entry in names:
            ids.append(names[entry])
        elif entry.startswith(("GPU-", "MIG-")):
            ids.append(entry)
        elif numbered := re.fullmatch(r"(\d+)" if names else r"(?:gpu|/dev/nvidia)?(\d+)", entry):
            ids.append(str(int(numbered[1])))
        elif entry not in ("-1", "NoDevFiles"):  # a queue's ways to say "none"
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
    given = parser.parse_args()

    from dasktrain.cli.worker import serve_node

    try:
        serve_node(
            given.join_file,
            cpus=given.cpus,
            gpu_ids=",".join(gpu_ids(given.cards, given.gpus, given.names)),
            scratch=None,
            cache_size="20GB",
            wait=given.wait,
            address=None,
            job=given.job,
        )
    except Interrupted as stopped:  # as before its wall time: the queue need not report a failure
        write_line(str(stopped))
    except DasktrainError as error:
        write_line(str(error), sys.stderr)
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
