"""Finding the results that can never be kept, whatever results are still to come.

With several objectives the current ranking is not final, since a new result can push a
better-ranked entry to a later Pareto front. Only entries that dominate another stay ahead of it.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import Literal

from dasktrain.search.ranking import Entry, dominates, kept

_COSTS = attrgetter("costs")


class Contest:
    """The results that may yet be kept. A new result is compared only with these."""

    def __init__(self, keep: int | Literal["front"]) -> None:
        self._keep = keep
        self._entries: dict[int, Entry] = {}
        self._layers: list[_Layer] = []
        """With several objectives, the entries in groups of which none dominates another."""

    def add(self, entry: Entry) -> list[int]:
        """Add a result, remove those that can no longer be kept, and return their numbers."""
        self.withdraw(entry.number)
        self._entries[entry.number] = entry
        if len(entry.costs) < 2:
            lost = self._entries.keys() - kept(list(self._entries.values()), self._keep)
        elif self._is_hopeless(entry):
            lost = {entry.number}  # whatever this entry dominates has already been removed
        else:
            beaten = [other for layer in self._layers for other in layer.behind(entry)]
            self._place(entry)
            lost = {other.number for other in beaten if self._is_hopeless(other)}
        for number in lost:
            self.withdraw(number)
        return sorted(lost)

    def withdraw(self, number: int) -> None:
        """Forget the entry with this number, if there is one."""
        if entry := self._entries.pop(number, None):
            for layer in self._layers:
                layer.discard(entry)
            self._layers = [layer for layer in self._layers if layer.entries]

    def _place(self, entry: Entry) -> None:
        for layer in self._layers:
            if not any(layer.ahead(entry)) and not any(layer.behind(entry)):
                bisect.insort(layer.entries, entry)
                return
        self._layers.append(_Layer(entry))

    def _is_hopeless(self, entry: Entry) -> bool:
        points = set()
        for layer in self._layers:
            for other in layer.ahead(entry):
                points.add(other.point)
                if other.point == entry.point or self._keep in ("front", len(points)):
                    return True
        return False


class _Layer:
    """Sorted entries, of which none dominates another.

    With two objectives the second cost falls as the first rises. The entries that dominate a given
    one therefore lie just before its position, and those that it dominates just after.
    """

    def __init__(self, first: Entry) -> None:
        self.entries = [first]

    def discard(self, entry: Entry) -> None:
        place = bisect.bisect_left(self.entries, entry)
        if self.entries[place : place + 1] == [entry]:
            del self.entries[place]

    def ahead(self, entry: Entry) -> Iterator[Entry]:
        """The entries that dominate `entry`."""
        end = bisect.bisect_left(self.entries, entry.costs, key=_COSTS)
        earlier = map(self.entries.__getitem__, reversed(range(end)))
        select = itertools.takewhile if len(entry.costs) == 2 else filter
        return select(lambda other: dominates(other, entry), earlier)

    def behind(self, entry: Entry) -> Iterator[Entry]:
        """The entries that `entry` dominates."""
        start = bisect.bisect_right(self.entries, entry.costs, key=_COSTS)
        later = map(self.entries.__getitem__, range(start, len(self.entries)))
        select = itertools.takewhile if len(entry.costs) == 2 else filter
        return select(lambda other: dominates(entry, other), later)
