"""What all views have in common, whatever keeps their writes from the project."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from os.path import realpath  # before own_folder.py keeps it from leaving a view
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation import roots
from dasktrain.project.code import OBJECTS, ProjectCode
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS

SNAPSHOT_MTIME_NS = 10**18
"""An old time, so that any write changes it. zipfile refuses one from before 1980."""
_PROGRAMS = (b"#!", b"\x7fELF")
"""How the files begin that can be run. A snapshot does not keep their modes."""

Stamp = tuple[int, int, int]
Written = dict[str, tuple[str, os.stat_result]]
"""Files, links and empty folders by their paths from the project, with where each is stored."""


class Sandbox(ABC):
    """A tree at `root` that looks like the one at `top`, and holds the snapshot's code.

    `top` is `/`, or the mirror on a node that cannot see the head node's files. A trial works in
    `folder`, which looks like the project, so `../data` leads where it does from there.

    `settle` may give the view another `root` for one trial. The first still leads to the view.
    """

    def __init__(self, code: ProjectCode, top: Path, root: Path, scratch: Path) -> None:
        self.project, self.top, self.root = Path(realpath(code.project)), top, root
        self.folder = self.place_of(self.project)
        self._first_root, self._scratch = root, scratch
        self._snapshot = code.snapshot
        self._writable = [self.project / name for name in code.writable]
        # A project may be the home folder, or hold the scratch space.
        own = (scratch, Path.home() / ".cache", roots.homes(scratch)[0])
        with contextlib.suppress(OSError):  # its roots then cannot be claimed
            roots.make_home(own[-1])
        self._writable += filter(self._is_inside, own)
        for folder in self._writable:
            with contextlib.suppress(OSError):  # a trial that needs it then says why
                folder.mkdir(parents=True, exist_ok=True)
        self._writable = list(filter(Path.is_dir, self._writable))

    @abstractmethod
    def reset(self) -> None:
        """Forget all that has been written, and make `folder` the working directory."""

    @abstractmethod
    def written(self) -> Written:
        """What has been made or changed since the last `reset`."""

    def settle(self, earlier: Path | None, name: str) -> None:
        """Take the root of a trial's earlier attempts, so that `folder` has the path that it had.

        `earlier` is the root that its checkpoint was saved under. `name` is the trial's own.
        """
        known = [earlier] if earlier and roots.is_root(earlier, self._scratch) else []
        for root in (*known, *self._roots_for(name)):
            with contextlib.suppress(OSError):  # it is in use, or on another file system
                if root != self.root:
                    self._move(root)
                    self._stand_at(root)
                break

    def leave(self) -> None:  # noqa: B027
        """Undo what `settle` has done beyond this process, once the trial is over."""

    def _roots_for(self, name: str) -> list[Path]:
        """The roots for a trial that has none yet, best first."""
        return []

    @abstractmethod
    def _move(self, root: Path) -> None:
        """Have the view show at `root`, or raise `OSError`."""

    @abstractmethod
    def _announce(self) -> None:
        """Tell this process, and those that it starts, where the view is."""

    def _stand_at(self, root: Path) -> None:
        self.root = root
        self.folder = self.place_of(self.project)
        self._announce()
        os.chdir(self.folder)
        os.environ["PWD"] = str(self.folder)

    def under_root(self, path: Path) -> Path:
        """`path`, spelled from `root` if it starts at the view's first root."""
        is_old = path.is_relative_to(self._first_root)
        return self.root / path.relative_to(self._first_root) if is_old else path

    def make_room(self, path: Path) -> None:  # noqa: B027
        """Get ready for `path` to be made or removed by any program."""

    def changed_in_project(self) -> list[Path]:
        """The project's files that a trial may have changed, where the kernel cannot prevent it."""
        return []

    @property
    def shared(self) -> list[str]:
        """The project's folders that are written in place, such as a scratch space within it."""
        return [os.path.relpath(folder, self.project) for folder in self._writable]

    def place_of(self, original: Path) -> Path:
        return self.root / original.relative_to(self.top)

    def real_place(self, path: Path) -> Path:
        """One spelling for a file of the view, which links and the project's own path reach too."""
        real = self._real(path)
        is_by_project = self._is_inside(real) and not real.is_relative_to(self.root)
        return self.place_of(real) if is_by_project else real

    def is_own(self, path: Path) -> bool:
        """Whether a write to `path` stays in the view."""
        real = self._real(path)
        shared = (self._real(self.place_of(folder)) for folder in self._writable)
        return real.is_relative_to(self.root) and not any(map(real.is_relative_to, shared))

    def hide(self, patterns: Iterable[str]) -> None:
        """Take out what these paths or globs match. A folder that is named outright is emptied."""
        for pattern in patterns:
            self.make_room(self.folder / pattern)
            for path in {self.folder / pattern, *self.folder.glob(pattern)}:
                self.make_room(path)
                if os.path.lexists(path) and self.is_own(path.parent):
                    stays = path == self.folder / pattern and path.is_dir()
                    disk.remove(path)
                    if stays:
                        path.mkdir()

    def _real(self, path: Path) -> Path:
        return self.under_root(Path(realpath(path)))

    def _is_inside(self, path: Path) -> bool:
        return path.is_relative_to(self.project)

    def _snapshot_files(self) -> list[str]:
        return [name for name, _ in disk.walk(self._snapshot) if not name.startswith(f"{OBJECTS}/")]

    def _copy_from_snapshot(self, name: str, target: Path) -> None:
        content = (self._snapshot / name).read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        is_program = content.startswith(_PROGRAMS) or os.access(self.project / name, os.X_OK)
        disk.set_time_and_mode(target, SNAPSHOT_MTIME_NS, executable=is_program)

    def _link_beside(self, originals: Iterable[Path], root: Path) -> None:
        """Make the folders that lead to `originals`, with links for their other entries."""
        made = {each for path in originals for each in (path, *path.parents)}
        for folder in sorted(each for each in made if each.is_relative_to(self.top)):
            (place := root / folder.relative_to(self.top)).mkdir(exist_ok=True)
            for name in () if folder in originals else names_in(folder):
                if folder / name not in made:
                    os.symlink(folder / name, place / name)

    def _entries(self, tree: Path) -> Iterator[tuple[Path, str, os.stat_result]]:
        """The files, links and empty folders of a tree that is laid out as `top` is.

        Each comes with the path of its original, and its own.
        """
        waiting = [(self.top, os.fspath(tree))]
        while waiting:
            original, path = waiting.pop()
            with contextlib.suppress(FileNotFoundError):  # the trial has just moved it
                status = os.lstat(path)
                names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
                # `git status` rewrites the index of the project's repository.
                is_above_project = self.project.is_relative_to(original)
                passed = ("__pycache__", ".git") if is_above_project else ("__pycache__",)
                waiting += [(original / n, f"{path}/{n}") for n in names if n not in passed]
                if not names and stat.S_IFMT(status.st_mode) in _KINDS:
                    yield original, path, status


_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


def is_unchanged(status: os.stat_result, original: Path, start: int | None = None) -> bool:
    """A view also copies a file that is only opened for writing, as a database is.

    `start` is the descriptor of the folder at which a relative `original` starts.
    """
    try:
        real = os.stat(original, dir_fd=start)
    except OSError:
        return False
    if stat.S_ISDIR(status.st_mode):
        return stat.S_ISDIR(real.st_mode)
    return (real.st_size, real.st_mtime_ns) == (status.st_size, status.st_mtime_ns)


def names_in(folder: Path, most: int | None = None) -> list[str]:
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        return sorted(entry.name for entry in itertools.islice(entries, most))
    return []


def is_foreign(folder: Path) -> bool:
    """Whether `folder` is git's, a run's or a virtual environment."""
    markers = (folder / marker for marker in FOREIGN_FOLDER_MARKERS)
    return folder.name == ".git" or any(map(os.path.lexists, markers))
