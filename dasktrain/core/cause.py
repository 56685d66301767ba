"""Why a trial failed, in one line."""

from __future__ import annotations

import re

_EXCEPTION = re.compile(r"^([\w.<>]+:\s*\S.*(?:(?<=:)\s+.+)?|[\w.<>]+:?$)", re.MULTILINE)


def cause(message: str | None) -> str:
    """The line of a traceback that names its last exception, or any other message's last line.

    A traceback's own last line would not do: an exception's text may span several lines and end in
    general advice, as torch's often does. An exception without a text, as of a bare `assert`, gets
    its file and line instead.
    """
    _, frame, rest = (message or "").rpartition('\n  File "')
    if frame and (found := _EXCEPTION.search(rest)):
        place = re.match(r'(?:.*/)?(.*)", line (\d+)', rest)
        if place and ":" not in found[0].rstrip(":"):
            return f"{found[0].rstrip(':')} at {place[1]}:{place[2]}"
        return re.sub(r"\s*\n\s*", " ", found[0])
    return "".join((message or "").rstrip().splitlines()[-1:])
