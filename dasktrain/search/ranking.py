"""Ranking trials: by Pareto front, then by the first objective, then by trial number."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

Keep = int | Literal["all", "front"]
"""Which trials a step keeps: the best N, all of them, or the first Pareto front."""


class Entry(NamedTuple):
    """One trial's result, as it is ranked."""

    costs: tuple[float, ...]
    """One value for each objective; lower is better."""
    number: int
    point: str
    """Identifies the trial's hps in a search. Of entries with one point, only the best is kept."""


def sign_of(direction: str) -> int:
    """The factor that turns a value of a `min` or `max` objective into a cost: lower is better."""
    return 1 if direction == "min" else -1


def first_sign(objectives: Mapping[str, str]) -> int:
    """The sign of the first objective, which is the one that curves show."""
    return sign_of(next(iter(objectives.values())))


def costs(
    performance: Mapping[str, float], objectives: Mapping[str, str]
) -> tuple[float, ...] | None:
    """The objectives' values, negated where the goal is `max`. `None` unless all are finite."""
    values = tuple(
        performance.get(metric, math.nan) * sign_of(direction)
        for metric, direction in objectives.items()
    )
    return values if all(map(math.isfinite, values)) else None


def dominates(one: Entry, other: Entry) -> bool:
    return one.costs != other.costs and all(map(operator.le, one.costs, other.costs))


def fronts(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """The Pareto fronts, best first. With one objective, each entry is a front of its own."""
    rest = sorted(entries)  # in this order, only an earlier entry can dominate a later one
    if not rest or len(rest[0].costs) < 2:
        yield from ([entry] for entry in rest)
        return
    if len(rest[0].costs) == 2:
        yield from _fronts_of_pairs(rest)
        return
    while rest:
        front: list[Entry] = []
        behind: list[Entry] = []
        for entry in rest:
            beaten = any(dominates(ahead, entry) for ahead in reversed(front))
            (behind if beaten else front).append(entry)
        yield sorted(front, key=lambda entry: (entry.costs[0], entry.number))
        rest = behind


def _fronts_of_pairs(ordered: Sequence[Entry]) -> list[list[Entry]]:
    """A front's last entry has its lowest second cost, so only that one needs comparing."""
    found: list[list[Entry]] = []
    for entry in ordered:
        place = bisect.bisect_left(found, entry.costs[::-1], key=lambda f: f[-1].costs[::-1])
        if place == len(found):
            found.append([])
        found[place].append(entry)
    return found


def kept(entries: Sequence[Entry], keep: Keep) -> list[int]:
    """The trial numbers to keep, best first. With one objective, `front` keeps the single best."""
    chosen: dict[str, int] = {}
    for front in fronts(entries):
        for entry in front:
            chosen.setdefault(entry.point if keep != "all" else str(entry.number), entry.number)
            if len(chosen) == keep:
                return list(chosen.values())
        if keep == "front":
            break
    return list(chosen.values())
