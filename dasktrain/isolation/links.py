"""The fallback sandbox, for nodes that allow no mount namespace: a folder of copies and links.

The folder holds the snapshot and copies of the project's small files, with symlinks for the rest.
`patches/own_folder.py` replaces a link before Python writes through it, and Landlock refuses such a
write by any other program. The folder is renamed to a path of its own for each trial.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
import tempfile
from collections import deque
from os.path import realpath
from pathlib import Path

from dasktrain import disk
from dasktrain.isolation import kernel, roots
from dasktrain.isolation.patches import own_folder
from dasktrain.isolation.sandbox import (
    Sandbox,
    Stamp,
    Written,
    is_foreign,
    is_unchanged,
    names_in,
    stamp_of,
)
from dasktrain.project.code import ProjectCode
from dasktrain.project.markers import LOGS_AND_SCRIPTS

_MAX_COPIED_FILE_BYTES = 1024 * 1024
_MAX_COPIED_BYTES = 16 * 1024 * 1024
_MAX_FOLDER_ENTRIES = 100
"""A folder with more entries gets a single link, as does any folder beyond `_MAX_ENTRIES`."""
_MAX_ENTRIES = 500
_MAX_WATCHED_IN_A_FOLDER = 1000
_CODE = (".py", ".sh")
"""Suffixes of code files, which are linked, not copied, so `Guard` sees any not in the snapshot."""


class LinkSandbox(Sandbox):
    def __init__(self, code: ProjectCode, top: Path, workspace: Path) -> None:
        super().__init__(code, top, workspace / "view", workspace.parent.parent)
        self._own = own_folder.OwnFolder(str(self.root), str(top))
        self._given: dict[Path, Stamp] = {}
        self._linked: dict[Path, dict[str, Stamp]] = {}
        workspace.mkdir(exist_ok=True)
        self._is_enforced = self._forbid_writes(workspace)
        self._own.install()
        self._announce()
        own_folder.protect(str(self.project), list(map(str, self._writable)))
        self.reset()

    def _forbid_writes(self, workspace: Path) -> bool:
        # Landlock may later forbid new entries in the home folder
        with contextlib.suppress(OSError):
            (Path.home() / ".cache").mkdir(exist_ok=True)
        allowed = [Path(realpath(each)) for each in (*self._writable, workspace.parent)]
        for home in roots.homes(self._scratch):
            with contextlib.suppress(OSError):
                roots.make_home(home)
                allowed.append(home)
        try:
            kernel.forbid_writes([self.project, "/" / self.project.relative_to(self.top)], allowed)
        except OSError:
            return False
        if not _takes_files(os.environ.get("TMPDIR") or "/tmp"):
            (workspace / "tmp").mkdir()
            os.environ["TMPDIR"] = tempfile.tempdir = str(workspace / "tmp")
        return True

    def _announce(self) -> None:
        self._own.folder = str(self.root)
        super()._announce()

    def _roots_for(self, name: str) -> list[Path]:
        """Roots named after the trial, with a random fallback since two runs may use one name."""
        names = (name, f"{name}_{secrets.token_hex(4)}")
        return [home / each for home in roots.homes(self._scratch) for each in names]

    def _move(self, root: Path) -> None:
        with contextlib.ExitStack() as unless_moved:
            self._claim = roots.Claim(root, is_mount_point=False)
            unless_moved.callback(self._claim.release)
            os.rename(os.fsencode(self.root), os.fsencode(root))
            unless_moved.callback(os.rename, os.fsencode(root), os.fsencode(self.root))
            self.root.symlink_to(root)  # keeps the paths of imported modules valid
            unless_moved.pop_all()

    def leave(self) -> None:
        """Move the sandbox back to its original path, where the parent process expects it."""
        if self.root != self._first_root:
            os.unlink(os.fsencode(self._first_root))
            os.rename(os.fsencode(self.root), os.fsencode(self._first_root))
            self._stand_at(self._first_root)
            self._claim.release()

    def reset(self) -> None:
        os.chdir("/")
        disk.remove(self.root)
        self._linked = {}
        self._link_beside([self.project], self.root)
        for name in self._snapshot_files():
            self._copy_from_snapshot(name, self.folder / name)
        self._add_the_rest()
        for folder in self._writable:
            self.detach(place := self.place_of(folder))
            disk.remove(place)
            # the `/.` tells this link from those that are replaced on write
            os.symlink(f"{folder}/.", place)
        self._given = {name: stamp_of(status) for name, _, status in self._entries(self.root)}
        os.chdir(self.folder)

    def _add_the_rest(self) -> None:
        entries, bytes_left = _MAX_ENTRIES, _MAX_COPIED_BYTES
        waiting = deque([(self.project, names_in(self.project))])
        while waiting:
            folder, names = waiting.popleft()
            for original in (folder / name for name in names if name != "__pycache__"):
                place = self.place_of(original)
                try:
                    status = original.stat()
                except OSError:  # a broken link, or a file that has just gone
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                if place.is_file() or original in self._writable:
                    continue
                if is_folder and (inner := self._names_to_copy(original, entries)) is not None:
                    place.mkdir(exist_ok=True)
                    entries -= len(inner)
                    waiting.append((original, inner))
                elif place.exists():
                    continue
                elif _is_small_data(original, status, bytes_left):
                    bytes_left -= status.st_size
                    disk.copy_file(original, place)
                    is_program = bool(status.st_mode & stat.S_IXUSR)
                    disk.set_time_and_mode(place, status.st_mtime_ns, executable=is_program)
                else:
                    place.symlink_to(original)
                    if not self._is_enforced and not is_foreign(original):
                        self._linked[original] = self._stamps_at(original)

    def _names_to_copy(self, folder: Path, most: int) -> list[str] | None:
        """The entries of a project folder to mirror one by one, or `None` to symlink it whole."""
        if self.place_of(folder).is_dir():
            return names_in(folder)
        names = names_in(folder, _MAX_FOLDER_ENTRIES + 1)
        return None if is_foreign(folder) or len(names) > min(most, _MAX_FOLDER_ENTRIES) else names

    def _stamps_at(self, original: Path) -> dict[str, Stamp]:
        """The size, mtime and inode of a linked file, or of each file in a linked folder."""
        names = names_in(original, _MAX_WATCHED_IN_A_FOLDER) if original.is_dir() else [""]
        files = filter(Path.is_file, (original / name for name in names))
        watched = (file for file in files if file.suffix not in LOGS_AND_SCRIPTS)
        return {str(file): stamp_of(file.stat()) for file in watched}

    def detach(self, path: Path) -> None:
        self._own.take_over(str(path))

    def written(self) -> Written:
        return {
            os.path.relpath(original, self.project): (path, status)
            for original, path, status in self._entries(self.root)
            if self._given.get(original) != stamp_of(status)
            and not self._own.stands_in(os.path.relpath(path, self.root))
            and not is_unchanged(status, original)
        }

    def changed_in_project(self) -> list[Path]:
        changed = (
            self._stamps_at(path).items() ^ was.items() for path, was in self._linked.items()
        )
        return sorted({Path(name) for each in changed for name, _ in each})


def _is_small_data(path: Path, status: os.stat_result, bytes_left: int) -> bool:
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= min(
        bytes_left, _MAX_COPIED_FILE_BYTES
    )
    return is_small and path.suffix not in _CODE and os.access(path, os.R_OK)


def _takes_files(folder: str) -> bool:
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=folder):
        return True
    return False
