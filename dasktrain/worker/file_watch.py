"""Detecting edits, during a run, to the data files that the pipeline names."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

import psutil
from inotify_simple import INotify, flags

from dasktrain.disk import Result, retried, sha256_of, stamp_of
from dasktrain.protocol.file_messages import FileRef

_FEW_FILES = 100
"""Up to this many files, calling `stat` on each costs less than watching them with inotify."""
SWEEP_INTERVAL_FACTOR = 50
"""The next sweep waits this many times as long as the last one took."""
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"),
    *("squashfs", "erofs", "vfat", "exfat", "ntfs3"),
}


class Edited(Exception):
    """A trial may have read a file that has changed since the run hashed it. Holds its name."""


class FileWatch:
    """Watches the pipeline's data files, at the paths where this node's trials find them.

    A sweep calls `stat` on every file. On a local disk, sweeps are skipped for as long as inotify
    reports no change.
    """

    def __init__(self, files: Mapping[str, FileRef], fetched: Container[FileRef]) -> None:
        """Blocks, so construct it in a thread. The hashes of `fetched` have just been verified."""
        self._files = files
        self._events = None
        if len(files) > _FEW_FILES:
            with contextlib.suppress(OSError):  # sweeps alone find every change too
                self._events = _Events(files)
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._edited: str | None = None
        self._sweeping = asyncio.Lock()
        self._last_start = self._next_due = 0.0
        for path, file in files.items():
            stamp = _stamp(path)
            if stamp and (file in fetched or stamp[:2] == (file.size, file.mtime_ns)):
                self._stamps[path] = stamp
        self._must_sweep = len(self._stamps) < len(files)

    async def check(self, *, before_saving: bool) -> None:
        """Raise `Edited` if a file has changed.

        Sweeps are rate-limited, except before a checkpoint or a result is saved.
        """
        if not self._files:
            return
        asked = time.monotonic()
        async with self._sweeping:
            self._must_sweep |= self._events is not None and self._events.has_changes()
            if before_saving:
                is_due = self._events is None and self._last_start < asked
            else:
                is_due = asked >= self._next_due
            if self._edited is None and (self._must_sweep or is_due):
                self._must_sweep, start = True, time.monotonic()  # in case of a cancellation
                self._edited = await asyncio.to_thread(self._sweep)
                self._must_sweep, self._last_start, end = False, start, time.monotonic()
                self._next_due = end + SWEEP_INTERVAL_FACTOR * (end - start)
        if self._edited:
            raise Edited(self._edited)

    def close(self) -> None:
        if self._events:
            self._events.close()
            self._events = None

    def _sweep(self) -> str | None:
        for path, file in self._files.items():
            stamp = _stamp(path)
            if stamp != self._stamps.get(path, ()):
                if stamp is None or stamp[0] != file.size or _hash(path) != file.sha256:
                    return file.name
                self._stamps[path] = stamp  # the file was touched, but its content is the same
        return None


class _Events:
    """Inotify events for some files, and for the folders and symlinks that lead to them."""

    def __init__(self, files: Iterable[str]) -> None:
        """Raises `OSError` if a folder is gone or remote, or the user has too many watches."""
        self._paths = _with_parents_and_link_targets(files)
        folders = {os.path.dirname(path) for path in self._paths}
        if sys.platform != "linux" or not _are_local(folders):
            raise OSError("inotify could miss changes here, as on a network file system")
        self._inotify = INotify()
        self._folders: dict[int, list[str]] = {}
        mask = flags.MODIFY | flags.CLOSE_WRITE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        try:
            for folder in folders:
                self._folders.setdefault(self._inotify.add_watch(folder, mask), []).append(folder)
        except OSError:
            self.close()
            raise

    def has_changes(self) -> bool:
        """Whether any of the files may have changed since the last call."""
        return any(
            event.wd not in self._folders  # the kernel's event queue has overflowed
            or any(os.path.join(at, event.name) in self._paths for at in self._folders[event.wd])
            for event in self._inotify.read(timeout=0)
        )

    def close(self) -> None:
        self._inotify.close()


def _with_parents_and_link_targets(files: Iterable[str]) -> set[str]:
    found: set[str] = set()
    waiting = list(files)
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting.append(os.path.dirname(path))
            if os.path.islink(path):
                waiting.append(os.path.realpath(path))
    return found


def _are_local(folders: Iterable[str]) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if m.fstype in _LOCAL_FILE_SYSTEMS]
    local = {os.stat(m.mountpoint).st_dev for m in mounts if os.path.exists(m.mountpoint)}
    return {os.stat(folder).st_dev for folder in folders} <= local


def _stamp(path: str) -> tuple[int, ...] | None:
    status = _unless_gone(os.stat, path)
    return stamp_of(status) if status and stat.S_ISREG(status.st_mode) else None


def _hash(path: str) -> str | None:
    return _unless_gone(lambda name: sha256_of(Path(name)), path)


def _unless_gone(read: Callable[[str], Result], path: str) -> Result | None:
    """Returns `None` if the file is gone. Other errors are the node's fault, and are raised."""
    try:
        return retried(lambda: read(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
