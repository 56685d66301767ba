"""The debugger under `dasktrain rerun`, in a trial's own process or a script's."""

from __future__ import annotations

import os
import sys
import time

from .patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

VARIABLE = "DASKTRAIN_PDB"
PID_FILE = "DASKTRAIN_DEBUGGER"
"""Set if standard input is a terminal. Ctrl-C goes to the process whose pid is in this file."""
_RELAY_SECONDS = 0.3
"""The time for the trial's last output to reach the terminal, ahead of the prompt."""


def lend_terminal() -> None:
    """Let pdb write straight to the terminal, as its line editing needs, and not to the log."""
    if PID_FILE in os.environ:
        when_imported("pdb", lambda pdb: wrap(pdb.Pdb, "interaction", _on_the_terminal))


def _on_the_terminal(interaction: Any, *arguments: Any) -> None:
    if not os.isatty(0) or os.isatty(1):
        interaction(*arguments)
        return
    import contextlib

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    time.sleep(_RELAY_SECONDS)
    logs = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    terminal = os.open(os.ttyname(0), os.O_WRONLY | os.O_NOCTTY)
    try:
        with open(os.environ[PID_FILE], "w") as file:
            file.write(str(os.getpid()))
        for descriptor in logs:
            os.dup2(terminal, descriptor)
        interaction(*arguments)
    finally:
        sys.stdout.flush()
        os.remove(os.environ[PID_FILE])
        for descriptor, log in logs.items():
            os.dup2(log, descriptor)
        for descriptor in (terminal, *logs.values()):
            os.close(descriptor)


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
