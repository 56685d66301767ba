"""Ranking trials: by Pareto front, then by the first objective, then by trial number."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

Keep = int | Literal["all", "front"]
"""Which trials a step keeps: the best N, all of them, or the first Pareto front."""


class Entry(NamedTuple):
    """One trial's result, as it is ranked."""

    costs: tuple[float, ...]
    """One for each objective; lower is better."""
    number: int
    point: str
    """Identifies the trial's hps in a search. Of entries with one point, only the best is kept."""


def costs(
    performance: Mapping[str, float], objectives: Mapping[str, str]
) -> tuple[float, ...] | None:
    """The objectives' values, negated where the goal is `max`. `None` unless all are finite."""
    values = tuple(
        performance.get(metric, math.nan) * (1 if direction == "min" else -1)
        for metric, direction in objectives.items()
    )
    return values if all(map(math.isfinite, values)) else None


def _dominates(one: Entry, other: Entry) -> bool:
    return one.costs != other.costs and all(map(lambda a, b: a <= b, one.costs, other.costs))


def _fronts(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """The Pareto fronts, best first. With one objective, each entry is a front of its own."""
    rest = sorted(entries)  # in this order, only an earlier entry can dominate a later one
    if not rest or len(rest[0].costs) < 2:
        yield from ([entry] for entry in rest)
        return
    while rest:
        front: list[Entry] = []
        behind: list[Entry] = []
        for entry in rest:
            beaten = any(_dominates(ahead, entry) for ahead in reversed(front))
            (behind if beaten else front).append(entry)
        yield sorted(front, key=lambda entry: (entry.costs[0], entry.number))
        rest = behind


def kept(entries: Sequence[Entry], keep: Keep) -> list[int]:
    """The trial numbers to keep, best first. With one objective, `front` keeps the single best."""
    chosen: dict[str, int] = {}
    for front in _fronts(entries):
        for entry in front:
            chosen.setdefault(entry.point if keep != "all" else str(entry.number), entry.number)
            if len(chosen) == keep:
                return list(chosen.values())
        if keep == "front":
            break
    return list(chosen.values())


def hopeless(entries: Sequence[Entry], keep: Keep) -> list[int]:
    """The numbers of the trials that can never be kept, whatever results are still to come."""
    if keep == "all" or not entries:
        return []
    if len(entries[0].costs) < 2:
        return sorted({entry.number for entry in entries} - set(kept(entries, keep)))
    # The current ranking is not final, since a new result can push a better-ranked entry to a later
    # front. Only the entries that dominate an entry are sure to stay ahead of it.
    lost = []
    for entry in entries:
        ahead = {other.point for other in entries if _dominates(other, entry)}
        if entry.point in ahead or len(ahead) >= (1 if keep == "front" else keep):
            lost.append(entry.number)
    return lost
