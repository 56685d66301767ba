"""Helpers for tensors that are nested in tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `change` applied to each tensor in it, at any depth."""
    if isinstance(value, Tensor):
        return change(value)
    return map_parts(lambda part: map_tensors(change, part), value)


def map_parts(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the container `value`, with `change` applied to each direct item.

    The copy keeps its class where possible, so that access like `outputs.logits` still works.
    """
    if isinstance(value, (tuple, list)):
        items = [change(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        # Other mappings become plain dicts: their shallow copies may share storage with the
        # original, which the assignments below would then change.
        safe_to_copy = isinstance(value, (dict, UserDict))
        mapping: Any = copy.copy(value) if safe_to_copy else {}
        for key, item in value.items():
            mapping[key] = change(item)
        return mapping
    if fields := _fields_of(value):
        value = copy.copy(value)
        for name, item in fields.items():
            object.__setattr__(value, name, change(item))  # the dataclass may be frozen
    return value


def weighted_sum(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted sum of equally structured `values`. Integer tensors come from the first."""
    columns = zip(*map(tensors_in, values), strict=True)

    def add(first: Tensor) -> Any:
        column = next(columns)
        if not first.is_floating_point() or list(weights) == [1]:
            return first
        terms = (each * weight for each, weight in zip(column, weights, strict=True))
        return sum(terms, next(terms))

    return map_tensors(add, values[0])


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    else:
        for item in _fields_of(value).values():
            yield from tensors_in(item)


def _fields_of(value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(type(value)):
        return {}
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
