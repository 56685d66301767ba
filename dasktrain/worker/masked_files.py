"""Reading a trial's file without the secrets that it holds. The file itself stays as it is."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dasktrain.protocol.masking import Mask
from dasktrain.protocol.wire import CHUNK_BYTES


class MaskedFile:
    def __init__(self, path: Path, mask: Mask, scratch: Path) -> None:
        self._path, self._mask, self._scratch = path, mask, scratch
        self.held_a_secret = False

    def chunks(self, size: int) -> Iterator[bytes]:
        """The file's first `size` bytes, or else a whole archive. There is at least one chunk."""
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self._path.open("rb"))
            if self._mask.reach and file.read(4) == b"PK\x03\x04":
                repacked = stack.enter_context(tempfile.TemporaryFile(dir=self._scratch))
                # An archive that is half written or encrypted is masked like any other file.
                with contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
                    if self._repack(file, repacked):
                        file, size = repacked, repacked.seek(0, os.SEEK_END)
            file.seek(0)
            yield from self._masked(file, size)

    def _repack(self, file: IO[bytes], target: IO[bytes]) -> bool:
        """A zip file, as from `torch.save`, has checksums that masking in place would break."""
        with zipfile.ZipFile(file) as archive:

            def masked(member: zipfile.ZipInfo) -> Iterator[bytes]:
                with archive.open(member) as content:
                    yield from self._masked(content, member.file_size)

            if not any(self.held_a_secret for each in archive.infolist() for _ in masked(each)):
                return False
            with zipfile.ZipFile(target, "w") as repacked:
                for member in archive.infolist():
                    with repacked.open(copy.copy(member), "w") as content:
                        content.writelines(masked(member))
        return True

    def _masked(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        reach, before, ahead = self._mask.reach, b"", b""
        while True:
            wanted = min(CHUNK_BYTES + reach, size) - len(ahead)
            ahead += file.read(wanted)
            chunk = ahead[:CHUNK_BYTES]
            masked = self._mask.data(before + ahead)[len(before) : len(before) + len(chunk)]
            self.held_a_secret |= masked != chunk
            yield masked
            before, ahead = chunk[max(0, len(chunk) - reach) :], ahead[CHUNK_BYTES:]
            size -= len(chunk)
            if not chunk or not size:
                return
