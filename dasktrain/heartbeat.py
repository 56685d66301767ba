"""The file through which a trial's processes show their worker that they work, or where they hang.

The file begins with the runner's pid. `beat` touches it, and `STACK_SIGNAL` makes a process append
its Python stacks. A script's Python imports this module too, so it needs 3.8 and no library.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time

STACK_SIGNAL = signal.SIGURG
"""No scheduler or training script uses this signal, and a process without a handler ignores it."""
_VARIABLE = "DASKTRAIN_HEARTBEAT"
_BEAT_SECONDS = 0.1
_next_beat = 0.0


def start(path: str) -> None:
    """Create the file for this runner and its descendants."""
    os.environ[_VARIABLE] = path
    with contextlib.suppress(OSError), open(path, "w") as file:  # the disk may be full
        file.write(f"{os.getpid()}\n")
    register()


def register() -> None:
    """Handle `STACK_SIGNAL`, also in forks. The handler is in C, and does not need the GIL."""
    with contextlib.suppress(KeyError, OSError):  # the process is no trial's, or has outlived it
        descriptor = os.open(os.environ[_VARIABLE], os.O_WRONLY | os.O_APPEND)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)


def beat() -> None:
    """Show that the trial is working, although it has nothing to report. Cheap for each batch."""
    global _next_beat
    if (now := time.monotonic()) >= _next_beat:
        _next_beat = now + _BEAT_SECONDS
        with contextlib.suppress(KeyError, OSError):
            os.utime(os.environ[_VARIABLE])
