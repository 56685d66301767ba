"""Following the runs of a folder: each event is read once, and a damaged run harms no other."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from dasktrain.errors import DasktrainError, InputError
from dasktrain.project.markers import REPORTS
from dasktrain.results.finding import Overview, overview, run_folders
from dasktrain.results.run import describe
from dasktrain.results.server.pacing import PacedAnalyses
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from dasktrain.store.reading import RunReader
from dasktrain.views.records import Describer

_IDLE_SECONDS = 30
"""A run's state is dropped from memory once no page has asked for it for this long."""
_FIRST_BYTES = 64
"""These bytes of a journal hold the checksum of its first event, and so tell runs apart."""


class Followed:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.used = 0.0
        self._overview: tuple[object, Overview] | None = None
        self._problem: tuple[object, str] | None = None
        self.forget()

    def forget(self) -> None:
        self._reader, self.analyses = RunReader(self.folder), PacedAnalyses()
        self._beginning = b""

    def describer(self) -> Describer:
        """The run as it is now. Raises `InputError` if it is damaged or gone."""
        self.used = time.monotonic()
        if self._problem and self._problem[0] == self._stamp():
            raise InputError(self._problem[1])
        try:
            self._start_over_if_replaced()
            return describe(self._reader)
        except Exception as error:  # a journal can be damaged in ways that its checksums miss
            is_worded = isinstance(error, DasktrainError | OSError)
            problem = str(error) if is_worded else f"{self.folder.root} is damaged: {error!r}"
            self.forget()
            self._problem = self._stamp(), problem
            raise InputError(problem) from None

    def overview(self) -> Overview:
        stamp = self._stamp()
        if not (self._overview and self._overview[0] == stamp):
            is_viewed = self._reader.state is not None
            try:
                self._overview = stamp, overview(describer := self.describer())
            except InputError as error:
                return Overview("unreadable", 0, "", 0, str(error))
            if not (describer.alive or is_viewed):
                self.forget()
        return self._overview[1]

    def _start_over_if_replaced(self) -> None:
        """Start over if the folder holds another run, or an earlier state, as from a backup."""
        with self.folder.reports.open("rb") as file:
            beginning = file.read(_FIRST_BYTES)
        journals = [self._reader.run_journal, *self._reader.step_journals.values()]
        has_shrunk = any(_size_of(each.path) < each.offset for each in journals)
        if has_shrunk or not beginning.startswith(self._beginning):
            self.forget()
        self._beginning = beginning

    def _stamp(self) -> object:
        stamps: list[object] = []
        with contextlib.suppress(OSError, InputError):
            stamps.append(live_master(self.folder) is not None)
            for path in (self.folder.reports, *sorted(self.folder.output.glob(f"*/{REPORTS}"))):
                stamps.append((path, (status := path.stat()).st_size, status.st_ctime_ns))
        return stamps


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


class Runs:
    """The runs of a folder, by their path within it. No other name leads to any file."""

    def __init__(self, folder: Path) -> None:
        self.root = folder.expanduser().resolve()
        self._known: dict[str, Followed] = {}
        self.refresh()

    def refresh(self) -> dict[str, Followed]:
        found = {os.path.relpath(each.root, self.root): each for each in run_folders(self.root)}
        self._known = {name: self._known.get(name) or Followed(found[name]) for name in found}
        return self._known

    def named(self, name: str) -> Followed | None:
        return self._known.get(name) or self.refresh().get(name)

    def forget_idle(self) -> None:
        for each in self._known.values():
            if each.used and time.monotonic() - each.used > _IDLE_SECONDS:
                each.forget()
                each.used = 0.0
