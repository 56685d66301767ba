"""The ends of a run's logs, for a page that follows them."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path
from typing import NamedTuple

from dasktrain.protocol.trial_files import LOG
from dasktrain.views.records import Describer

_MOST_BYTES = 64 << 10
_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class WantedLog(NamedTuple):
    """The master's log, or a trial's or subtrial's, from the byte `offset` on."""

    offset: int
    step: str | None = None
    number: int = 0
    part: int = 0


class LogPiece(NamedTuple):
    start: int = 0
    end: int = 0
    text: str = ""


def read_log(describer: Describer, wanted: WantedLog) -> LogPiece:
    folder = describer.folder
    try:
        path = folder.master_log
        if wanted.step is not None:
            trial = describer.run.steps[wanted.step].trials[wanted.number]
            path = folder.trial(wanted.step, trial.trainings[wanted.part]) / LOG
        # A link could lead anywhere, as to join.json.
        if path.resolve() != folder.root.resolve() / path.relative_to(folder.root):
            return LogPiece()
        return _end_of(path, wanted.offset) if path.is_file() else LogPiece()
    except (LookupError, OSError, RuntimeError):
        return LogPiece()


def _end_of(path: Path, offset: int) -> LogPiece:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
        size = file.seek(0, os.SEEK_END)
        start = file.seek(max(0, size - _MOST_BYTES, offset if offset <= size else 0))
        text, length = codecs.utf_8_decode(file.read(size - start), "replace", False)
    return LogPiece(start, start + length, _COLOURS.sub("", text))
