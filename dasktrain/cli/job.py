"""What a queue job's script starts: a worker with the cores and cards that the job was given."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import DasktrainError, Interrupted


def card_ids(listed: str, most: int) -> list[str]:
    """CUDA's ids for a queue's list of cards, such as "0,1", "gpu2 gpu3" or "GPU-8f2e..."."""
    ids = []
    for entry in re.split(r"[\s,]+", listed):
        if entry.startswith(("GPU-", "MIG-")):
            ids.append(entry)
        elif numbered := re.fullmatch(r"(?:[A-Za-z/][A-Za-z/_-]*)?(\d+)", entry):
            ids.append(str(int(numbered[1])))
    return list(dict.fromkeys(ids))[:most]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("join_file", type=Path)
    parser.add_argument("--job", required=True)
    parser.add_argument("--wait", type=float, required=True)
    parser.add_argument("--cpus", type=int, required=True)
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--cards", default="")
    given = parser.parse_args()

    from dasktrain.cli.worker import serve_node

    try:
        serve_node(
            given.join_file,
            cpus=given.cpus,
            gpu_ids=",".join(card_ids(given.cards, given.gpus)),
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
