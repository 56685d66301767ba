"""Scores, hps and messages in a compact form that JSON and JavaScript can hold."""

from __future__ import annotations

import json
import math
import re
from typing import Any, NamedTuple

from dasktrain.core.cause import cause
from dasktrain.spec.plain import digest

WHOLE_MESSAGES = 200
"""The number of distinct messages cut to `_MESSAGE_LENGTH`. Later ones get `_SHORT_LENGTH`."""
_MESSAGE_LENGTH = 20_000
_SHORT_LENGTH = 300
_PLACED = re.compile(r"[\w.<>]+ at .+:\d+")
_NUMBER = re.compile(
    r"0x[0-9a-f]{4,}|[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?(?: ?(?:[kmgt]i?b|bytes)\b)?", re.IGNORECASE
)


def plain_score(value: float | None) -> float | str | None:
    """A finite score as it is, and any other as `NaN`, `Infinity` or `-Infinity` in a string."""
    return value if value is None or math.isfinite(value) else json.dumps(value)


def plain_hp(value: Any) -> float | str:
    """An hp's value as a number if JavaScript can hold it exactly, and otherwise as text."""
    is_float = type(value) is float and math.isfinite(value)
    is_exact = is_float or (type(value) is int and abs(value) <= 2**53)
    return value if is_exact or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def without_numbers(line: str) -> str:
    """Mask the numbers, sizes and addresses in an error line, so that similar errors are equal."""
    return _NUMBER.sub("0", line)


class Message(NamedTuple):
    text: str
    cause: str
    group: str
    """Messages share a group if their causes differ only in numbers other than a line's."""


class MessageTable:
    """Each distinct message, stored once: thousands of trials may fail with the same traceback."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._indexes: dict[str, int] = {}

    def index_of(self, text: str | None) -> int | None:
        if not text:
            return None
        if text not in self._indexes:
            self._indexes[text] = len(self.messages)
            length = _MESSAGE_LENGTH if len(self.messages) < WHOLE_MESSAGES else _SHORT_LENGTH
            cut = "[cut short; reports.json has all of it]\n…" if len(text) > length else ""
            line = cause(text)
            group = digest(line if _PLACED.fullmatch(line) else without_numbers(line))
            self.messages.append(Message(cut + text[-length:], line[:_SHORT_LENGTH], group))
        return self._indexes[text]
