"""Taking a checkpoint of what a script saves, without ever taking a half-written save.

A script does not say when a save is complete. So its files are copied whenever no process has them
open, and the copy becomes the checkpoint once there is evidence that it was whole:

- it has the same files as the save before, at about their sizes, and the script has outlived it;
- or the script has since made a report, or has left the files alone for long;
- or the script has begun its next save;
- or the script has made it in answer to SIGTERM, and has then ended by itself.
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from dasktrain.isolation.view import Stamp
from dasktrain.runner.command.process import Process
from dasktrain.runner.command.workspace import Workspace, files_at
from dasktrain.spec.globs import match_of

QUIET_SECONDS = 30
_POLL_SECONDS = 0.05
_PAUSE_FOR_EACH_SECOND = 20
_STEADY_SECONDS = 0.1
_SURVIVAL_SECONDS = 0.25
"""A kill closes a file too. It takes a moment to show, above all through a launcher."""
_SAME_TIME_SECONDS = 0.2
"""A report is read some time after it is printed."""
_LEAST_SHARE_OF_SIZE = 0.75
_REPORTS_BEFORE_A_REMARK = 5
_LOG = re.compile(r"\.(out|csv|tsv|jsonl|wandb)$|tfevents|(^|[_.-])(logs?|stdout|stderr)([_.-]|$)")
_KEYS = ("checkpoint", "model")

Files = Mapping[Path, Stamp]
Sizes = dict[str, list[int]]
"""For each kind of file, the sizes of those that one save writes."""


@dataclass
class _Sighting:
    """One state of the saved files."""

    checkpoint: Files
    model: Files
    """Without the checkpoints, if those are in its folder."""
    reports: int = 0
    """How many reports had come when the state was first seen with its files closed."""
    last_reports: int = 0
    """How many had come when it was last seen."""
    earlier_reports: int = 0
    """How many had come before the writing that led to it began."""
    since: float = 0.0
    until: float = 0.0
    is_copied: bool = False
    saved_at: float = 0.0
    epoch: int | None = None
    """The epoch at which it has been committed."""

    @property
    def is_steady(self) -> bool:
        return self.until - self.since >= _STEADY_SECONDS


class Saves:
    """Its `watch` runs in a thread, so that a large copy does not keep the script from printing."""

    def __init__(
        self,
        workspace: Workspace,
        paths: Mapping[str, str],
        *,
        report_times: Callable[[], list[tuple[float, int]]],
        commit: Callable[[int], None],
    ) -> None:
        """`report_times` has to read all that the script has printed so far."""
        self._workspace, self._paths = workspace, paths
        self._report_times, self._commit_at = report_times, commit
        self._whole = self._seen = self._look()
        self._usual = {key: self._written(key, self._whole, _Sighting({}, {})) for key in _KEYS}
        """What the last whole save wrote."""
        self._writers: set[psutil.Process] = set()
        self._open_files: set[str] = set()
        self._has_remarked = False
        self.is_over = threading.Event()

    def watch(self, process: Process) -> None:
        pause = _POLL_SECONDS
        while not self.is_over.wait(pause):
            started = time.monotonic()
            now = self._look()
            pause = max(_POLL_SECONDS, _PAUSE_FOR_EACH_SECOND * (time.monotonic() - started))
            self._consider(now, process)
            self._remark_if_held_up()

    def state_at_rest(self, process: Process) -> _Sighting | None:
        """The saved files as they are now, unless the script may be in the middle of a save."""
        now, seen = self._look(), self._seen
        is_settled = _same(now, seen) and (seen is self._whole or seen.is_steady)
        return now if is_settled and not self._held(now, process) else None

    def take_the_last(self, process: Process, at_rest: _Sighting | None) -> None:
        """After a script has ended on SIGTERM. `at_rest` is from just before the signal."""
        now = self._look()
        if _same(now, self._whole):
            return
        now.last_reports = len(self._report_times())
        is_its_answer = at_rest is not None and not _same(now, at_rest)
        looks_whole = all(self._looks_whole(key, now) for key in _KEYS)
        if (is_its_answer or (looks_whole and process.status == 0)) and self._copy(now, process):
            self._commit(now)

    def _remark_if_held_up(self) -> None:
        waited = self._seen.last_reports - self._whole.last_reports
        is_saved = self._seen.checkpoint != self._whole.checkpoint
        if is_saved and waited >= _REPORTS_BEFORE_A_REMARK and not self._has_remarked:
            self._has_remarked = True
            cause = "no save could be told to be whole"
            if self._open_files:
                cause = f"the script has {min(self._open_files)} open"
            print(f"dasktrain: no checkpoint in {waited} reports, as {cause}", file=sys.stderr)

    def _look(self) -> _Sighting:
        checkpoint, model = map(self._files, _KEYS)
        return _Sighting(
            checkpoint, {p: stamp for p, stamp in model.items() if p not in checkpoint}
        )

    def _files(self, key: str) -> Files:
        """Logs within a folder are left out, since they are always open."""
        matches = self._workspace.matches(self._paths[key]) if key in self._paths else []
        return {
            path: stamp
            for match in matches
            for path, stamp in files_at(match).items()
            if path == match or not _LOG.search(path.name)
        }

    def _consider(self, now: _Sighting, process: Process) -> None:
        reports, clock, seen = len(self._report_times()), time.monotonic(), self._seen
        if not _same(now, seen):
            now.reports, now.since = reports, clock
            was_at_rest = seen is self._whole or seen.is_steady
            now.earlier_reports = seen.last_reports if was_at_rest else seen.earlier_reports
            if seen.is_copied and seen.epoch is None and self._is_followed_by_a_save(seen, now):
                self._commit(seen)
            seen = self._seen = now
        seen.last_reports = reports
        if seen is self._whole:
            if seen.epoch not in (None, self._epoch_of(seen)):  # its report came after it
                self._commit(seen)
            return
        if not seen.is_copied and not self._copy(seen, process):
            seen.reports, seen.since = reports, clock
            return
        seen.until = clock
        has_moved_on = reports > seen.reports or clock - seen.since > QUIET_SECONDS
        has_only_removed = seen.checkpoint.items() < self._whole.checkpoint.items()
        is_certain = has_moved_on and not has_only_removed and _same(self._look(), seen)
        if is_certain or (
            all(self._looks_whole(key, seen) for key in _KEYS) and self._is_outlived(process)
        ):
            self._commit(seen)

    def _held(self, seen: _Sighting, process: Process) -> list[tuple[psutil.Process, str]]:
        """The saved files that are open for writing, each with the process that has it."""
        saved = seen.checkpoint.keys() | seen.model.keys()
        return [
            (each, name)
            for each in process.descendants()
            for name in self._workspace.open_files(each.pid, saved)
        ]

    def _copy(self, seen: _Sighting, process: Process) -> bool:
        held, saved = self._held(seen, process), seen.checkpoint.keys() | seen.model.keys()
        self._writers |= {each for each, _ in held}
        self._open_files = {name for _, name in held}
        if held or not seen.checkpoint or any(map(_is_cut_short, saved)):
            return False
        self._workspace.files.keep()
        seen.is_copied = _same(self._look(), seen)
        return seen.is_copied

    def _written(self, key: str, seen: _Sighting, before: _Sighting | None = None) -> Sizes:
        """What has been written since `before`, or else since the last whole save."""
        sizes: Sizes = {}
        for name, size in self._changed(key, seen, before or self._whole).items():
            sizes.setdefault(_kind_of(name), []).append(size)
        return sizes

    def _changed(self, key: str, seen: _Sighting, before: _Sighting) -> dict[str, int]:
        return {
            str(path.relative_to(self._workspace.folder)): stamp[0]
            for path, stamp in getattr(seen, key).items()
            if getattr(before, key).get(path) != stamp
        }

    def _looks_whole(self, key: str, seen: _Sighting) -> bool:
        if getattr(seen, key) == getattr(self._whole, key):
            return True
        written = self._written(key, seen)
        if usual := self._usual[key]:
            return _covers(written, usual)
        # Of a first save there is no telling what belongs to it, unless one file is named.
        names = [path.name for path in getattr(seen, key)]
        return bool(written) and names == [self._paths[key].rpartition("/")[2]]

    def _is_outlived(self, process: Process) -> bool:
        if self.is_over.wait(_SURVIVAL_SECONDS) or process.status is not None:
            return False
        return all(map(_is_alive, self._writers))

    def _is_followed_by_a_save(self, seen: _Sighting, now: _Sighting) -> bool:
        """Whether its files are written again, or their like under another match of the glob.

        Their like within the same folder may be further parts of one save, unless each came with
        a report.
        """
        own = self._changed("checkpoint", seen, self._whole)
        pattern, kinds = self._paths["checkpoint"], set(map(_kind_of, own))
        each_has_a_report = seen.earlier_reports < seen.reports < now.reports
        matches = set() if each_has_a_report else {match_of(name, pattern) for name in own}
        following = [
            name in own or (_kind_of(name) in kinds and match_of(name, pattern) not in matches)
            for name in self._changed("checkpoint", now, seen)
        ]
        return seen.is_steady and bool(following) and all(following)

    def _commit(self, seen: _Sighting) -> None:
        if seen is not self._whole:
            self._usual = {key: self._written(key, seen) or self._usual[key] for key in _KEYS}
            seen.saved_at = max(mtime for _, mtime, _ in seen.checkpoint.values()) / 1e9
            self._whole, self._writers = seen, set()
        seen.epoch = self._epoch_of(seen)
        self._commit_at(seen.epoch)

    def _epoch_of(self, seen: _Sighting) -> int:
        """That of the report nearest in time, since a script may save before it prints or after."""
        newest_first = self._report_times()[: seen.last_reports][::-1]
        return min(newest_first, key=lambda r: max(abs(r[0] - seen.saved_at), _SAME_TIME_SECONDS))[
            1
        ]


def _same(one: _Sighting, other: _Sighting) -> bool:
    return (one.checkpoint, one.model) == (other.checkpoint, other.model)


def _kind_of(name: str) -> str:
    """A file's path, without the numbers that differ from one save to the next."""
    return re.sub(r"\d+", "#", name)


def _covers(written: Sizes, usual: Sizes) -> bool:
    return all(
        len(written.get(kind, ())) >= len(sizes)
        and sum(written[kind]) >= _LEAST_SHARE_OF_SIZE * sum(sizes)
        for kind, sizes in usual.items()
    )


def _is_cut_short(path: Path) -> bool:
    """`torch.save` and NumPy write zip files, whose end shows whether they are whole."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(file)
    return True


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
