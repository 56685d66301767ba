"""Which jobs to ask for, which to give back, and when to stop trying. No I/O and no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key")

_TRIES = 3
_TRIES_ONCE_PROVEN = 10
_LONGEST_PAUSE = 300.0


@dataclass(frozen=True)
class PartitionOption:
    """A partition, as one step sees it."""

    share: float
    slots: int
    """How many of the step's trials one of its jobs runs at once."""


def to_order(
    choices: Mapping[str, PartitionOption], present: Iterable[str], missing: float, room: int
) -> list[str]:
    """The partition of each job to submit: at most `room`, and no more than `missing` slots take.

    `present` has the partition of each job that there is already.
    """
    counts, order = Counter(present), list[str]()
    usable = [name for name, choice in choices.items() if choice.slots]
    while usable and missing > 0 and len(order) < room:
        # Sainte-Laguë's rule keeps the shares as well as whole numbers can, at every total.
        name = max(usable, key=lambda name: choices[name].share / (2 * counts[name] + 1))
        order.append(name)
        counts[name] += 1
        missing -= choices[name].slots
    return order


def needed(waiting: Mapping[Key, int], missing: float) -> list[Key]:
    """Of the jobs that have yet to join, with their slots and oldest first, those still of use."""
    kept = []
    for job, slots in waiting.items():
        if slots and missing > 0:
            kept.append(job)
            missing -= slots
    return kept


@dataclass
class Setbacks:
    """The failures in a row of a partition's jobs."""

    count: int = 0
    last: float = -math.inf
    cause: str = ""
    proven: bool = False
    """It has worked before, so what is wrong is more likely an outage than a mistake."""

    def add(self, cause: str, *, submitted: float, now: float) -> bool:
        """Jobs that were out together fail for one reason, and count once. Says if this counted."""
        if submitted <= self.last:
            return False
        self.count, self.last, self.cause = self.count + 1, now, cause
        return True

    def clear(self) -> None:
        self.count, self.proven = 0, True

    @property
    def given_up(self) -> bool:
        return self.count >= (_TRIES_ONCE_PROVEN if self.proven else _TRIES)

    def pauses(self, now: float) -> bool:
        return self.count > 0 and now < self.last + min(2.0**self.count, _LONGEST_PAUSE)
