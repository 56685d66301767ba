"""The random and grid samplers."""

from __future__ import annotations

import math
import random
from collections.abc import Container, Mapping
from typing import Any

from dasktrain.search.view import Search
from dasktrain.spec.plain import same, value_key
from dasktrain.spec.planning import grid
from dasktrain.spec.schema.space import Domain, Point, Space


def draw(domains: Mapping[str, Domain], seed: int, fixed: Mapping[str, Any]) -> Point:
    """A random point of the space, with the values in `fixed` taken as given.

    Each key has its own generator, so adding a key does not change the values of the others.
    """
    point: Point = {}
    for key, domain in domains.items():
        if domain.applies(point):
            # `random()` is the only method whose results Python keeps the same across versions.
            fraction = random.Random(f"{seed}:{key}").random()
            point[key] = fixed[key] if key in fixed else value_at(domain, fraction)
    return point


def value_at(domain: Domain, fraction: float) -> Any:
    """The value at `fraction` of the way through the domain, with 0 <= `fraction` < 1."""
    if listed := domain.choice or domain.steps:
        return listed[int(fraction * len(listed))]
    low, high = domain.low, domain.high + (0 if domain.is_continuous else 1)
    if domain.is_log:
        value = math.exp(math.log(low) + fraction * (math.log(high) - math.log(low)))
    else:
        value = low + fraction * (high - low)
    # Round to 12 digits, because the last digits of exp and log differ between C libraries.
    value = float(f"{value:.12g}") if domain.is_continuous else math.floor(value)
    return min(max(value, domain.low), domain.high)


def fraction_of(domain: Domain, value: Any) -> float:
    """The inverse of `value_at`. A value of a finite domain gets the middle of its share."""
    if domain.choice is not None:
        index = next(i for i, choice in enumerate(domain.choice) if same(choice, value))
        return (index + 0.5) / len(domain.choice)
    if domain.steps:
        return (domain.steps.nearest(value) + 0.5) / len(domain.steps)
    scale = math.log if domain.is_log else float
    width = 0 if domain.is_continuous else 1
    low, high = scale(domain.low), scale(domain.high + width)
    return ((scale(value) + scale(value + width)) / 2 - low) / (high - low)


class RandomSampler:
    def propose(self, search: Search) -> Point:
        return draw(search.space, search.seed, {})


class GridSampler:
    """Proposes the first grid point not in `taken`, so a larger grid adds only its new points."""

    def __init__(self, space: Space, taken: Container[str]) -> None:
        self._points = grid.points(space)
        self._taken = taken

    def propose(self, search: Search) -> Point | None:
        return next((p for p in self._points if value_key(p) not in self._taken), None)
