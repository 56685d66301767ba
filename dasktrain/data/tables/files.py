"""Opening data files: decompression, and detection of the text encoding."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from dasktrain.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "a gzip (its name must end in .gz)",
}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_HEAD_BYTES = 1 << 20


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Open a file as bytes, decompressing by suffix. `name` is the file's name in errors."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name} cannot be read: {cause}") from None


def read_lines(path: Path, name: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Yield a text file's lines. A guessed encoding other than UTF is reported in `notes`."""
    with opened(path, name) as file:
        head = file.read(_HEAD_BYTES)
        for start, what in _NOT_TEXT.items():
            if head.startswith(start):
                raise InputError(f"{name} is {what} file, not text; save it as CSV or plain text")
        used, done = encoding or _encoding_of(head), 0
        if used == "cp1252" != encoding:
            notes.append(f"{name} is not UTF-8, and is read as {used}")
        file.seek(0)
        try:
            for line in io.TextIOWrapper(file, used):
                done += 1
                yield line.lstrip("\ufeff").rstrip("\x1a")
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            number = done + before.count(b"\n") + 1
            raise InputError(
                f"{name}:{number}: this is not {used} text; set data.encoding"
            ) from None


def _encoding_of(head: bytes) -> str:
    if len(head) == _HEAD_BYTES:  # the head may end inside a multi-byte character
        head = head.rstrip(bytes(range(128, 256))).ljust(_HEAD_BYTES)
    # Disable the language heuristics, as data is not prose: the first encoding that decodes wins.
    best = from_bytes(
        head,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return best.encoding.replace("_", "-") if best else "utf-8"
