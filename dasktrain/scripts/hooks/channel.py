"""The script's end of its socket to the runner. `scripts/listener.py` is the other end.

A message is a line of JSON. After most messages the script waits for a one-byte reply, so the
runner sees the files and the output exactly as they are at that point in the script.
"""

from __future__ import annotations

import _socket
import _thread
import os
import sys

from .launchers import is_rank_0_by_environment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SOCKET = "hooks.sock"


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.has_spoken = True
        """Whether the script has waited for the runner since the last optimizer step."""
        self.has_skipped_weights = False
        """Whether the script's last `load_state_dict` skipped weights because of their names."""
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._socket: Any = None
        self._lock = _thread.RLock()  # a signal handler may save

    def tell(self, kind: str, *, wait: bool = True, **fields: Any) -> None:
        """Send a message if the runner is reachable. Ranks other than 0 only announce writes."""
        if kind != "writes" and not _is_rank_0():
            return
        import json

        line = json.dumps({"kind": kind, "wait": wait, **fields}).encode() + b"\n"
        with self._lock:
            try:
                self._socket = self._socket or self._connect()
                self._socket.sendall(line, _socket.MSG_NOSIGNAL)
                self.has_spoken |= wait
                if wait:
                    self._socket.recv(1)
            except OSError:  # as in a container, or after the script has closed all descriptors
                self._socket = None

    def _connect(self) -> Any:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        connection.settimeout(None)
        with_socket_path(self._folder, connection.connect)
        return connection


def with_socket_path(folder: str, use: Callable[[str], None], name: str = SOCKET) -> None:
    """Call `use` with a short `/proc/self/fd` path to the socket, to fit the 107-byte limit."""
    descriptor = os.open(os.fsencode(folder), os.O_PATH)
    try:
        use(f"/proc/self/fd/{descriptor}/{name}")
    finally:
        os.close(descriptor)


def _is_rank_0() -> bool:
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return is_rank_0_by_environment()
