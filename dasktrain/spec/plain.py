"""Helpers for JSON-like data: size limits, stable hashing, lookup, comparison and merging."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any

MAX_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""The maximum number of values in a pipeline after its YAML aliases are expanded."""
MAX_EXPANDED_BYTES = 32 * 1024 * 1024
"""The maximum size of a pipeline after aliases are expanded and `defaults` are copied to steps."""

MISSING: Any = object()


canonical = json.JSONEncoder(sort_keys=True).encode


def digest(*values: Any) -> str:
    """A hash of JSON-serializable `values` that is the same in every process and release."""
    return hashlib.sha256(canonical(values).encode()).hexdigest()[:16]


def seed_from(*values: Any) -> int:
    """A seed derived from `values`, small enough for NumPy and scikit-learn (under 32 bits)."""
    return int(digest(*values), 16) % 2**31


def look_up(data: Any, dotted: str) -> Any:
    """The value in nested `data` at a key such as `model.width`, or `MISSING` if there is none.

    The innermost dict key may itself contain dots.
    """
    parts = dotted.split(".")
    for depth, part in enumerate(parts):
        if isinstance(data, Mapping) and (rest := ".".join(parts[depth:])) in data:
            return data[rest]
        if isinstance(data, Mapping) and part in data:
            data = data[part]
        elif isinstance(data, list) and part.isdigit() and int(part) < len(data):
            data = data[int(part)]
        elif not (isinstance(data, str) and part == "type"):  # NAME is short for {type: NAME}
            return MISSING
    return data


def value_key(value: Any) -> str:
    """A dict key for a setting's value, under which 1 equals 1.0 but neither equals `True`."""
    return canonical(_whole_floats_as_ints(value))


def _whole_floats_as_ints(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_floats_as_ints(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_floats_as_ints(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def same(one: Any, other: Any) -> bool:
    """Whether two settings are equal. Unlike with `==`, a bool never equals a number."""
    if isinstance(one, dict | list):
        return bool(one == other) and value_key(one) == value_key(other)
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def merge(weak: Any, strong: Any, *, plain: bool = False, sampled: bool = False) -> Any:
    """A deep copy of the setting `weak`, overridden by `strong`.

    Mappings merge recursively, other values replace, and `None` unsets a key. Unless the data is
    `plain`, a mapping with a `type` is a component. If `strong` changes that type, the arguments in
    `weak` are dropped, except when a search has `sampled` the new type.
    """
    if not plain and isinstance(strong, str) and isinstance(weak, Mapping) and "type" in weak:
        strong = {"type": strong}
    if not isinstance(strong, Mapping):
        return copy.deepcopy(strong)
    if not plain and isinstance(weak, str):
        weak = {"type": weak}
    if not isinstance(weak, Mapping):
        weak = {}
    retyped = "type" in weak and strong.get("type", weak["type"]) != weak["type"]
    merged = {} if retyped and not (plain or sampled) else copy.deepcopy(dict(weak))
    for key, value in strong.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, plain=plain, sampled=sampled)
    return merged
