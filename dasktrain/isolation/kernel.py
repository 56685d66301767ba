"""Calls for Linux's mounts, Landlock and file clock. Each raises `OSError` if it is not allowed."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19
_MNT_DETACH = 2
_MFD_CLOEXEC = 1
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))
"""Landlock's rights to make, remove and move a folder's entries."""


def _call(function: str, *arguments: int | str | bytes | Path | None) -> int:
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, f"{function} needs Linux")
    values = [
        ctypes.c_long(each) if isinstance(each, int) else each and os.fsencode(each)
        for each in arguments
    ]
    if (result := getattr(_libc, function)(*values)) < 0:
        raise OSError(number := ctypes.get_errno(), f"{function}: {os.strerror(number)}")
    return int(result)


def file_time() -> int:
    """A time that no later write to a local file can precede, in nanoseconds.

    Files are stamped by a clock that ticks every few milliseconds. Since Linux 6.13, a change to
    a file whose times have just been read moves that clock up to the exact time.
    """
    descriptor = _call("memfd_create", "clock", _MFD_CLOEXEC)
    try:
        os.fstat(descriptor)
        os.utime(descriptor)
        return os.fstat(descriptor).st_mtime_ns
    finally:
        os.close(descriptor)


def unshare_mounts() -> None:
    """Move this process, which must have only one thread, into a new mount namespace."""
    try:
        _call("unshare", _CLONE_NEWNS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _call("mount", None, "/", None, _MS_REC | _MS_SLAVE, None)  # automounts still propagate in


def mount_tmpfs(target: Path) -> None:
    _call("mount", "tmpfs", target, "tmpfs", 0, "mode=700")


def mount_overlay(target: Path, lower: Sequence[Path], upper: Path, work: Path) -> None:
    """Mount an overlay. Its folders are passed by descriptor, as a path may hold `,` or `:`."""
    with contextlib.ExitStack() as stack:

        def name(folder: Path) -> str:
            stack.callback(os.close, descriptor := os.open(folder, os.O_PATH))
            return f"/proc/self/fd/{descriptor}"

        options = f"lowerdir={':'.join(map(name, lower))},upperdir={name(upper)}"
        # `volatile` spares each unmount a sync of the whole disk.
        options += f",workdir={name(work)},userxattr,volatile"
        _call("mount", "overlay", target, "overlay", 0, options)


def bind(source: Path, target: Path, *, read_only: bool = False) -> None:
    _call("mount", source, target, None, _MS_BIND | _MS_REC, None)
    if read_only:
        locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        _call("mount", None, target, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | locked, None)


def unmount(target: Path) -> None:
    _call("umount2", target, _MNT_DETACH)


def forbid_writes(folders: Sequence[Path], but: Iterable[Path]) -> None:
    """Have Landlock refuse this process and its children any change within `folders`.

    Landlock can only grant rights, so they are granted to every sibling of those folders and of
    their ancestors. As a side effect, the ancestors can get no new entries.
    """
    version = _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    if version < 2:
        raise OSError(errno.ENOSYS, "this Landlock would forbid moving any file")
    of_files = _WRITE_FILE | (_TRUNCATE if version > 2 else 0)
    of_folders = of_files | _CHANGE_FOLDER
    rules = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("=Q", of_folders), 8, 0)
    above = {each for folder in folders for each in folder.parents}
    beside = {path for each in above if os.access(each, os.R_OK) for path in each.iterdir()}
    try:
        for path in {*beside.difference(above, folders), *but}:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if not path.is_symlink():
                    descriptor = os.open(path, os.O_PATH)
                    rule = struct.pack("=Qi", of_folders if path.is_dir() else of_files, descriptor)
                    _call("syscall", _LANDLOCK_ADD_RULE, rules, 1, rule, 0)
                    os.close(descriptor)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _LANDLOCK_RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)
