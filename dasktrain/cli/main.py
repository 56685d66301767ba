"""Where the command starts, and its exit status. It imports next to nothing, so that a Ctrl-C
in its first moments is handled like any other."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable


def main() -> None:
    interruptible(_command)


def _command() -> None:
    from dasktrain.cli.commands import app
    from dasktrain.cli.terminal import write_line
    from dasktrain.errors import DasktrainError, Interrupted

    try:
        app(prog_name="dasktrain")
    except Interrupted as stopped:
        write_line(f"{stopped}; the same command continues", sys.stderr)
        sys.exit(stopped.exit_status)
    except DasktrainError as error:
        write_line(str(error), sys.stderr)
        sys.exit(error.exit_status)


def interruptible(work: Callable[[], None]) -> None:
    """Do a process's whole `work`. SIGINT or SIGTERM unwinds it, and exits with no traceback."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    def on_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        # It struck in a finalizer, which cannot raise, and the command would go on.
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
        # A library that is interrupted as it is imported may raise anything instead.
        if received or isinstance(error, KeyboardInterrupt):
            sys.exit(128 + (received or [signal.SIGINT])[0])
        raise
