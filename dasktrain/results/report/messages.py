"""The messages of a report's trials and attempts."""

from __future__ import annotations

from typing import NamedTuple

from dasktrain.core.cause import cause, without_numbers

WHOLE_MESSAGES = 200
"""This many distinct messages get `_MESSAGE_LENGTH` characters; later ones `_SHORT_LENGTH`."""
_MESSAGE_LENGTH = 20_000
_SHORT_LENGTH = 300


class Message(NamedTuple):
    text: str
    cause: str
    group: int
    """Messages share a group if their causes differ only in numbers."""


class MessageTable:
    """Each distinct message, stored once: thousands of trials may fail with the same traceback."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._indexes: dict[str, int] = {}
        self._groups: dict[str, int] = {}

    def index_of(self, text: str | None) -> int | None:
        if not text:
            return None
        if text not in self._indexes:
            self._indexes[text] = len(self.messages)
            length = _MESSAGE_LENGTH if len(self.messages) < WHOLE_MESSAGES else _SHORT_LENGTH
            cut = "[cut short; reports.json has all of it]\n…" if len(text) > length else ""
            line = cause(text)
            group = self._groups.setdefault(without_numbers(line), len(self._groups))
            self.messages.append(Message(cut + text[-length:], line[:_SHORT_LENGTH], group))
        return self._indexes[text]
