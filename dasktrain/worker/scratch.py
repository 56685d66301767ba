"""A node's scratch space: a folder for each worker, and a cache that they share."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Container, Iterable
from pathlib import Path

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.isolation import roots

DEFAULT_CACHE_BYTES = 20 * 1000**3
_PREFIX = f"worker@{os.uname().nodename}@"
_CACHED_MTIME_NS = 10**18
"""The mtime that cached files are given. Any other mtime shows that a trial wrote to the file."""
_FULL_BELOW_BYTES = 1024**2
_LEAST_HOG_BYTES = 4 * 1024**2
"""A trial with fewer bytes than this is never blamed for filling the scratch disk."""


class ScratchFull(Exception):
    """A trial has failed because other trials or programs filled the scratch disk."""


class Scratch:
    def __init__(self, parent: Path | None = None, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        base = (parent or Path(tempfile.gettempdir())).absolute() / f"dasktrain-{os.getuid()}"
        self._cache = base / "cache"
        self._cache_bytes = cache_bytes
        self._names = itertools.count()
        self.overflows = 0
        """How many trials have been failed for filling the disk."""
        try:
            base.mkdir(mode=0o700, parents=True, exist_ok=True)
            if base.lstat().st_uid != os.getuid():
                raise InputError(f"{base} belongs to another user; choose another --scratch")
            self._cache.mkdir(exist_ok=True)
            # systemd removes what is old from /tmp, except in a folder that is locked.
            self._cache_lock = os.open(self._cache, os.O_RDONLY)
            _try_lock(self._cache_lock, fcntl.LOCK_SH)
            with disk.locked(base):  # keeps other workers from sweeping the new, unlocked folder
                self._sweep(base)
                self.root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=base)).resolve()
                self._lock = os.open(self.root, os.O_RDONLY)
                _try_lock(self._lock)
        except OSError as error:
            raise InputError(f"cannot use {base} as scratch space: {error.strerror}") from None
        roots.sweep(self.root.parent)

    @staticmethod
    def _sweep(base: Path) -> None:
        """Remove the folders of this host's killed workers. Workers of other hosts may be alive."""
        for folder in base.glob(_PREFIX + "*"):
            with contextlib.suppress(FileNotFoundError):  # the folder's worker has just ended
                descriptor = os.open(folder, os.O_RDONLY)
                if _try_lock(descriptor):
                    disk.remove(folder, ignore_errors=True)
                os.close(descriptor)

    def new_path(self, kind: str) -> Path:
        return self.root / f"{kind}-{next(self._names)}"

    def examine(self, error: str, folders: Iterable[Path], overflows_before: int) -> str | None:
        """Raise `ScratchFull` if others' files may have caused a trial's error by filling the disk.

        If the trial's own `folders` filled the disk, returns an explanation to add to the error.
        """
        base, free = self.root.parent, shutil.disk_usage(self.root).free
        # Check both: torch.save's error does not name ENOSPC, and a quota leaves free space.
        is_full = free < _FULL_BELOW_BYTES or os.strerror(errno.EDQUOT) in error
        own = sum(map(disk.bytes_in, folders)) if is_full else 0
        if own >= _LEAST_HOG_BYTES and 2 * own > disk.bytes_in(base) - disk.bytes_in(self._cache):
            self.overflows += 1
            return (
                f"its {own / 1e6:,.0f} MB of files filled the scratch space {base}; "
                "write less, or choose a larger disk with TMPDIR or the worker's --scratch"
            )
        if is_full or self.overflows > overflows_before:
            raise ScratchFull(f"its scratch space {base} is full")
        self.overflows += os.strerror(errno.ENOSPC) in error  # the trial's files are gone already
        return None

    def take_cached(self, sha256: str, target: Path) -> bool:
        """Put the cached file with this hash at `target`, if there is one."""
        cached = self._cache / sha256
        try:
            if cached.stat().st_mtime_ns != _CACHED_MTIME_NS:
                cached.unlink()
                return False
            os.utime(cached, ns=(time.time_ns(), _CACHED_MTIME_NS))
            _link(cached, target)
        except FileNotFoundError:  # never cached, or just evicted by another worker
            return False
        return True

    def add_to_cache(self, sha256: str, file: Path) -> None:
        file.chmod(0o555)  # a data file may be an executable
        os.utime(file, ns=(time.time_ns(), _CACHED_MTIME_NS))
        staged = file.with_name(f".{sha256}")
        _link(file, staged)
        staged.replace(self._cache / sha256)

    def trim_cache(self, incoming: int = 0, spared: Container[str] = ()) -> None:
        """Evict the least recently used files, to free space for `incoming` bytes.

        A file in use survives through its other hard link. The cache takes at most half of the disk
        space available to it, and leaves the rest to the trials.
        """
        self._cache.mkdir(exist_ok=True)  # other cleaners of /tmp heed no lock
        found = []
        for entry in os.scandir(self._cache):
            with contextlib.suppress(FileNotFoundError):
                if entry.name not in spared:
                    found.append((entry.stat().st_atime_ns, entry.stat().st_size, entry.path))
        held = sum(size for _, size, _ in found)
        limit = min(self._cache_bytes, (held + shutil.disk_usage(self._cache).free) // 2)
        excess = held + incoming - limit
        for _, size, path in sorted(found):
            if excess > 0:
                Path(path).unlink(missing_ok=True)
                excess -= size

    def close(self) -> None:
        disk.remove(self.root, ignore_errors=True)  # the next worker sweeps whatever remains
        roots.sweep(self.root.parent)
        os.close(self._lock)
        os.close(self._cache_lock)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except PermissionError:  # a file system without hard links
        shutil.copy2(source, target)


def _try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError:
        # The lock is held, or the file system has no locks. In both cases the folder must not be
        # swept.
        return False
    return True
