"""Noticing that a named file has been edited while the run goes on."""

from __future__ import annotations

import asyncio
import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path

from dasktrain.disk import Result, retried, sha256_of, stamp_of
from dasktrain.protocol.wire import FileRef

_FEW_FILES = 100
"""Looking at so many files each time costs less than asking the kernel to watch them."""
_PAUSE_FOR_EACH_SECOND = 50
_LOCAL_FILE_SYSTEMS = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"),
    *("squashfs", "erofs", "vfat", "exfat", "ntfs3"),
}


class Edited(Exception):
    """A trial may have read a file that is not as the run has hashed it. The text is its name."""


class FileWatch:
    """The named files, at the paths where this node's trials find them.

    A *sweep* looks at every file. On a local disk it is skipped for as long as the kernel reports
    no change to any of them.
    """

    def __init__(self, files: Mapping[str, FileRef], fetched: Container[FileRef]) -> None:
        """Call it in a thread. `fetched` are the files that have just been checked by hash."""
        self._files = files
        self._events = _Events.start(files) if len(files) > _FEW_FILES else None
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

        Unless a checkpoint or a result is about to be saved, slow sweeps take only a small share of
        the time.
        """
        if not self._files:
            return
        asked = time.monotonic()
        async with self._sweeping:
            self._must_sweep |= self._events is not None and self._events.have_come()
            if before_saving:
                is_due = self._events is None and self._last_start < asked
            else:
                is_due = asked >= self._next_due
            if self._edited is None and (self._must_sweep or is_due):
                self._must_sweep, start = True, time.monotonic()  # in case this is cancelled
                self._edited = await asyncio.to_thread(self._sweep)
                self._must_sweep, self._last_start, end = False, start, time.monotonic()
                self._next_due = end + _PAUSE_FOR_EACH_SECOND * (end - start)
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
                self._stamps[path] = stamp  # it was only touched
        return None


class _Events:
    """The kernel's reports on some files, and on the folders and links that lead to them."""

    @classmethod
    def start(cls, files: Iterable[str]) -> _Events | None:
        """`None` where the kernel cannot vouch for the files, as on a network's file system."""
        paths = _with_all_that_leads_to(files)
        folders = {os.path.dirname(path) for path in paths}
        if sys.platform != "linux" or not _are_local(folders):
            return None
        events = None
        try:
            events = cls(paths)
            events._watch(folders)
        except OSError:  # the user's limit on watches has been reached
            if events:
                events.close()
            return None
        return events

    def __init__(self, paths: set[str]) -> None:
        from inotify_simple import INotify

        self._paths = paths
        self._inotify = INotify()
        self._folders: dict[int, list[str]] = {}

    def _watch(self, folders: Iterable[str]) -> None:
        from inotify_simple import flags

        mask = flags.MODIFY | flags.CLOSE_WRITE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        for folder in folders:
            self._folders.setdefault(self._inotify.add_watch(folder, mask), []).append(folder)

    def have_come(self) -> bool:
        """Whether any of the files may have changed since the last call."""
        return any(
            event.wd not in self._folders  # the kernel has dropped some reports
            or any(os.path.join(at, event.name) in self._paths for at in self._folders[event.wd])
            for event in self._inotify.read(timeout=0)
        )

    def close(self) -> None:
        self._inotify.close()


def _with_all_that_leads_to(files: Iterable[str]) -> set[str]:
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
    import psutil

    try:
        mounts = [m for m in psutil.disk_partitions(all=True) if m.fstype in _LOCAL_FILE_SYSTEMS]
        local = {os.stat(m.mountpoint).st_dev for m in mounts if os.path.exists(m.mountpoint)}
        return {os.stat(folder).st_dev for folder in folders} <= local
    except OSError:  # a folder is gone, which the first sweep reports
        return False


def _stamp(path: str) -> tuple[int, ...] | None:
    status = _unless_gone(os.stat, path)
    return stamp_of(status) if status and stat.S_ISREG(status.st_mode) else None


def _hash(path: str) -> str | None:
    return _unless_gone(lambda name: sha256_of(Path(name)), path)


def _unless_gone(read: Callable[[str], Result], path: str) -> Result | None:
    """Any other error is raised, since it shows a fault of the node and no edit."""
    try:
        return retried(lambda: read(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
