"""The command's entry point, and its exit status.

This module imports almost nothing, so that a Ctrl-C during start-up is handled like any other.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Callable

_GC_THRESHOLD = 50_000
"""At the usual 700, the garbage collector keeps scanning imports and the run's state."""


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    _interruptible(_command)


def detached_main() -> None:
    """Entry point for the master that `--detach` starts."""
    from dasktrain.cli.detached import serve

    gc.set_threshold(_GC_THRESHOLD)
    _interruptible(lambda: _reporting_errors(serve))


def _command() -> None:
    from dasktrain.cli.commands import app

    _reporting_errors(lambda: app(prog_name="dasktrain"))


def _reporting_errors(command: Callable[[], None]) -> None:
    from dasktrain.cli.terminal import write_line
    from dasktrain.errors import DasktrainError, Interrupted

    try:
        command()
    except Interrupted as stopped:
        write_line(f"{stopped}; the same command continues", sys.stderr)
        sys.exit(stopped.exit_status)
    except DasktrainError as error:
        write_line(str(error), sys.stderr)
        sys.exit(error.exit_status)


def child_main(descriptor: int) -> None:
    """Entry point for `dasktrain.run`: read a `Request` from stdin, and run a master for it.

    The run folder's path, or the error, is pickled to the file `descriptor`.
    """
    _interruptible(lambda: _serve(descriptor))


def _serve(descriptor: int) -> None:
    import pickle

    from dasktrain.runner import linux

    linux.die_with_parent()
    os.set_inheritable(descriptor, False)

    from dasktrain.cli.progress import Progress
    from dasktrain.errors import DasktrainError
    from dasktrain.launch.launch import launch

    answer: object
    try:
        answer = launch(pickle.load(sys.stdin.buffer), Progress()).root
    except DasktrainError as error:
        answer = error
    with open(descriptor, "wb") as file:
        pickle.dump(answer, file)


def _interruptible(work: Callable[[], None]) -> None:
    """Run `work` as the process's main function.

    SIGINT or SIGTERM unwinds `work`, and the process then exits with no traceback.
    """
    numbers = (signal.SIGINT, signal.SIGTERM)
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def on_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        # The signal arrived during a finalizer, where Python ignores exceptions. Without this exit
        # the command would keep running.
        if unraisable.exc_type is KeyboardInterrupt:
            os._exit(128 + (received or [signal.SIGINT])[0])
        sys.__unraisablehook__(unraisable)

    try:
        try:
            sys.unraisablehook = on_unraisable
            for number in numbers:
                signal.signal(number, unwind)
            work()
        finally:
            for number in numbers:
                signal.signal(number, lambda number, _: os._exit(128 + number))
    except BaseException as error:
        # A library interrupted during its import may turn KeyboardInterrupt into any exception.
        if received or isinstance(error, KeyboardInterrupt):
            sys.exit(128 + (received or [signal.SIGINT])[0])
        raise
