"""The base class of sandboxes, and helpers that both implementations use."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from os.path import realpath  # the original, which own_folder.py has not yet patched
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation import roots
from dasktrain.isolation.patches.own_folder import announce_sandbox
from dasktrain.project.code import OBJECTS, ProjectCode
from dasktrain.project.markers import FOREIGN_FOLDER_MARKERS
from dasktrain.protocol.runner_messages import RunTrial
from dasktrain.protocol.trial_files import OWN_FOLDER

SNAPSHOT_MTIME_NS = 10**18
"""The mtime of snapshot files: old, so that any write changes it, yet after zip's 1980."""
_PROGRAMS = (b"#!", b"\x7fELF")
"""The first bytes of executable files, since a snapshot does not keep file modes."""
_KINDS = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR)
_ROOT = f"{OWN_FOLDER}/root"

Stamp = tuple[int, int, int]
Written = dict[str, tuple[str, os.stat_result]]
"""The real path and stat of each written file, link or empty folder, by project-relative path."""


class Sandbox(ABC):
    """A tree at `root` that mirrors the one at `top`, with the snapshot's code in the project.

    `top` is `/`, or the local copy on a node that cannot see the head node's files. A trial works
    in `folder`, which mirrors the project, so `../data` resolves as it does from the project.

    `settle` may move the sandbox to another `root` for one trial. The first root still leads to it.
    """

    def __init__(self, code: ProjectCode, top: Path, root: Path, scratch: Path) -> None:
        self.project, self.top, self.root = Path(realpath(code.project)), top, root
        self.folder = self.place_of(self.project)
        self._first_root, self._scratch = root, scratch
        self.snapshot = code.snapshot
        self._upper = ""
        """An overlay's folder of written files."""
        self._writable = [self.project / name for name in code.writable]
        # A project may be the home folder, or hold the scratch space.
        own = (scratch, Path.home() / ".cache", roots.homes(scratch)[0])
        with contextlib.suppress(OSError):  # without a home, no root can be claimed
            roots.make_home(own[-1])
        self._writable += filter(self._is_inside, own)
        for folder in self._writable:
            # a trial that needs the folder will report the error
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        self._writable = list(filter(Path.is_dir, self._writable))

    @abstractmethod
    def reset(self) -> None:
        """Discard all that has been written, and make `folder` the working directory."""

    @abstractmethod
    def written(self) -> Written:
        """The files that have been created or changed since the last `reset`."""

    def settle(self, job: RunTrial) -> None:
        """Move the sandbox to where the trial's earlier attempts ran, so `folder` keeps its path.

        Only a trial's first node takes the checkpoint's root, since two nodes may share a machine.
        """
        task, info, known = job.assignment, job.assignment.info, []
        with contextlib.suppress(OSError):
            earlier = Path(os.fsdecode((job.folder / _ROOT).read_bytes()))
            if not job.gang.node_rank and roots.is_root(earlier, self._scratch):
                known.append(earlier)
        project = str(self.project.relative_to(self.top))
        trial = (project, info.run_name, info.step_name, task.number, info.part, task.node_rank)
        name = hashlib.sha256(ascii(trial).encode()).hexdigest()[:12]
        for root in (*known, *self._roots_for(name)):
            with contextlib.suppress(OSError):  # the root is in use, or on another file system
                if root != self.root:
                    self._move(root)
                    self._stand_at(root)
                break

    def record_root(self, trial_folder: Path) -> None:
        """Write `root` into the trial's folder, before each checkpoint is committed."""
        file, root = trial_folder / _ROOT, os.fsencode(self.root)
        if not file.is_file() or file.read_bytes() != root:
            disk.write(file, root)

    def leave(self) -> None:  # noqa: B027
        """Release the root that `settle` moved the sandbox to, once the trial is over."""

    def _roots_for(self, name: str) -> list[Path]:
        """Candidate sandbox paths for a trial's first attempt, in order of preference."""
        return []

    @abstractmethod
    def _move(self, root: Path) -> None:
        """Make the sandbox appear at `root`, or raise `OSError`."""

    def _announce(self) -> None:
        announce_sandbox(str(self.root), str(self.top), self._upper, str(self._first_root))

    def _stand_at(self, root: Path) -> None:
        self.root = root
        self.folder = self.place_of(self.project)
        self._announce()
        os.chdir(self.folder)
        os.environ["PWD"] = str(self.folder)

    def under_root(self, path: Path) -> Path:
        """`path`, with the sandbox's first root replaced by its present `root`."""
        is_old = path.is_relative_to(self._first_root)
        return self.root / path.relative_to(self._first_root) if is_old else path

    def detach(self, path: Path) -> None:  # noqa: B027
        """Replace symlinks above `path`, so creating or removing it cannot change the project."""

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
        """The canonical path of a sandbox file that is reached by a link or the project's path."""
        real = self._real(path)
        is_by_project = self._is_inside(real) and not real.is_relative_to(self.root)
        return self.place_of(real) if is_by_project else real

    def is_own(self, path: Path) -> bool:
        """Whether a write to `path` stays in the sandbox."""
        real = self._real(path)
        shared = (self._real(self.place_of(folder)) for folder in self._writable)
        return real.is_relative_to(self.root) and not any(map(real.is_relative_to, shared))

    def hide(self, patterns: Iterable[str]) -> None:
        """Remove the sandbox's files that match these paths or globs.

        A folder that is named exactly is only emptied.
        """
        for pattern in patterns:
            self.detach(self.folder / pattern)
            for path in {self.folder / pattern, *self.folder.glob(pattern)}:
                self.detach(path)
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
        return [name for name, _ in disk.walk(self.snapshot) if not name.startswith(f"{OBJECTS}/")]

    def _copy_from_snapshot(self, name: str, target: Path) -> None:
        content = (self.snapshot / name).read_bytes()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        is_program = content.startswith(_PROGRAMS) or os.access(self.project / name, os.X_OK)
        disk.set_time_and_mode(target, SNAPSHOT_MTIME_NS, executable=is_program)

    def _link_beside(self, originals: Iterable[Path], root: Path) -> None:
        """Mirror the ancestors of `originals` under `root`, and symlink their other entries."""
        made = {each for path in originals for each in (path, *path.parents)}
        for folder in sorted(each for each in made if each.is_relative_to(self.top)):
            (place := root / folder.relative_to(self.top)).mkdir(exist_ok=True)
            for name in () if folder in originals else names_in(folder):
                if folder / name not in made:
                    os.symlink(folder / name, place / name)

    def _entries(self, tree: Path) -> Iterator[tuple[Path, str, os.stat_result]]:
        """The files, links and empty folders of a tree that is laid out as `top` is.

        Each entry comes as the path of its original, its own path and its stat.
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


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ino


def is_unchanged(status: os.stat_result, original: Path, start: int | None = None) -> bool:
    """Whether a file equals its original, as after a database was only opened for writing.

    `start` is the descriptor of the folder that a relative `original` is resolved in.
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
