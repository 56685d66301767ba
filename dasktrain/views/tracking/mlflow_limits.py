"""Names, values and batches that stay within the documented limits of MLflow's REST API."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from dasktrain.spec.plain import digest

Item = TypeVar("Item", bound=tuple[Any, ...])

MAX_PARAMS = 100
MAX_POINTS = 990
"""A batch holds 1,000 things in all, and a tag goes with its points."""
_MAX_KEY_BYTES = 250
_MAX_VALUE_BYTES = 5000
"""The limit for a tag. That for a parameter is 6,000."""
_MAX_BATCH_BYTES = 900_000
"""Of the 1 MB that a request may have. The rest is for tags."""
_BYTES_AROUND_AN_ITEM = 120
_HASH_LETTERS = 8


@functools.cache
def key_for(name: str) -> str:
    """`name` if MLflow takes it. Otherwise a likeness, with a hash that keeps it apart."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    if any(not part or part.startswith("..") or part == "." for part in plain.split("/")):
        plain = re.sub(r"[./]", "_", plain)
    if name and plain == name and len(name.encode()) <= _MAX_KEY_BYTES:
        return name
    likeness = _cut(plain, _MAX_KEY_BYTES - _HASH_LETTERS - 1)
    return f"{likeness}-{digest(ascii(name))[:_HASH_LETTERS]}"


def text_for(value: Any, limit: int = _MAX_VALUE_BYTES) -> str:
    """A parameter's or a tag's value. One that is too long ends in three dots."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return text if len(text.encode()) <= limit else f"{_cut(text, limit - 3)}..."


def name_for(name: str) -> str:
    return text_for(name, _MAX_KEY_BYTES)


def _cut(text: str, limit: int) -> str:
    return text.encode()[:limit].decode(errors="ignore")


def batches(items: Sequence[Item], most: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        cost = len(json.dumps(item)) + _BYTES_AROUND_AN_ITEM
        if len(batch) == most or size + cost > _MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += cost
    if batch:
        yield batch
