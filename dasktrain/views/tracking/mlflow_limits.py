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
"""The most points in a batch. MLflow allows 1,000 items, and a tag is sent with the points."""
_MAX_KEY_BYTES = 250
_MAX_VALUE_BYTES = 5000
"""MLflow's limit for a tag's value. Its limit for a parameter is 6,000."""
_MAX_BATCH_BYTES = 900_000
"""The most bytes of points or parameters in a request. The rest of MLflow's 1 MB is for tags."""
_BYTES_AROUND_AN_ITEM = 120
_HASH_LETTERS = 8


@functools.cache
def key_for(name: str) -> str:
    """`name` if MLflow accepts it, and otherwise a sanitised form with a hash to keep it unique."""
    plain = re.sub(r"[^\w./ -]", "_", name)
    if any(not part or part.startswith("..") or part == "." for part in plain.split("/")):
        plain = re.sub(r"[./]", "_", plain)
    if name and plain == name and len(name.encode()) <= _MAX_KEY_BYTES:
        return name
    prefix = _cut(plain, _MAX_KEY_BYTES - _HASH_LETTERS - 1)
    return f"{prefix}-{digest(ascii(name))[:_HASH_LETTERS]}"


def text_for(value: Any, limit: int = _MAX_VALUE_BYTES) -> str:
    """A value as the text of a parameter or tag, cut to `limit` bytes with three dots."""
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
