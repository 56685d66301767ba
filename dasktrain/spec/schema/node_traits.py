"""What tells one node from another, beyond its counts: labels, and the memory of its GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated

from dasktrain.errors import InputError
from dasktrain.spec.schema.settings import must_be

_SIZE = re.compile(r"(?=[0.]*[1-9])(\d{1,9}(?:\.\d+)?) ?([MG])(iB|B)?", re.ASCII)
_A_LABEL = "a name of letters, digits, dots, dashes and underscores"


def is_label(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"\w[\w.-]*", value, re.ASCII))


Label = Annotated[str, must_be(f"{_A_LABEL} (in quotes, if it is a number)", is_label)]
GpuMemory = Annotated[
    str, must_be("a size such as 40GB", lambda v: isinstance(v, str) and _SIZE.fullmatch(v))
]


def parse_labels(names: Iterable[str], flag: str = "--label") -> tuple[str, ...]:
    labels = tuple(dict.fromkeys(names))
    for wrong in (label for label in labels if not is_label(label)):
        raise InputError(f"{flag}: each label must be {_A_LABEL}, not {wrong!r}")
    return labels


def bytes_in(size: str | None) -> int:
    """The bytes in a `GpuMemory`, or 0 for none. A GB is 1000**3 bytes, and a GiB 1024**3."""
    if not (parts := _SIZE.fullmatch(size or "")):
        return 0
    number, prefix, unit = parts.groups()
    return int(float(number) * (1024 if unit == "iB" else 1000) ** (3 if prefix == "G" else 2))
