"""Kernel features that keep processes and open files from being left behind. Some need Linux."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import stat
import sys
from pathlib import Path

from dasktrain.isolation.patches import forkability

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_spared: set[tuple[int, int]] = set()
"""The ids of a parent and of its child, so that the parent's forks inherit no exception."""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Make this process a subreaper: orphaned descendants become its children, not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def spare(pid: int) -> None:
    """Leave a child that serves several trials out of `has_children` and `kill_children`."""
    _spared.add((os.getpid(), pid))


def has_children() -> bool:
    if any(parent == os.getpid() for parent, _ in _spared):
        return bool(_children())
    return forkability.has_children()


def _children() -> list[int]:
    import psutil

    children = (child.pid for child in psutil.Process().children())
    return [pid for pid in children if (os.getpid(), pid) not in _spared]


def kill_children() -> None:
    """Kill all descendants of this process, which must have called `adopt_orphans`."""
    while has_children():
        for pid in _children():
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # a thread was quicker
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def reap_children() -> list[tuple[int, int]]:
    """Collect the children that have ended, and return the id and exit code of each."""
    reaped = []
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            reaped.append((ended[0], os.waitstatus_to_exitcode(ended[1])))
    return reaped


def catches(pid: int, number: int) -> bool:
    """Whether a process has a handler for a signal."""
    with contextlib.suppress(OSError):  # the process has ended, or this is not Linux
        status = Path(f"/proc/{pid}/status").read_bytes()
        if caught := re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE):
            return bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


def exit_descriptors(pid: int) -> list[int]:
    """A list with the pidfd of `pid`, readable once it ends. Empty if the kernel has no pidfds."""
    with contextlib.suppress(AttributeError, OSError):
        return [os.pidfd_open(pid)]
    return []


def open_files_in(folder: Path, pid: int | str = "self") -> tuple[str, ...]:
    """The files under `folder` that a process has open for writing, by their relative paths."""
    found, numbers = [], []
    with contextlib.suppress(OSError):  # the process has ended, or this is not Linux
        numbers = os.listdir(f"/proc/{pid}/fd") if folder.exists() else []
    for number in numbers:
        link = f"/proc/{pid}/fd/{number}"
        with contextlib.suppress(OSError):  # the file has been closed meanwhile
            path = Path(os.readlink(link))
            is_written = os.lstat(link).st_mode & stat.S_IWUSR
            if path.is_relative_to(folder) and is_written and os.path.isfile(link):
                found.append(path.relative_to(folder).as_posix())
    return tuple(found)
