"""The saves that a script makes at one path or glob, found by scanning its files."""

from __future__ import annotations

import contextlib
import re
import shutil
import time
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation.sandbox import Stamp
from dasktrain.protocol.trial_files import is_part_of
from dasktrain.runner.saving.pairing import Saved
from dasktrain.scripts.scores.reports import Reports
from dasktrain.scripts.workspace import Workspace, files_at
from dasktrain.spec.globs import match_of

_LOG = re.compile(r"\.(out|csv|tsv|jsonl|wandb)$|tfevents|(^|[_.-])(logs?|stdout|stderr)([_.-]|$)")
_LEAST_SHARE_OF_SIZE = 0.75
_TICK_SECONDS = 0.011
"""The wait before a file is rewritten, so that its mtime (in steps of up to 10 ms) changes."""

OpenFiles = Callable[[Collection[Path]], list[str]]
"""A function that returns those of the given files that the script has open for writing."""


@dataclass
class Save(Saved):
    number: int = 0
    match: str = ""
    """The saved file or folder, relative to the trial's working directory."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes written, by file name with its digits masked."""

    def is_past(self, reports: Reports) -> bool:
        """Whether the script has reported or trained since this save."""
        return self.after + self.during < len(reports.scores) or self.phase < reports.phase


class Saves:
    def __init__(
        self, workspace: Workspace, pattern: str, earlier: list[Save], *, without: str | None = None
    ) -> None:
        """Track the saves at `pattern`. Files inside that match the glob `without` are ignored."""
        self.workspace, self.pattern, self._without = workspace, pattern, without
        self.all = earlier
        self._stamps = self._scan()
        self._written: dict[str, int] = {}
        """The files of the last save, with their sizes."""
        self.is_sealed = True
        """Whether the last save is finished, so that the next change begins another."""
        self.held_open: list[str] = []
        self._was_open = False
        self.changed_at = 0.0

    @property
    def with_weights(self) -> list[Save]:
        """The saves, without those that wrote only small files, such as settings, to a folder."""
        sizes = ((size, kind) for save in self.all for kind, size in save.sizes.items())
        main = max(sizes, default=(0, ""))[1]
        return [save for save in self.all if main in save.sizes or not self._is_folder(save)]

    def _is_folder(self, save: Save) -> bool:
        return _kind_of(save.match) not in save.sizes

    def _scan(self) -> dict[str, Stamp]:
        """The size, mtime and inode of each matching file, except logs, which are always open."""
        folder, found = self.workspace.folder, {}
        for match in self.workspace.matches(self.pattern):
            for path, stamp in files_at(match).items():
                name = str(path.relative_to(folder))
                if path == match or not (_LOG.search(path.name) or self._is_apart(name, match)):
                    found[name] = stamp
        return found

    def _is_apart(self, name: str, match: Path) -> bool:
        inner = self._without and match_of(name, self._without)
        return bool(inner) and match in (self.workspace.folder / str(inner)).parents

    def changes(self) -> dict[str, Stamp]:
        """The files that have been written since the last call."""
        before, self._stamps = self._stamps, self._scan()
        return {name: stamp for name, stamp in self._stamps.items() if before.get(name) != stamp}

    def record(self, changes: dict[str, Stamp], place: Saved) -> None:
        """Add the changed files to the last save, or start a new save with them."""
        newest = max(changes, key=lambda name: (changes[name][1], len(name), name))
        match = match_of(newest, self.pattern) or newest
        if not self._continues(changes, place, match):
            number = self.all[-1].number + 1 if self.all else 0
            self.all.append(Save(**vars(place), number=number))
            self._written = {}
        self._written |= {name: stamp[0] for name, stamp in changes.items()}
        self._written = {name: size for name, size in self._written.items() if name in self._stamps}
        save, self.is_sealed, self.changed_at = self.all[-1], False, time.monotonic()
        save.match, save.sizes = match, {}
        for name, size in self._written.items():
            save.sizes[_kind_of(name)] = save.sizes.get(_kind_of(name), 0) + size
        if place.during:
            save.during = place.after + place.during - save.after

    def _continues(self, changes: Collection[str], place: Saved, match: str) -> bool:
        if not self._written:
            return False
        last = self.all[-1]
        if self._was_open:  # a thread may keep saving while the script reports
            return True
        if (last.after + last.during, last.phase) != (place.after, place.phase):
            return False
        if not (self.is_sealed or last.during):
            return True
        is_its_like = match != last.match and _kind_of(match) == _kind_of(last.match)
        return not is_its_like and self._written.keys().isdisjoint(changes)

    def forget_from(self, index: int) -> None:
        del self.all[index:]
        self._written, self.is_sealed, self._was_open = {}, True, False

    def holds(self, name: str) -> bool:
        """Whether a write to `name` would change what the last save has written."""
        return any(is_part_of(each, name) for each in self._written)

    def is_at(self, name: str) -> bool:
        return match_of(name, self.pattern) is not None

    def wait_for_a_tick(self, name: str) -> None:
        if stamp := self._stamps.get(name):
            time.sleep(min(max(0.0, stamp[1] / 1e9 + _TICK_SECONDS - time.time()), _TICK_SECONDS))

    def is_at_rest(self, open_files: OpenFiles) -> bool:
        paths = [self.workspace.folder / name for name in self._written]
        self.held_open = open_files(paths)
        self._was_open = bool(self.held_open) or any(map(_is_truncated, paths))
        return not self._was_open and self.is_unchanged()

    def is_unchanged(self) -> bool:
        return self._scan().items() <= self._stamps.items()

    def looks_complete(self) -> bool:
        """Whether the last save is nearly the size of the one before, or a first, exact match."""
        last, usual = self.all[-1], [each for each in self.with_weights if each is not self.all[-1]]
        if not usual:
            return not self._is_folder(last) and Path(last.match).name == Path(self.pattern).name
        wanted = usual[-1].sizes.items()
        return all(last.sizes.get(k, -1) >= _LEAST_SHARE_OF_SIZE * size for k, size in wanted)

    def copy(self, match: str, target: Path) -> None:
        source, folder = self.workspace.folder / match, self.workspace.folder

        def apart(within: str, names: list[str]) -> list[str]:
            return [
                n for n in names if self._is_apart(str(Path(within, n).relative_to(folder)), source)
            ]

        disk.remove(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not source.is_dir():
            disk.copy_file(source, target)
            return
        shutil.copytree(source, target, ignore=apart, ignore_dangling_symlinks=True)
        if not any(disk.walk(target)):  # the folder holds nothing but checkpoints
            shutil.copytree(source, target, dirs_exist_ok=True, ignore_dangling_symlinks=True)


def _kind_of(name: str) -> str:
    """A file's path, without the numbers that differ from one save to the next."""
    return re.sub(r"\d+", "#", name)


def _is_truncated(path: Path) -> bool:
    """Whether a file is a truncated zip archive, the format of `torch.save` and NumPy."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04" and not zipfile.is_zipfile(file)
    return False
