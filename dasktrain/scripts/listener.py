"""The runner's end of the socket that `hooks/channel.py` connects to in a script's processes."""

from __future__ import annotations

import contextlib
import json
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dasktrain.scripts.hooks.channel import SOCKET, with_socket_path


class Listener:
    def __init__(self, folder: Path) -> None:
        (folder / SOCKET).unlink(missing_ok=True)
        self._server = socket.socket(socket.AF_UNIX)
        with_socket_path(str(folder), self._server.bind)
        (folder / SOCKET).chmod(0o600)
        self._server.listen(socket.SOMAXCONN)
        self._server.setblocking(False)
        self._unread: dict[socket.socket, bytes] = {}
        self._waiting: socket.socket | None = None
        self._writer: socket.socket | None = None
        """The connection that sent the last message, if that message announced a save."""

    @property
    def descriptors(self) -> list[int]:
        return [each.fileno() for each in (self._server, *self._unread)]

    @property
    def pids(self) -> set[int]:
        """The ids of the live processes that have sent a message."""
        peers = (
            each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12) for each in self._unread
        )
        return {struct.unpack("3i", peer)[0] for peer in peers}

    @property
    def is_writer_alive(self) -> bool | None:
        """Whether the process that announced the current save is alive. `None` if none has."""
        return None if self._writer is None else self._writer in self._unread

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yield the new messages from the script's processes.

        A waiting sender stays blocked until the next message is requested or `release` is called.
        """
        self.release()
        with contextlib.suppress(BlockingIOError):
            while True:
                self._unread[self._server.accept()[0]] = b""
        for connection in list(self._unread):
            try:
                data = connection.recv(1 << 20, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            except ConnectionError:
                data = b""
            *lines, self._unread[connection] = (self._unread[connection] + data).split(b"\n")
            if not data:
                del self._unread[connection]
                connection.close()
            for message in map(json.loads, lines):
                self._waiting = connection if message["wait"] else None
                if message["kind"] == "writes":
                    self._writer = connection
                elif not self.is_writer_alive:
                    self._writer = None
                yield message
                self.release()

    def release(self) -> None:
        connection, self._waiting = self._waiting, None
        if connection:
            with contextlib.suppress(OSError):  # the process has ended
                connection.send(b".")

    def close(self) -> None:
        for each in (self._server, *self._unread):
            each.close()
