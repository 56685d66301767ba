"""The post-mortem debugger of `dasktrain rerun --pdb`, in a trial's own process or a script's."""

from __future__ import annotations

import os
import sys
from types import TracebackType

VARIABLE = "DASKTRAIN_PDB"


def is_wanted() -> bool:
    return VARIABLE in os.environ


def post_mortem(error: BaseException, description: str = "") -> None:
    import bdb
    import pdb

    # A launcher only repeats the error of its rank, which has been debugged.
    is_relayed = type(error).__name__ == "ChildFailedError"
    if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit) and not is_relayed:
        print(description, file=sys.stderr, flush=True)
        pdb.post_mortem(error.__traceback__)


def install() -> None:
    """Debug whatever exception ends this script."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print the error and exit
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        post_mortem(error)

    sys.excepthook = hook
