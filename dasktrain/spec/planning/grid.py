"""Enumerating and counting the points of a finite search space, in bounded time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from dasktrain.spec.plain import value_key
from dasktrain.spec.schema.space import Point, Space, listed

MAX_GRID = 1_000_000
"""The maximum size of a grid search that sets no `trials`. Counting also stops here."""
MAX_FORBIDDEN = 1_000_000
"""The maximum number of forbidden points that enumerating a grid may skip."""

_END = object()
_ABSENT = object()
"""The placeholder value of a conditional key whose `when` does not hold."""


class TooManyForbidden(Exception):
    def __str__(self) -> str:
        return f"the grid has skipped {MAX_FORBIDDEN:,} forbidden points, which is the limit"


def points(space: Space) -> Iterator[Point]:
    """Iterate over the grid's allowed points, with the last key changing fastest."""
    return map(dict, _walk(space))


def count(space: Space, most: int) -> int | None:
    """Count the allowed points up to `most`. Returns `None` after too many forbidden points."""
    try:
        return sum(1 for _ in itertools.islice(_walk(space), most))
    except TooManyForbidden:
        return None


def _walk(space: Space) -> Iterator[Point]:
    """Yield each allowed point of the grid, reusing one dict for all of them.

    A bitmask tracks which `forbid` patterns still match the values chosen so far, so the cost per
    point does not depend on the number of patterns.
    """
    keys, point, passed = list(space.domains), Point(), 0
    masks = [_masks(space, key) for key in keys]
    stack: list[tuple[Iterator[Any], int]] = []
    matching = (1 << len(space.forbid)) - 1
    while True:
        if len(stack) < len(keys):
            domain = space.domains[keys[len(stack)]]
            stack.append((iter(domain.values if domain.applies(point) else [_ABSENT]), matching))
        elif not matching:
            yield point
        elif (passed := passed + 1) > MAX_FORBIDDEN:
            raise TooManyForbidden
        while stack and (value := next(stack[-1][0], _END)) is _END:
            stack.pop()
            point.pop(keys[len(stack)], None)
        if not stack:
            return
        matching, (unnamed, by_value) = stack[-1][1], masks[len(stack) - 1]
        if value is not _ABSENT:
            point[keys[len(stack) - 1]] = value
        if matching:
            named = by_value and value is not _ABSENT and by_value.get(_key_of(value))
            matching &= unnamed | (named or 0)


def _masks(space: Space, key: str) -> tuple[int, dict[object, int]]:
    """Bitmasks of the `forbid` patterns that ignore `key`, and of those matching each value."""
    unnamed, by_value = 0, dict[object, int]()
    for bit, pattern in enumerate(space.forbid):
        if key not in pattern:
            unnamed |= 1 << bit
            continue
        for value in map(_key_of, (*listed(pattern[key]), pattern[key])):
            by_value[value] = by_value.get(value, 0) | 1 << bit
    return unnamed, by_value


def _key_of(value: Any) -> object:
    return value if type(value) in (int, float, str) else (value_key(value),)
