"""Overwriting the values of secrets with stars, in logs, messages and files.

A masked text keeps its length, so a pickle still loads and a file's chunks keep their offsets.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
import math
import operator
import os
import urllib.parse
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dasktrain.spec.checks.credentials import LONG_SECRET, credential_variables

_TELLING_START = 16
"""So much of a secret's start is masked in a text without the rest, as in a line that was cut."""
_AFTER_A_NAME = ("=", ": ", '": "', "': '", '="')


def _spellings(value: str) -> set[bytes]:
    """A value as it is, and as JSON, `repr` and a URL write it."""
    texts = (value, value.strip(), json.dumps(value)[1:-1], repr(value)[1:-1])
    quoted = urllib.parse.quote(os.fsencode(value), safe="")
    return {os.fsencode(text) for text in (*texts, quoted) if text}


class Mask:
    def __init__(self, secrets: Mapping[str, str], environment: Mapping[str, str]) -> None:
        """Texts also lose the credentials of `environment`, which trials inherit undeclared."""
        values = [*secrets.values(), *credential_variables(environment).values()]
        lines = (line.strip() for value in values for line in value.splitlines())
        values += [line for line in lines if len(line) >= LONG_SECRET]
        self._in_texts = {form for value in values for form in _spellings(value)}
        # Weights and names have a short value by chance, so there it counts only after its name.
        self._in_data = {
            form if len(form) >= LONG_SECRET else f"{name}{separator}".encode() + form
            for name, value in secrets.items()
            for form in _spellings(value)
            for separator in _AFTER_A_NAME
        }
        self.reach = max(map(len, self._in_data), default=0)
        """How many bytes `data` needs on both sides of a chunk; 0 if it changes nothing."""

    def data(self, content: bytes) -> bytes:
        return _starred(content, _spans(content, self._in_data, whole=True))

    def log(self, content: bytes, onto: bytes | None = None) -> bytes:
        """`onto` is `content` with the stars that it has got already."""
        return _starred(onto or content, _spans(content, self._in_texts, whole=False))

    def text(self, text: str) -> str:
        """A text without spaces may be the name of a file or a metric, and so counts as data."""
        raw = text.encode(errors="surrogatepass")
        masked = self.log(raw) if " " in text else self.data(raw)
        return text if masked == raw else masked.decode(errors="replace")

    def message(self, value: Any) -> Any:
        """A runner's message, with each of its texts masked."""
        if not self._in_texts:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, bytes):
            return self.log(value)
        if isinstance(value, float) and f"{value:.0f}".encode() in self._in_data:
            return math.nan  # a script has printed a secret of digits, which reads as a metric
        if type(value) is dict:
            return {self.message(key): self.message(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.message, value))
        if dataclasses.is_dataclass(value):
            value = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value)):
                object.__setattr__(value, name, self.message(getattr(value, name)))
        return value

    def undecided(self, content: bytes) -> int:
        """Where the end of `content` starts that more output could turn into a secret."""
        first = len(content)
        for form in self._in_texts:
            at = content.find(form[:1], max(0, len(content) - len(form) + 1))
            while 0 <= at < first and not form.startswith(content[at:]):
                at = content.find(form[:1], at + 1)
            first = at if 0 <= at < first else first
        return first


class MaskedStream:
    """Masks output that comes in parts, by holding back an end that may begin a secret."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._raw = self._masked = b""

    def feed(self, part: bytes) -> bytes:
        raw = self._raw + part
        masked, cut = self._mask.log(raw, self._masked + part), self._mask.undecided(raw)
        self._raw, self._masked = raw[cut:], masked[cut:]
        return masked[:cut]

    def flush(self) -> bytes:
        rest, self._raw, self._masked = self._masked, b"", b""
        return rest


def _spans(content: bytes, forms: Collection[bytes], *, whole: bool) -> Iterator[tuple[int, int]]:
    for form in forms:
        start, at = form if whole else form[:_TELLING_START], -1
        while (at := content.find(start, at + 1)) >= 0:
            same = map(operator.eq, form, content[at : at + len(form)])
            yield at, sum(itertools.takewhile(bool, same))


def _starred(content: bytes, spans: Iterator[tuple[int, int]]) -> bytes:
    if not (found := list(spans)):
        return content
    masked = bytearray(content)
    for at, length in found:
        masked[at : at + length] = b"*" * length
    return bytes(masked)
