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

_PREFIX_BYTES = 16
"""In logs, a prefix of a secret is masked from this length on, in case the line was truncated."""
_AFTER_A_NAME = ("=", ": ", '": "', "': '", '="')


def _spellings(value: str) -> set[bytes]:
    """A secret's encodings: verbatim, and as escaped by JSON, `repr` and URL quoting."""
    texts = (value, value.strip(), json.dumps(value)[1:-1], repr(value)[1:-1])
    quoted = urllib.parse.quote(os.fsencode(value), safe="")
    return {os.fsencode(text) for text in (*texts, quoted) if text}


class Mask:
    def __init__(self, secrets: Mapping[str, str], environment: Mapping[str, str]) -> None:
        """In logs and messages, credentials inherited from `environment` are masked too."""
        values = [*secrets.values(), *credential_variables(environment).values()]
        lines = (line.strip() for value in values for line in value.splitlines())
        values += [line for line in lines if len(line) >= LONG_SECRET]
        self._in_texts = {form for value in values for form in _spellings(value)}
        # A short secret can occur in weights by chance, so data is masked only after its name.
        self._in_data = {
            form if len(form) >= LONG_SECRET else f"{name}{separator}".encode() + form
            for name, value in secrets.items()
            for form in _spellings(value)
            for separator in _AFTER_A_NAME
        }
        self.overlap = max(map(len, self._in_data), default=0)
        """The bytes of context that `data` needs on each side of a chunk; 0 without secrets."""

    def data(self, content: bytes) -> bytes:
        return _starred(content, _spans(content, self._in_data, exact=True))

    def log(self, content: bytes, onto: bytes | None = None) -> bytes:
        """Mask a log. `onto` is a partly masked copy of `content`, whose stars are kept."""
        return _starred(onto or content, _spans(content, self._in_texts, exact=False))

    def text(self, text: str) -> str:
        """Mask a string. One without spaces may be a file or metric name, so `data` masks it."""
        raw = text.encode(errors="surrogatepass")
        masked = self.log(raw) if " " in text else self.data(raw)
        return text if masked == raw else masked.decode(errors="replace")

    def message(self, value: Any) -> Any:
        """A copy of a runner's message, with every string in it masked."""
        if not self._in_texts:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, bytes):
            return self.log(value)
        if isinstance(value, float) and f"{value:.0f}".encode() in self._in_data:
            return math.nan  # a trial has printed a numeric secret, which was parsed as a metric
        if type(value) is dict:
            return {self.message(key): self.message(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.message, value))
        if dataclasses.is_dataclass(value):
            value = copy.copy(value)
            for name in (field.name for field in dataclasses.fields(value)):
                object.__setattr__(value, name, self.message(getattr(value, name)))
        return value

    def partial_secret_at(self, content: bytes) -> int:
        """The offset of the longest suffix of `content` that could be the start of a secret."""
        first = len(content)
        for form in self._in_texts:
            at = content.find(form[:1], max(0, len(content) - len(form) + 1))
            while 0 <= at < first and not form.startswith(content[at:]):
                at = content.find(form[:1], at + 1)
            first = at if 0 <= at < first else first
        return first


class MaskedStream:
    """Masks output that arrives in parts, by holding back a suffix that may begin a secret."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._raw = self._masked = b""

    def feed(self, part: bytes) -> bytes:
        raw = self._raw + part
        masked, cut = self._mask.log(raw, self._masked + part), self._mask.partial_secret_at(raw)
        self._raw, self._masked = raw[cut:], masked[cut:]
        return masked[:cut]

    def flush(self) -> bytes:
        rest, self._raw, self._masked = self._masked, b"", b""
        return rest


def _spans(content: bytes, forms: Collection[bytes], *, exact: bool) -> Iterator[tuple[int, int]]:
    for form in forms:
        start, at = form if exact else form[:_PREFIX_BYTES], -1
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
