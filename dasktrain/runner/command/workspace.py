"""The folder in which a command runs. It looks like the project, and is the trial's alone.

It holds a copy of the snapshot and of the project's other small files. Links stand in for the rest,
and `project/own_folder.py` replaces one before a Python process writes through it.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections import deque
from collections.abc import Collection
from pathlib import Path

from dasktrain import disk
from dasktrain.project.code import OBJECTS, ProjectCode
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS
from dasktrain.project.own_folder import OwnFolder
from dasktrain.protocol import folder_shape
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.spec.globs import leads_to, match_of

MAX_COPIED_FILE_BYTES = 1024 * 1024
_MAX_COPIED_BYTES = 16 * 1024 * 1024
MAX_FOLDER_ENTRIES = 100
"""A folder with more is linked as a whole, and so is any beyond `_MAX_ENTRIES` in all."""
_MAX_ENTRIES = 500
_LEVELS_ABOVE = 3
_CODE = (".py", ".sh")
"""Code that the snapshot lacks is always linked, which is how the guard recognises it."""
_PROGRAMS = (b"#!", b"\x7fELF")
"""How the files begin that can be run. A snapshot does not keep their modes."""

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


class Surroundings:
    """The folders above a trial's, in which `../data` leads where it does from the project.

    They may be large, so a runner makes them once, and again only after a trial has changed them.
    """

    def __init__(self, root: Path, project: Path) -> None:
        above = project.parents[:_LEVELS_ABOVE]
        self.root, self.top = root, above[-1] if above else project
        """`root` stands for `top`, and so does each path within it for that within `top`."""
        self._places = {root / each.relative_to(self.top): each for each in reversed(above)}
        self.folder = root / project.relative_to(self.top)
        self._entries: dict[Path, set[tuple[str, bool]]] = {}
        """The names in each folder, and whether each is a link."""

    def prepare(self) -> None:
        if self._entries:
            return
        disk.remove(self.root)
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        for place, original in self._places.items():
            names = os.listdir(original) if os.access(original, os.R_OK) else []
            own = self.folder.relative_to(place).parts[0]
            for name in set(names) - {own}:
                os.symlink(os.path.join(original, name), f"{place}/{name}")
            self._entries[place] = {(own, False), *((n, True) for n in names if n != own)}

    def take_strays(self) -> list[str]:
        """What a trial has changed beside or above its folder, by relative paths."""
        strays = []
        for place, known in self._entries.items():
            with os.scandir(place) as entries:
                changed = known ^ {(entry.name, entry.is_symlink()) for entry in entries}
            strays += sorted({os.path.relpath(place / name, self.folder) for name, _ in changed})
        if strays:
            self._entries = {}
        return strays


class Workspace:
    def __init__(self, folder: Path, code: ProjectCode, own_paths: Collection[str]) -> None:
        """What the globs `own_paths` match is left out."""
        self.folder, self._project, self._own_paths = folder, code.project, own_paths
        self._own = OwnFolder(str(folder), str(code.project))
        self._given: dict[str, Stamp | None] = {}
        """The files and folders that were there from the start."""
        self._linked: dict[str, Stamp] = {}
        self._staged: dict[str, Stamp] = {}
        disk.remove(folder)
        folder.mkdir()
        self._copy_snapshot(code.snapshot)
        self._add_the_rest()

    def _is_own(self, name: str) -> bool:
        return any(match_of(name, pattern) for pattern in self._own_paths)

    def _copy_snapshot(self, snapshot: Path) -> None:
        for name, _ in disk.walk(snapshot):
            if not (name.startswith(f"{OBJECTS}/") or self._is_own(name)):
                for above in reversed(Path(name).parents[:-1]):
                    self._make_folder(str(above))
                content = (snapshot / name).read_bytes()
                self._give(name, content, 0, is_program=content.startswith(_PROGRAMS))

    def _make_folder(self, name: str) -> None:
        if name not in self._given:
            self._given[name] = None
            (self.folder / name).mkdir()

    def _give(self, name: str, content: bytes, mtime_ns: int, *, is_program: bool) -> None:
        path = self.folder / name
        path.write_bytes(content)
        # An old time, so that any write changes it. zipfile refuses one from before 1980.
        disk.set_time_and_mode(path, mtime_ns or 10**18, executable=is_program)
        self._given[name] = stamp_of(path.stat())

    def _add_the_rest(self) -> None:
        entries, room = _MAX_ENTRIES, _MAX_COPIED_BYTES
        waiting = deque([("", sorted(_names_in(self._project, None)))])
        while waiting:
            below, names = waiting.popleft()
            for name in (f"{below}{each}" for each in names if each != "__pycache__"):
                original = self._project / name
                try:
                    status = original.stat()
                except OSError:  # a broken link, or a file that has just gone
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                if self._given.get(name) or (name in self._given and not is_folder):
                    continue
                if self._is_own(name):
                    if is_folder and name in self._own_paths:
                        self._make_folder(name)
                elif is_folder and (inner := self._entries_of(name, entries)) is not None:
                    self._make_folder(name)
                    entries -= len(inner)
                    waiting.append((f"{name}/", inner))
                elif _is_small_data(original, status, room):
                    room -= status.st_size
                    is_program = bool(status.st_mode & stat.S_IXUSR)
                    self._give(
                        name, original.read_bytes(), status.st_mtime_ns, is_program=is_program
                    )
                else:
                    (self.folder / name).symlink_to(original)
                    if stat.S_ISREG(status.st_mode):
                        self._linked[name] = stamp_of(status)

    def _entries_of(self, name: str, most: int) -> list[str] | None:
        """The names in a folder of the project, or `None` if a link is to stand in for it."""
        if name in self._given or any(leads_to(name, pattern) for pattern in self._own_paths):
            return sorted(_names_in(self._project / name, None))
        names = _names_in(self._project / name, MAX_FOLDER_ENTRIES + 1)
        is_foreign = name.endswith(".git") or not names.isdisjoint(FOREIGN_FOLDER_MARKERS)
        return None if is_foreign or len(names) > min(most, MAX_FOLDER_ENTRIES) else sorted(names)

    def restore(self, saved: Path) -> None:
        """Bring in the trial's files from its checkpoint."""
        contents = folder_shape.contents_of(saved)
        for name in (*contents.empty_folders, *contents.links, *contents.files):
            target = self.folder / name
            if name.startswith(f"{OWN_FOLDER}/") or (
                name in contents.links and target.is_symlink()
            ):
                continue
            self._own.take_over(str(target))
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in contents.empty_folders:
                target.mkdir(exist_ok=True)
                continue
            disk.remove(target)
            shutil.copy2(saved / name, target, follow_symlinks=False)
            self._given.pop(name, None)
            self._staged[name] = stamp_of(target.lstat())

    def matches(self, pattern: str) -> list[Path]:
        """The trial's own files and folders that a path or a glob names."""
        try:
            exact = self.folder / pattern
            found = [exact] if exact.exists() else list(self.folder.glob(pattern))
        except FileNotFoundError:  # the script is removing an old checkpoint
            return []
        return [path for path in found if path.resolve().is_relative_to(self.folder)]

    def newest(self, pattern: str) -> Path | None:
        """The match that was written last. A folder is as new as its newest file."""
        times = {}
        for path in self.matches(pattern):
            if files := files_at(path):
                numbered = [len(path.name), path.name]  # for two within one tick of the clock
                times[path] = (max(mtime for _, mtime, _ in files.values()), numbered)
        return max(times, key=times.__getitem__, default=None)

    def stage(self, target: Path, *, move: bool = False) -> None:
        """Make `target` hold the trial's own files, as they are now. Only changes are copied."""
        contents = folder_shape.contents_of(self.folder, leave_out=self._is_not_the_trials)
        files = {
            name: stamp
            for name, status in contents.files.items()
            if name not in contents.links and (stamp := stamp_of(status)) != self._given.get(name)
        }
        for name in self._staged.keys() - files.keys():
            del self._staged[name]
            (target / name).unlink(missing_ok=True)
        folder_shape.flatten(target)
        for name, stamp in files.items():
            if self._staged.get(name) != stamp:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # the script has just removed it
                    (os.replace if move else shutil.copy2)(self.folder / name, target / name)
                    self._staged[name] = stamp
        for name in set(contents.empty_folders) - self._given.keys():
            (target / name).mkdir(parents=True, exist_ok=True)
        for name, destination in contents.links.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).symlink_to(destination)

    def _is_not_the_trials(self, name: str) -> bool:
        return name == OWN_FOLDER or name.endswith("__pycache__") or self._own.stands_in(name)

    def changed_in_project(self) -> list[str]:
        """The linked files that are not as they were. A program may have written through a link."""
        return [
            name
            for name, stamp in self._linked.items()
            if self._own.stands_in(name) and stamp not in files_at(self._project / name).values()
        ]


def files_at(path: Path) -> dict[Path, Stamp]:
    """The file at `path`, or those within the folder there."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return {}
    if stat.S_ISDIR(status.st_mode):
        return {path / name: stamp_of(inner) for name, inner in disk.walk(path)}
    return {path: stamp_of(status)}


def _names_in(folder: Path, most: int | None) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if len(names) == most:
                break
            names.add(entry.name)
    return names


def _is_small_data(path: Path, status: os.stat_result, room: int) -> bool:
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= min(room, MAX_COPIED_FILE_BYTES)
    return is_small and path.suffix not in _CODE and os.access(path, os.R_OK)
