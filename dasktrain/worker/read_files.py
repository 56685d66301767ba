"""Tracking the project files that trials read, beyond the data files that the pipeline names."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from inotify_simple import Event, INotify, flags

from dasktrain.errors import InputError
from dasktrain.project.data_files import Stamp, is_within, listing_name, stamp
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS, LOGS_AND_SCRIPTS
from dasktrain.protocol.file_messages import Bundle, FilesRead, GetFilesRead
from dasktrain.protocol.link import Caller
from dasktrain.spec.checks.credentials import holds_only_credentials
from dasktrain.threads import in_daemon_thread
from dasktrain.worker.file_watch import SWEEP_INTERVAL_FACTOR, Edited

_FEW_FILES = 1000
_READS, _REMOVED = (int(flags.ACCESS), int(flags.CLOSE_NOWRITE)), int(flags.IGNORED)
_READ_BY_GIT = re.compile(r"(^|/)\.|\.(md|rst|tex|ipynb|ya?ml|toml|lock)$")
"""Files whose inotify reads are ignored, as loggers run `git diff`. Reads from Python count."""


class Read(NamedTuple):
    name: str
    """The file's path, relative to the project folder."""
    seen: tuple[int, ...] | None
    """The file's size, modification time and change time as the trial opened it, if known."""


class KernelReads:
    """The inotify instance of one runner, whose watches `isolation/read_watch.py` adds."""

    def __init__(self) -> None:
        self._inotify = None
        with contextlib.suppress(OSError):  # the user's limit on instances has been reached
            self._inotify = INotify()
        self.descriptors = [self._inotify.fileno()] if self._inotify else []
        self._watches: dict[int, str] = {}
        self._settled: set[tuple[int, str]] = set()
        """The files that the current trial has touched. Only a file's first event counts."""

    def add_watches(self, names: Mapping[str, str]) -> None:
        self._watches |= {int(watch): name for watch, name in names.items()}

    def begin_trial(self) -> None:
        self._settled.clear()

    def take(self) -> list[Event]:
        return self._inotify.read(timeout=0) if self._inotify else []

    def reads_among(self, events: Iterable[Event]) -> Iterator[Read]:
        for watch, mask, _, entry in events:
            if mask & _REMOVED:
                self._watches.pop(watch, None)
            elif watch in self._watches and (watch, entry) not in self._settled:
                self._settled.add((watch, entry))
                name = os.path.join(self._watches[watch], entry).rstrip("/")
                is_others = name.endswith(LOGS_AND_SCRIPTS) or _READ_BY_GIT.search(name)
                if mask in _READS and not is_others:
                    yield Read(name, None)

    def close(self) -> None:
        if inotify := self._inotify:
            self._inotify = None
            threading.Thread(target=inotify.close, daemon=True).start()  # closing takes ms


class ReadFiles:
    """Detects edits to the project files that trials read, and raises `Edited` for them.

    A file's hash goes to the master at its first read. The file is checked again at each later
    read, and periodically, in case a trial holds it open.
    """

    def __init__(self, link: Caller, project: Path, bundle: Bundle) -> None:
        self._link, self._project, self._head_project = link, project, Path(bundle.project)
        self._code = {file.name for file in bundle.code}
        self._named = {os.path.normpath(project / file.name) for file in bundle.data}
        self._writable = bundle.writable
        self._stamps: dict[str, Stamp] = {}
        """The size, times and hash of each file that this node has declared to the master."""
        self._recorded: Mapping[str, Stamp] | None = None
        """The stamps that the run has already recorded, which spare this node the hashing."""
        self._listed: set[str] = set()
        self._patterns: dict[str, set[str]] = {}
        """By folder, patterns such as `data/*.csv` that match a file that a trial has read."""
        self._is_foreign = functools.cache(self._is_foreign_folder)
        self._lock = asyncio.Lock()
        self._next_sweep = 0.0

    async def check(
        self, reads: Collection[Read], listed: Collection[str], since: int, *, before_saving: bool
    ) -> None:
        """Check the files read and folders listed by a trial that began at `since` (in ns)."""
        reads = [read for read in reads if read.name not in self._code]
        self._listed.update(listed)
        is_few = len(self._stamps) <= _FEW_FILES
        is_due = (before_saving and is_few) or time.monotonic() > self._next_sweep
        if not (reads or (listed and self._patterns) or (is_due and self._stamps)):
            return
        async with self._lock:
            if self._recorded is None:
                self._recorded = await self._link.call(GetFilesRead())
            found = await in_daemon_thread(lambda: self._look(reads, since, sweep=is_due))
            new = {name: each for name, each in found.items() if name not in self._stamps}
            if new and (differing := await self._link.call(FilesRead(new))):
                raise Edited(differing)
            self._stamps |= found

    def _look(self, reads: Collection[Read], since: int, *, sweep: bool) -> dict[str, Stamp]:
        names = [read.name for read in set(reads) if self._is_new_input(read, since)]
        if self._project == self._head_project:  # a mirror's folders are incomplete
            patterns = (self._patterns.get(folder, ()) for folder in list(self._listed))
            names += [name for each in patterns for name in each if name not in self._stamps]
        found = dict(self._restamped(names))
        if sweep:
            start = time.monotonic()
            found |= self._restamped(list(self._stamps))
            self._next_sweep = start + SWEEP_INTERVAL_FACTOR * (time.monotonic() - start)
        return found

    def _is_new_input(self, read: Read, since: int) -> bool:
        """Whether a file that was read may need hashing. A trial's own output never does."""
        name, seen = read
        if known := self._stamps.get(name):
            return seen != (*known[:2], *known[3:])
        if is_within(name, self._writable) or self._is_foreign(os.path.dirname(name)):
            return False
        if holds_only_credentials(name):  # credentials get rotated, and a hash could leak them
            return False
        try:
            status = (self._root_of(name) / name).stat()
        except OSError:
            return False
        if not stat.S_ISREG(status.st_mode):
            return False
        if seen and seen[:2] != (status.st_size, status.st_mtime_ns):
            if seen[1] < since < status.st_ctime_ns:  # the file was replaced just after the read
                raise Edited(name)
            return False
        path = name
        while path and not path.startswith("../"):
            if pattern := listing_name(path):
                self._patterns.setdefault(os.path.dirname(path), set()).add(pattern)
            path = os.path.dirname(path)
        return os.path.normpath(self._project / name) not in self._named

    def _restamped(self, names: Collection[str]) -> Iterator[tuple[str, Stamp]]:
        """The size, times and hash of each file that is new or touched. Raises `Edited`."""
        for name in names:
            known = self._stamps.get(name)
            try:
                now = stamp(
                    self._root_of(name), name, self._stamps if known else self._recorded or {}
                )
            except InputError:
                if known:
                    raise Edited(name) from None
                continue  # the trial could not read the file either
            if known and known[2] != now[2]:
                raise Edited(name)
            if known != now:
                yield name, now

    def _root_of(self, name: str) -> Path:
        """The folder that `name` is relative to. Files outside the project are not mirrored."""
        return self._head_project if name.startswith("../") else self._project

    def _is_foreign_folder(self, name: str) -> bool:
        if not name or name.startswith(".."):
            return False
        if name.endswith(".egg-info"):  # every search for entry points reads such folders
            return True
        markers = (self._project / name / marker for marker in FOREIGN_FOLDER_MARKERS)
        return self._is_foreign(os.path.dirname(name)) or any(map(os.path.exists, markers))
