"""Forked processes that each start from their parent's state, and end as a script does."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import gc
import io
import os
import resource
import signal
import stat
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from dasktrain.runner import linux

EXIT_SECONDS = 10
"""How long a process's threads and exit handlers may run after its trial has ended."""
_OMP_PAUSE_HARD = 2
_LIBRARY_EXITS = (("multiprocessing.util", "_exit_function"), ("logging", "shutdown"))
"""Exit handlers that were registered by an import, and that a trial needs as well."""


class Child:
    """A forked process, which answers requests through the connection that `serve` is given."""

    def __init__(self, serve: Callable[[Connection], NoReturn]) -> None:
        self._connection, theirs = Pipe()
        flush()
        gc.freeze()  # or the child's first garbage collection would copy the shared memory pages
        self._pid = os.fork()
        if self._pid == 0:
            exit_after(self._become_child, serve, theirs)
        theirs.close()

    def _become_child(self, serve: Callable[[Connection], NoReturn], parent: Connection) -> None:
        self._connection.close()
        linux.adopt_orphans()
        atexit._clear()
        _reopen_files()
        serve(parent)

    def ask(self, request: object) -> Any:
        """Send a request and return the answer. If the child dies, so does this process."""
        # A batch scheduler signals all of a job's processes, and the trial may want to save.
        handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send(request)
            # A process that the child has forked may hold the connection open.
            while not (has_answered := self._connection.poll(0.25)) and not self._has_ended():
                pass
            if has_answered or self._connection.poll():
                answer = self._connection.recv()
                signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)
                return answer
        return _die(os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]))

    def _has_ended(self) -> bool:
        return os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def close(self) -> None:
        """Wait for the child to exit, and kill the processes that it started."""
        self._connection.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        linux.kill_children()


def exit_after(function: Callable[..., object], *arguments: object) -> NoReturn:
    """Call `function` and exit, since a forked process must never return into its parent's code."""
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _die(exit_code: int) -> NoReturn:
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


def _reopen_files() -> None:
    """Reopen read-only files, whose offsets a forked process would share with its parent."""
    for descriptor, (_, mode, is_written) in _descriptors().items():
        if stat.S_ISREG(mode) and not is_written:
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _descriptors() -> dict[int, tuple[str, int, bool]]:
    """The name and the mode of each open file, and whether it is open for writing."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # `listdir`'s own descriptor is closed by now
            is_written = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
            name = os.readlink(f"/proc/self/fd/{descriptor}")
            found[descriptor] = name, os.fstat(descriptor).st_mode, is_written
    return found


def shared_resources() -> set[str]:
    """The open resources that forked children would share, such as sockets or a CUDA context."""
    names = {
        name
        for name, mode, is_written in _descriptors().values()
        if is_written or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))
    }
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    names |= {line.split(None, 5)[-1] for line in maps if " rw-s " in line}
    harmless = ("/dev/null", "/dev/urandom", "/dev/random", "/dev/shm/sem.")
    return {name for name in names if not name.startswith(harmless)}


def obstacle(shared_before: set[str]) -> str | None:
    """Why this process can no longer be forked safely, as in "started a thread", or `None`."""
    if names := shared_resources() - shared_before:
        return f"opened {min(names)}"
    if linux.has_children():
        return "started a process"
    return "started a thread" if _other_threads() and _has_lasting_threads() else None


def _other_threads() -> set[str]:
    """The ids of the other threads, except jemalloc's and tqdm's, which a fork may safely lose."""
    known = (each for each in threading.enumerate() if type(each).__name__ == "TMonitor")
    found = set()
    for task in set(os.listdir("/proc/self/task")) - {str(each.native_id) for each in known}:
        with contextlib.suppress(OSError):  # the thread has just ended
            if not Path(f"/proc/self/task/{task}/comm").read_bytes().startswith(b"jemalloc"):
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


def exit_as_a_script(finally_call: Callable[[], object]) -> NoReturn:
    """Wait for threads, run exit handlers, close files, kill what is left, and call `finally_call`.

    Python's own shutdown would take most of a second once torch is loaded.
    """
    once = threading.Lock()

    def finish(*, is_late: bool = False) -> None:
        once.acquire()
        if is_late:
            log(f"its process was killed, as it had not exited {EXIT_SECONDS} s after the trial")
        linux.kill_children()
        finally_call()

    watchdog = threading.Timer(EXIT_SECONDS, exit_after, [lambda: finish(is_late=True)])
    watchdog.daemon = True
    watchdog.start()
    with contextlib.suppress(BaseException):
        vars(threading)["_shutdown"]()
        atexit._run_exitfuncs()
        for module, name in _LIBRARY_EXITS:
            if module in sys.modules:
                getattr(sys.modules[module], name)()
    flush()
    _close_files()
    exit_after(finish)


def _close_files() -> None:
    """Close the files that this process opened for writing, wrappers such as gzip's first."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase.__base__ in kind.__mro__}
    order: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2}
    for file in sorted(
        (x for x in objects if type(x) in kinds), key=lambda x: order.get(type(x), 1)
    ):
        with contextlib.suppress(Exception):
            if type(file) is not io.FileIO and file.writable():
                file.close() if file.fileno() > 2 else file.flush()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        # The trial may have put any object in place of the stream, such as a tee to a closed file.
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()


def log(line: str) -> None:
    """Add a line to the trial's log, whatever the trial has done to `sys.stdout`."""
    with contextlib.suppress(OSError):  # the trial has closed the descriptor
        os.write(2, f"dasktrain: {line}\n".encode(errors="backslashreplace"))
