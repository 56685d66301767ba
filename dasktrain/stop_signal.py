"""SIGTERM as a request to save and stop, in a process whose work listens for it.

Until the work listens, SIGTERM ends the process at once, as it would a script.
"""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

_earlier_handler: Any = None
_is_listening = False
_has_come = False


def listen() -> bool:
    """Install the SIGTERM handler, and return whether it is new. Only works in the main thread."""
    global _earlier_handler, _is_listening
    if _is_listening or threading.current_thread() is not threading.main_thread():
        return False
    _earlier_handler, _is_listening = signal.signal(signal.SIGTERM, _handle), True
    return True


def has_come() -> bool:
    return _has_come


def stop_listening() -> None:
    global _is_listening
    if _is_listening and signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, _earlier_handler or signal.SIG_DFL)
    _is_listening = False


def _handle(number: int, frame: FrameType | None) -> None:
    global _has_come
    _has_come = True
    if callable(_earlier_handler):
        _earlier_handler(number, frame)


# A pool ends its forked workers with SIGTERM, and would wait for ever if they kept this handler.
os.register_at_fork(after_in_child=stop_listening)
