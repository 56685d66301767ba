"""From a file's bytes to its text, whole or line by line."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import math
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from dasktrain.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WITHOUT_BOM = ["utf_16_le", "utf_16_be"]
"""UTF-16 without a byte order mark.

Almost any bytes decode as these, so they are tried only for a file with NUL bytes.
"""
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "a gzip (its name must end in .gz)",
}
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK_BYTES = 1 << 20


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if its suffix says so. `name` is for messages."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{name} cannot be read: {cause}") from None


def read_text(path: Path, name: str, encoding: str | None) -> tuple[str, list[str]]:
    """The text of a file, with a note for the log if its encoding is in doubt."""
    text, notes = _decoded(path, name, encoding)
    return unicodedata.normalize("NFC", text), notes


def read_lines(path: Path, name: str, encoding: str | None, notes: list[str]) -> Iterator[str]:
    """Each ends in a plain newline. A file in UTF-8 is never in memory as a whole."""
    if encoding in (None, "utf-8", "utf-8-sig") and _is_plain_utf_8(path, name):
        with opened(path, name) as file:
            for line in io.TextIOWrapper(file, "utf-8"):
                yield line.lstrip("\ufeff").rstrip("\x1a")
        return
    text, its_notes = _decoded(path, name, encoding)
    notes += its_notes
    yield from io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")


def _is_plain_utf_8(path: Path, name: str) -> bool:
    with opened(path, name) as file:
        blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
        try:
            return not any(
                "\0" in text or "PK\3\4" in text for text in codecs.iterdecode(blocks, "utf-8")
            )
        except UnicodeDecodeError:
            return False


def _decoded(path: Path, name: str, encoding: str | None) -> tuple[str, list[str]]:
    with opened(path, name) as file:
        raw = file.read()
    for start, what in _NOT_TEXT.items():
        if raw.startswith(start):
            raise InputError(f"{name} is {what} file, not text; save it as CSV or plain text")
    text, used = _decode_as(raw, name, encoding) if encoding else _detect_and_decode(raw, name)
    notes = [f"{name} is not UTF-8, and is read as {used}"] if used == "cp1252" != encoding else []
    return text.lstrip("\ufeff").rstrip("\x1a"), notes


def _decode_as(raw: bytes, name: str, encoding: str) -> tuple[str, str]:
    try:
        return raw.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}:{line}: this is not {encoding} text; check data.encoding"
        ) from None


def _detect_and_decode(raw: bytes, name: str) -> tuple[str, str]:
    # Data need not look like prose, so the threshold is infinite: no decoding is rejected for
    # looking messy. UTF-8 is preferred, because charset_normalizer's own ranking takes some valid
    # UTF-8 for Windows-1252.
    has_nul = b"\0" in raw
    offered = _ENCODINGS + (_WITHOUT_BOM if has_nul else [])
    decodings = from_bytes(
        raw, cp_isolation=offered, threshold=math.inf, preemptive_behaviour=False
    )
    utf_8 = (each for each in decodings if each.encoding == "utf_8" and not has_nul)
    if (best := next(utf_8, decodings.best())) is None:
        raise InputError(f"{name} is neither Unicode nor Windows-1252 text; set data.encoding")
    return str(best), best.encoding
