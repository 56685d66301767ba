"""The roots of sandboxes, chosen so that all attempts of a trial have one working directory.

Scripts store absolute paths in their checkpoints. Lightning, for one, forgets its best model if its
folder has moved. Roots therefore lie in a *home* folder in `/tmp`, which has the same path on all
nodes. A second home in the scratch space serves a sandbox that cannot be moved to `/tmp`.

Beside each root is a file `<name>.lock`, which names the host and is locked while the root is used.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import stat
from pathlib import Path

from dasktrain import disk

_COMMON_HOME = "/tmp/dasktrain-views-"
_NAME = re.compile(r"\w{1,64}")
_HOST = os.fsencode(os.uname().nodename)


def homes(scratch: Path) -> tuple[Path, Path]:
    return Path(f"{_COMMON_HOME}{os.getuid()}"), scratch / "views"


def is_root(path: Path, scratch: Path) -> bool:
    """Whether `path`, perhaps from a node with another user id, is a valid sandbox root."""
    is_common = re.fullmatch(rf"{_COMMON_HOME}\d+", str(path.parent))
    return bool((is_common or path.parent in homes(scratch)) and _NAME.fullmatch(path.name))


def make_home(home: Path) -> None:
    """Create `home`. Raises `OSError` unless it is a folder that only this user can enter."""
    home.mkdir(mode=0o700, exist_ok=True)
    status = home.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(errno.EACCES, "it is not this user's private folder", str(home))


class Claim:
    """A lock on a sandbox root, held until `release` or the end of this process and its forks."""

    def __init__(self, root: Path, *, is_mount_point: bool) -> None:
        """Lock `root`. Raises `OSError` if it is in use, except that a mount point is shared."""
        make_home(root.parent)
        with _mutex(root.parent), contextlib.ExitStack() as opened:
            lock = os.open(root.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, lock)
            if _try_lock(lock, fcntl.LOCK_EX):
                disk.remove(root)  # what a killed attempt has left
                os.ftruncate(lock, 0)
                os.write(lock, _HOST)
            elif not is_mount_point:
                raise OSError(errno.EBUSY, "another sandbox is using it", str(root))
            if is_mount_point:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                root.mkdir(exist_ok=True)
            # systemd removes what is old from /tmp, except in a folder that is locked.
            opened.callback(os.close, home := os.open(root.parent, os.O_RDONLY))
            _try_lock(home, fcntl.LOCK_SH)
            opened.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a fork may have it open too
            self.release = opened.pop_all().close


def sweep(scratch: Path) -> None:
    """Remove this host's unused roots. Other hosts' stay, as their locks may not show here."""
    for home in filter(Path.is_dir, homes(scratch)):
        with contextlib.suppress(OSError):
            make_home(home)
            with _mutex(home):
                for file in home.glob("*.lock"):
                    _remove_if_unused(file)


def _remove_if_unused(file: Path) -> None:
    with contextlib.suppress(OSError), file.open("r+b") as lock:
        if _try_lock(lock.fileno(), fcntl.LOCK_EX) and lock.read() in (_HOST, b""):
            disk.remove(file.with_suffix(""))
            file.unlink()


def _mutex(home: Path) -> contextlib.AbstractContextManager[None]:
    (folder := home / ".mutex").mkdir(exist_ok=True)
    return disk.locked(folder)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
