"""The `.reports` format: a header, then events, each with checksums on length and content."""

from __future__ import annotations

import io
import os
import pickle
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

from dasktrain import disk
from dasktrain.core.state.events import EVENTS, Event
from dasktrain.errors import InputError

FORMAT_VERSION = 7
"""The format's version. Versions only add events and fields, so one reader serves them all."""
Kind = Literal["run", "step"]

_MAGIC = b"dasktrain reports\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}s4sI")  # magic, kind, format version
HEADER_BYTES = _HEADER.size
_FRAME = struct.Struct("<III")  # length, its checksum, the content's checksum
_PROTOCOL = 5
_PICKLE_START = bytes([0x80, _PROTOCOL])


class DamagedReports(InputError):
    """A journal is damaged, or was written by a newer dasktrain."""


def _header(kind: Kind) -> bytes:
    return _HEADER.pack(_MAGIC, kind.encode(), FORMAT_VERSION)


def frame(content: bytes) -> bytes:
    length = len(content)
    return (
        _FRAME.pack(length, zlib.crc32(length.to_bytes(4, "little")), zlib.crc32(content)) + content
    )


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> NoReturn:
        raise TypeError(f"an event holds plain data, which {obj!r} is not")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, but may hold only plain data")


def _content_at(data: bytes, start: int) -> bytes | None:
    """The content of the frame at `start`, or `None` if it is incomplete or fails a checksum."""
    if start + _FRAME.size > len(data):
        return None
    length, length_sum, content_sum = _FRAME.unpack_from(data, start)
    if zlib.crc32(data[start : start + 4]) != length_sum:
        return None
    content = data[start + _FRAME.size : start + _FRAME.size + length]
    return content if len(content) == length and zlib.crc32(content) == content_sum else None


def _event_follows(data: bytes, start: int) -> bool:
    """Whether an intact event comes after the bad frame at `start`.

    If so, the file is damaged. If not, the bad frame is only a last write that is unfinished or was
    torn by a crash.
    """
    found = start + _FRAME.size
    while (found := data.find(_PICKLE_START, found + 1)) != -1:
        if _content_at(data, found - _FRAME.size) is not None:
            return True
    return False


class JournalReader:
    """Reads a journal that may still be growing, and never imports or runs code that it names."""

    def __init__(self, path: Path, kind: Kind) -> None:
        self.path = path
        self.offset = 0
        """The byte offset at which the last complete event ends."""
        self._kind = kind

    def read(self) -> list[Event]:
        """The events since the last call."""
        return list(self.events())

    def events(self) -> Iterator[Event]:
        """Like `read`, but yields the intact events before it raises an error for any damage."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                data = file.read()
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(f"{self.path}: cannot be read: {error.strerror}") from None
        start = self.offset
        if start == 0:
            if len(data) < _HEADER.size and _header(self._kind).startswith(data):
                return
            self._check_header(data)
            self.offset = _HEADER.size
        while (content := _content_at(data, self.offset - start)) is not None:
            event = self._decode(content)
            self.offset += _FRAME.size + len(content)
            yield event
        if _event_follows(data, self.offset - start):
            raise self._damage("a checksum is wrong, and intact events follow")

    def _check_header(self, data: bytes) -> None:
        magic, kind, version = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size, b"\0"))
        if magic != _MAGIC or kind.rstrip(b"\0") != self._kind.encode():
            raise self._damage(f"it does not begin as the .reports of a dasktrain {self._kind}")
        if version < 1:
            raise self._damage(f"no dasktrain writes format version {version}")
        if version > FORMAT_VERSION:
            raise DamagedReports(
                f"{self.path}: has format version {version}, and this dasktrain reads versions "
                f"up to {FORMAT_VERSION}; install a newer dasktrain"
            )

    def _decode(self, content: bytes) -> Event:
        try:
            name, fields = _PlainUnpickler(io.BytesIO(content)).load()
            if name not in EVENTS:
                raise ValueError(
                    f"the event {name!r} is unknown; was it made by a newer dasktrain?"
                )
            return EVENTS[name](**fields)
        except Exception as error:  # pickle documents no bound on what bad input raises
            raise self._damage(str(error)) from error

    def _damage(self, what: str) -> DamagedReports:
        return DamagedReports(
            f"{self.path}: damaged at byte {self.offset}: {what}. "
            "Nothing was changed; restore the file from a backup"
        )


def _upgrade_header(path: Path, kind: Kind) -> None:
    """Write the current format version into an older file, before new events are appended.

    An older dasktrain then asks for an upgrade, instead of calling the file damaged. Only one byte
    changes, so a crash leaves either version.
    """
    with path.open("r+b", buffering=0) as file:
        if file.read(_HEADER.size) != _header(kind):
            os.pwrite(file.fileno(), _header(kind), 0)
            os.fsync(file.fileno())


class JournalWriter:
    """Appends events to a journal, starting at the `offset` that a `JournalReader` has reached."""

    def __init__(self, path: Path, kind: Kind, offset: int) -> None:
        if offset == 0:
            disk.write(path, _header(kind), durable=True)
            disk.sync(path.parent.parent)  # a view may have made the folder without a sync
        self.path = path
        self._kind: Kind | None = kind if offset else None
        """The journal's kind while its header may still need an upgrade, and `None` afterwards."""
        self._end = self._synced = offset or _HEADER.size
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self.dropped = os.fstat(self._descriptor).st_size - self._end
        """How many bytes of a half-written last event were cut off."""
        if self.dropped:
            os.ftruncate(self._descriptor, self._end)

    def append(self, event: Event) -> None:
        if self._kind:
            _upgrade_header(self.path, self._kind)
            self._kind = None
        content = io.BytesIO()
        _PlainPickler(content, _PROTOCOL).dump((type(event).__name__, vars(event)))
        data = rest = frame(content.getvalue())
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            os.ftruncate(self._descriptor, self._end)  # no event may follow a half-written one
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._end += len(data)

    def sync(self) -> None:
        """Flush the appended events to disk. Safe to call from another thread than `append`."""
        end = self._end
        if end != self._synced:
            os.fsync(self._descriptor)
            self._synced = end

    def close(self) -> None:
        os.close(self._descriptor)
