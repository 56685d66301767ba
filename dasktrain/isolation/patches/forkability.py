"""Whether a process may be forked for each trial, after it has imported code or loaded data."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import threading
import time

from ...project.stored_imports import read_bytes

_OMP_PAUSE_HARD = 2


def descriptors() -> dict[int, tuple[str, int, bool]]:
    """The name and the mode of each open file, and whether it is open for writing."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # `listdir`'s own descriptor is closed by now
            is_written = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
            name = os.readlink(f"/proc/self/fd/{descriptor}")
            found[descriptor] = name, os.fstat(descriptor).st_mode, is_written
    return found


def reopen_files() -> None:
    """Reopen read-only files, whose offsets a forked process would share with its parent."""
    for descriptor, (_, mode, is_written) in descriptors().items():
        if stat.S_ISREG(mode) and not is_written:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def shared_resources() -> set[str]:
    """The open resources that forked children would share, such as sockets or a CUDA context."""
    names = {
        name
        for name, mode, is_written in descriptors().values()
        if is_written or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
    }
    maps = os.fsdecode(read_bytes("/proc/self/maps")).splitlines()
    names |= {line.split(None, 5)[-1] for line in maps if " rw-s " in line}
    harmless = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/shm/sem.")
    return {name for name in names if not name.startswith(harmless)}


def obstacle(shared_before: set[str], *, has_children: bool) -> str | None:
    """Why this process can no longer be forked safely, as in "started a thread", or `None`."""
    if names := shared_resources() - shared_before:
        return f"opened {min(names)}"
    if has_children:
        return "started a process"
    return "started a thread" if _other_threads() and _has_lasting_threads() else None


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _other_threads() -> set[str]:
    """The ids of the other threads, except jemalloc's and tqdm's, which a fork may safely lose."""
    known = (each for each in threading.enumerate() if type(each).__name__ == "TMonitor")
    found = set()
    for task in set(os.listdir("/proc/self/task")) - {str(each.native_id) for each in known}:
        with contextlib.suppress(OSError):  # the thread has just ended
            if not read_bytes(f"/proc/self/task/{task}/comm").startswith(b"jemalloc"):
                found.add(task)
    return found - {str(os.getpid())}


def _has_lasting_threads() -> bool:
    """Whether threads remain after ending the pools of OpenMP and OpenBLAS, which both restart."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    deadline = time.monotonic() + 0.05
    while _other_threads() and time.monotonic() < deadline:
        time.sleep(0.002)
    return bool(_other_threads())
