"""Why a trial failed, in one line."""

from __future__ import annotations

import re

_EXCEPTION = re.compile(r"^([\w.<>]+:\s*\S.*(?:(?<=:)\s+.+)?|[\w.<>]+:?$)", re.MULTILINE)


def cause(message: str | None) -> str:
    """The line of a traceback that names its last exception; of any other message, the last.

    An exception's text may go on for lines, as torch's do, and end in general advice.
    """
    _, frame, rest = (message or "").rpartition('\n  File "')
    if frame and (found := _EXCEPTION.search(rest)):
        return re.sub(r"\s*\n\s*", " ", found[0])
    return "".join((message or "").rstrip().splitlines()[-1:])
