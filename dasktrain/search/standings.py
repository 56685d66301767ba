"""Rankings of a search's trials, updated incrementally as single trials change.

A decision that needs only one trial's rank, or only the best trials, thus avoids a full scan.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Generic, Protocol, TypeVar


class _Numbered(Protocol):
    @property
    def number(self) -> int: ...


Trial = TypeVar("Trial", bound=_Numbered)
Score = tuple[float, ...]
"""A trial's sort key, without NaNs; lower is better."""
Measure = Callable[[Trial], Score | None]
"""Scores a trial, or leaves it out with `None`. Equal measures share one ranking."""
_NONE = range(0)


class Standings(Generic[Trial]):
    def __init__(self, trials: Iterable[Trial] = ()) -> None:
        self._trials: list[Trial] = []
        self._numbers: list[int] = []
        self._orders: dict[Measure[Trial], _Order[Trial]] = {}
        for trial in trials:
            self.put(trial)

    def __len__(self) -> int:
        return len(self._trials)

    def __getitem__(self, number: int) -> Trial:
        (trial,) = self._trials[self._places(range(number, number + 1))]
        return trial

    def put(self, trial: Trial) -> None:
        """Add a trial, or replace the one with its number."""
        place = bisect.bisect_left(self._numbers, trial.number)
        if self._numbers[place : place + 1] == [trial.number]:
            self._trials[place] = trial
        else:
            self._numbers.insert(place, trial.number)
            self._trials.insert(place, trial)
        for order in self._orders.values():
            order.put(trial)

    def in_order(self, hidden: range = _NONE) -> list[Trial]:
        """The trials whose numbers are not `hidden`, in order."""
        places = self._places(hidden)
        return self._trials[: places.start] + self._trials[places.stop :]

    def ranking(self, measure: Measure[Trial], hidden: range = _NONE) -> Ranking:
        """The trials that `measure` scores, ranked. The result is valid until the next `put`."""
        if measure not in self._orders:
            self._orders[measure] = _Order(measure, self._trials)
        return Ranking(self._orders[measure], self._numbers[self._places(hidden)])

    def _places(self, numbers: range) -> slice:
        start = bisect.bisect_left(self._numbers, numbers.start)
        return slice(start, bisect.bisect_left(self._numbers, numbers.stop))


class _Order(Generic[Trial]):
    def __init__(self, measure: Measure[Trial], trials: Iterable[Trial]) -> None:
        self._measure = measure
        self.scores = {t.number: score for t in trials if (score := measure(t)) is not None}
        self.best_first = sorted((score, number) for number, score in self.scores.items())

    def put(self, trial: Trial) -> None:
        if (old := self.scores.pop(trial.number, None)) is not None:
            del self.best_first[bisect.bisect_left(self.best_first, (old, trial.number))]
        if (new := self._measure(trial)) is not None:
            self.scores[trial.number] = new
            bisect.insort(self.best_first, (new, trial.number))


class Ranking:
    """The visible trials that a measure scores. Iterating gives their numbers, best first."""

    def __init__(self, order: _Order[Trial], hidden: Collection[int]) -> None:
        self._best_first = order.best_first
        self._hidden = {number: order.scores[number] for number in hidden if number in order.scores}

    def __len__(self) -> int:
        return len(self._best_first) - len(self._hidden)

    def __iter__(self) -> Iterator[int]:
        return (number for _, number in self._best_first if number not in self._hidden)

    @property
    def best_score(self) -> Score | None:
        return next((score for score, n in self._best_first if n not in self._hidden), None)

    def count_better(self, score: Score) -> int:
        better = bisect.bisect_left(self._best_first, score, key=lambda scored: scored[0])
        return better - sum(hidden < score for hidden in self._hidden.values())
