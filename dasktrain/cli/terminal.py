"""Printing untrusted text safely, to a stream that may be closed or lack Unicode."""

from __future__ import annotations

import os
import re
import sys
from typing import TextIO

from dasktrain.errors import DasktrainError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot send commands to a terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write_line(text: str, stream: TextIO | None = None, *, is_result: bool = False) -> bool:
    """Print `text`. Returns false if the write fails, as when the reader has closed its pipe.

    `is_result` marks output that is the point of the command. Failing to write that raises
    `DasktrainError`, unless the cause is a closed pipe.
    """
    stream = stream or sys.stdout
    if stream is None:  # the command was started with stdout closed
        return False
    try:
        print(encodable(printable(text), stream), file=stream, flush=True)
    except OSError as error:
        silence(stream)
        if is_result and not isinstance(error, BrokenPipeError):
            raise DasktrainError(f"the output could not be written: {error.strerror}") from None
        return False
    return True


def silence(stream: TextIO) -> None:
    """Point a stream that can no longer be written at /dev/null.

    The run continues without its output, since master.log has all the messages.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def can_redraw() -> bool:
    """Whether stdout is a terminal with cursor control, and this process is in its foreground."""
    if sys.stdout is None or not sys.stdout.isatty():
        return False
    try:
        in_front = os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    except OSError:  # under `dasktrain.run`, the master runs in another process session
        in_front = True
    return in_front and os.environ.get("TERM") not in ("dumb", "unknown")
