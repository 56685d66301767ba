"""Buffering and masking the output of a runner and its children, on its way to the master."""

from __future__ import annotations

import asyncio
import os

from dasktrain.protocol.file_messages import CHUNK_BYTES
from dasktrain.protocol.masking import Mask, MaskedStream

_MAX_BUFFER_BYTES = 2 * CHUNK_BYTES


class RunnerLog:
    """The reading end of a pipe, so that a log of any size needs no scratch space.

    While the log is streamed, a runner that prints faster than the master receives is blocked. At
    other times only the tail of the output is kept.
    """

    def __init__(self, mask: Mask) -> None:
        self.mask, self._masking = mask, MaskedStream(mask)
        self.is_between_trials = False
        """Between trials, `read` also returns a tail that looks like the start of a secret."""
        self._descriptor, self.writing_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._is_listening = self._has_ended = False
        self.chunk_ready: asyncio.Event | None = None
        """While the relay streams the log: an event that is set once a full chunk is buffered."""
        self._listen(True)

    def read(self) -> bytes:
        """Remove and return up to `CHUNK_BYTES` of the buffered output, without blocking."""
        while len(self._buffer) < CHUNK_BYTES and self._take():
            pass
        if len(self._buffer) < CHUNK_BYTES and (self._has_ended or self.is_between_trials):
            self._buffer += self._masking.flush()
        part = bytes(self._buffer[:CHUNK_BYTES])
        del self._buffer[:CHUNK_BYTES]
        self._listen(not self._has_ended)
        return part

    def tail(self, size: int) -> str:
        """Drain the output, and return its last `size` bytes for an error message."""
        text = b""
        while part := self.read():
            text = (text + part)[-size:]
        return text.decode(errors="replace")

    def close(self) -> None:
        self._listen(False)
        self._has_ended = True
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _take(self) -> bool:
        try:
            data = b"" if self._has_ended else os.read(self._descriptor, 1 << 16)
        except BlockingIOError:
            return False
        self._buffer += self._masking.feed(data)
        self._has_ended = not data
        return bool(data)

    def _on_output(self) -> None:
        self._take()
        if self.chunk_ready is None:
            del self._buffer[:-_MAX_BUFFER_BYTES]
        elif len(self._buffer) >= CHUNK_BYTES:
            self.chunk_ready.set()
        self._listen(not self._has_ended and len(self._buffer) <= _MAX_BUFFER_BYTES)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._is_listening:
            self._loop.add_reader(self._descriptor, self._on_output)
        elif self._is_listening and not wanted:
            self._loop.remove_reader(self._descriptor)
        self._is_listening = wanted
