"""From a file's bytes to its text."""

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
    """The file's bytes, unpacked if its suffix says so. `name` is for messages."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name} cannot be read: {cause}") from None


def read_lines(path: Path, name: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """The file's lines, each with a plain newline. `notes` is told of a doubtful encoding."""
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
            place = done + before.count(b"\n") + 1
            raise InputError(
                f"{name}:{place}: this is not {used} text; set data.encoding"
            ) from None


def _encoding_of(head: bytes) -> str:
    if len(head) == _HEAD_BYTES:  # which may end inside a character
        head = head.rstrip(bytes(range(128, 256))).ljust(_HEAD_BYTES)
    # Data need not look like prose, so none of it is sampled: the first encoding that fits wins.
    best = from_bytes(
        head,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return best.encoding.replace("_", "-") if best else "utf-8"
