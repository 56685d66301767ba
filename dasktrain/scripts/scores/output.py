"""What a command prints. All of it goes to the trial's log, and rank 0's is read for metrics."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import sys
from collections import deque
from pathlib import Path

from dasktrain.scripts.scores.values import LineReader, Values

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|[\x00\x08]")
"""Colours and moves of the cursor."""
_TORCHRUN_FAILURE = re.compile(r"api\.py:\d+\] failed \(exitcode: (-?\d+)\)")
_MAX_LINE = 100_000
_SHOWN_LINES, _SHOWN_WIDTH = 30, 300
_READS_AT_A_TIME = 4
"""Enough reads to empty a pipe, yet few enough that endless output blocks nothing else."""


class _Pipe:
    """A named pipe, so that a process which has not inherited it can open it too."""

    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        self.path = path
        self.descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rest = ""

    def lines(self, *, is_over: bool) -> list[str]:
        """The new lines, each with the newline or the carriage return that ends it."""
        data = b""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_READS_AT_A_TIME):
                data += os.read(self.descriptor, 1 << 16)
        unlogged = memoryview(data)
        while unlogged:
            unlogged = unlogged[os.write(sys.stderr.fileno(), unlogged) :]
        text = self._rest + self._decoder.decode(data)
        # A last carriage return waits for what follows, since that may be its newline.
        *parts, rest = re.split(r"(\r*+\n|\r++(?!\Z))", f"{text}\n" if is_over and text else text)
        self._rest = _shortened(rest)
        return [
            _shortened(line) + end[-1] for line, end in zip(parts[::2], parts[1::2], strict=True)
        ]


def _shortened(line: str) -> str:
    """Both ends of a very long line, without the two words that the cuts have split."""
    if len(line) <= _MAX_LINE:
        return line
    start, end = line[: _MAX_LINE // 4], line[-_MAX_LINE // 4 :]
    return f"{start.rpartition(' ')[0]} ... {end.partition(' ')[2] or end}"


def rank_status_in(line: str) -> int | None:
    """The exit status of the failed rank, if `line` is torchrun's failure message."""
    failure = _TORCHRUN_FAILURE.search(line)
    return int(failure[1]) if failure else None


class Output:
    def __init__(self, folder: Path, reader: LineReader | None) -> None:
        self.main, self.other_ranks = _Pipe(folder / "output"), _Pipe(folder / "other-ranks")
        self._reader = reader
        self._last_lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        self.rank_status: int | None = None
        """The exit status of the failed rank, as torchrun's failure message gives it."""

    def read(self, *, is_over: bool = False) -> list[Values]:
        """Log the new output lines, and return the metrics parsed from each of rank 0's."""
        found = []
        for pipe in (self.other_ranks, self.main):
            for raw in pipe.lines(is_over=is_over):
                line, is_redrawn = _ESCAPES.sub("", raw[:-1]), raw.endswith("\r")
                self._keep(line, is_redrawn)
                if self._reader and pipe is self.main and line:
                    found.append(self._reader.read(line, is_redrawn=is_redrawn))
        return found

    def _keep(self, line: str, is_redrawn: bool) -> None:
        if (status := rank_status_in(line)) is not None:
            self.rank_status = status  # torchrun's own traceback would hide the rank's
        elif line.strip() and not is_redrawn and self.rank_status is None:
            self._last_lines.append(line[:_SHOWN_WIDTH].rstrip())

    def ending(self, count: int = _SHOWN_LINES) -> list[str]:
        return list(self._last_lines)[-count:]

    def close(self) -> None:
        for pipe in (self.main, self.other_ranks):
            os.close(pipe.descriptor)
