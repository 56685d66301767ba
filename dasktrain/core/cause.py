"""Why a trial failed, in one line."""

from __future__ import annotations

import re

_EXCEPTION = re.compile(r"^([\w.<>]+:\s*\S.*(?:(?<=:)\s+.+)?|[\w.<>]+:?$)", re.MULTILINE)
_NUMBER = re.compile(
    r"0x[0-9a-f]{4,}|[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?(?: ?(?:[kmgt]i?b|bytes)\b)?", re.IGNORECASE
)


def cause(message: str | None) -> str:
    """The line of a traceback that names its last exception, or any other message's last line.

    A traceback's own last line would not do: an exception's text may span several lines and end in
    general advice, as torch's often does.
    """
    _, frame, rest = (message or "").rpartition('\n  File "')
    if frame and (found := _EXCEPTION.search(rest)):
        return re.sub(r"\s*\n\s*", " ", found[0])
    return "".join((message or "").rstrip().splitlines()[-1:])


def without_numbers(line: str) -> str:
    """Text that is equal for causes that differ only in numbers, sizes or memory addresses."""
    return _NUMBER.sub("0", line)
