"""The few records of TensorBoard's event files that a run needs, as bytes.

They are encoded here because importing a library that writes them imports torch as well.
Field numbers are those of TensorBoard's `event.proto`, `summary.proto` and, for hyper-parameters,
`plugin_data.proto`.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

_SESSION_START = 1
_SUCCESS, _FAILURE = 1, 2
_EMPTY_FLOAT_TENSOR = b"\x08\x01\x12\x02\x12\x00"


def opening(time: float) -> bytes:
    """It tells a reader to forget what it has read from the trial's earlier files."""
    version = _event(time, 0, _field(3, b"brain.Event:2"))
    return version + _event(time, 0, _field(7, _integer(1, _SESSION_START)))


def scalars(time: float, step: int, values: Mapping[str, float]) -> bytes:
    summary = b"".join([_before_scalar(tag) + _float32(value) for tag, value in values.items()])
    return _event(time, step, _field(5, summary))


def hparams(time: float, values: Mapping[str, Any]) -> bytes:
    entries = [_field(1, _text(1, key) + _field(2, _hparam(values[key]))) for key in values]
    return _session(time, "session_start_info", _field(3, b"".join(entries) + _double(5, time)))


def ending(time: float, *, failed: bool) -> bytes:
    status = _integer(1, _FAILURE if failed else _SUCCESS)
    return _session(time, "session_end_info", _field(4, status + _double(2, time)))


def _hparam(value: Any) -> bytes:
    if isinstance(value, bool):
        return _integer(4, value)
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        return _double(2, value)
    return _text(3, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _session(time: float, tag: str, content: bytes) -> bytes:
    metadata = _field(1, _field(1, b"hparams") + _field(2, content))
    value = _text(1, f"_hparams_/{tag}") + _field(8, _EMPTY_FLOAT_TENSOR) + _field(9, metadata)
    return _event(time, 0, _field(5, _field(1, value)))


@functools.lru_cache(maxsize=1024)
def _before_scalar(tag: str) -> bytes:
    """A summary's value, less its last four bytes, which are the number."""
    return _field(1, _text(1, tag) + bytes([2 << 3 | 5, 0, 0, 0, 0]))[:-4]


def _event(time: float, step: int, content: bytes) -> bytes:
    event = _double(1, time) + _integer(2, step) + content
    return _length(len(event)) + event + _checksum(event)


# Protocol buffers


def _varint(number: int) -> bytes:
    found = bytearray()
    while number > 0x7F:
        found.append(number & 0x7F | 0x80)
        number >>= 7
    found.append(number)
    return bytes(found)


def _field(number: int, content: bytes) -> bytes:
    if len(content) <= 0x7F:
        return bytes((number << 3 | 2, len(content))) + content
    return bytes((number << 3 | 2,)) + _varint(len(content)) + content


def _text(number: int, text: str) -> bytes:
    return _field(number, text.encode(errors="backslashreplace"))


def _integer(number: int, value: int) -> bytes:
    return bytes((number << 3,)) + _varint(value % 2**64)


def _double(number: int, value: float) -> bytes:
    return struct.pack("<Bd", number << 3 | 1, value)


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except OverflowError:
        return struct.pack("<f", math.copysign(math.inf, value))


# The frame of a record


@functools.lru_cache(maxsize=1024)
def _length(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC32C = list(map(_crc_of_byte, range(256)))


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TensorFlow does."""
    crc, table = 0xFFFFFFFF, _CRC32C
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
