"""Forked processes that each start from their parent's state, and end as a script does."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from dasktrain.isolation.patches import forkability
from dasktrain.runner import linux

EXIT_SECONDS = 10
"""How long a process's threads and exit handlers may run after its trial has ended."""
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
        forkability.reopen_files()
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
