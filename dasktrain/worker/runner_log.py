"""What a runner and its children print, on its way to the master."""

from __future__ import annotations

import asyncio
import os

from dasktrain.protocol.masking import Mask, MaskedStream
from dasktrain.protocol.wire import CHUNK_BYTES

_MAX_HELD_BYTES = 2 * CHUNK_BYTES


class RunnerLog:
    """The reading end of a pipe, so that a log of any size needs no scratch space.

    While a trial's log is being sent, a runner that prints faster than that has to wait. At other
    times only the end of the output is kept.
    """

    def __init__(self, mask: Mask) -> None:
        self.mask, self._masking = mask, MaskedStream(mask)
        self.is_between_trials = False
        """Then no output is held back in case it goes on as a secret."""
        self._descriptor, self.writing_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._held = bytearray()
        self._loop = asyncio.get_running_loop()
        self._is_listening = self._has_ended = False
        self.has_a_chunk: asyncio.Event | None = None
        """Whoever sends the log puts an event here, which is set when there is much to send."""
        self._listen(True)

    def read(self) -> bytes:
        """The next part of the output, of at most a chunk."""
        while len(self._held) < CHUNK_BYTES and self._take():
            pass
        if len(self._held) < CHUNK_BYTES and (self._has_ended or self.is_between_trials):
            self._held += self._masking.flush()
        part = bytes(self._held[:CHUNK_BYTES])
        del self._held[:CHUNK_BYTES]
        self._listen(not self._has_ended)
        return part

    def ending(self, size: int) -> str:
        """The last bytes of the output, for a message."""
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
        self._held += self._masking.feed(data)
        self._has_ended = not data
        return bool(data)

    def _on_output(self) -> None:
        self._take()
        if self.has_a_chunk is None:
            del self._held[:-_MAX_HELD_BYTES]
        elif len(self._held) >= CHUNK_BYTES:
            self.has_a_chunk.set()
        self._listen(not self._has_ended and len(self._held) <= _MAX_HELD_BYTES)

    def _listen(self, wanted: bool) -> None:
        if wanted and not self._is_listening:
            self._loop.add_reader(self._descriptor, self._on_output)
        elif self._is_listening and not wanted:
            self._loop.remove_reader(self._descriptor)
        self._is_listening = wanted
