"""What a sampler or a pruner sees of a search, and what it must answer."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from dasktrain.spec.schema.space import Domain


@dataclass(frozen=True, kw_only=True)
class SearchTrial:
    """One trial of a search, as a sampler or a pruner sees it.

    Example::

        class Pruner:
            def prune(self, trial, search):
                epoch = max(trial.curve)
                return epoch >= 3 and trial.curve[epoch] > 2.0
    """

    number: int
    hps: Mapping[str, Any]
    status: str
    performance: Mapping[str, float]
    curve: Mapping[int, float]
    """The first objective at each epoch, as it was first reported."""


Score = tuple[float, ...]
"""A trial's sort key, without NaNs; lower is better."""
Measure = Callable[[SearchTrial], Score | None]
"""Scores a trial, or leaves it out with `None`. Equal measures share one ranking."""
_NONE = range(0)


@dataclass(frozen=True, kw_only=True)
class Search:
    """The state of a search, as given to a sampler or pruner that decides about one trial.

    A sampler or pruner that uses only this object, with `seed` for its randomness, gives the same
    answer after a restart.

    Example::

        class Sampler:
            def propose(self, search):
                return {"params.lr": random.Random(search.seed).uniform(0.001, 0.1)}
    """

    number: int
    """The index in the search of the trial that is being proposed, or judged by the pruner."""
    seed: int
    space: Mapping[str, Domain]
    objectives: Mapping[str, str]
    _others: Callable[[], Sequence[SearchTrial]] = field(repr=False)
    _earlier: Sequence[Sequence[tuple[Mapping[str, Any], float]]] = field(default=(), repr=False)
    """For each source of `learn_from`, its trials' hyperparameters and costs."""
    _ranked: Callable[[Measure], Ranking] | None = field(default=None, repr=False)

    @cached_property
    def trials(self) -> Sequence[SearchTrial]:
        """The other trials, in order. Under `reproducible: K`, those up to `number` - K."""
        return self._others()

    def _ranking(self, measure: Measure) -> Ranking:
        """`trials`, ranked by `measure`. Only for the built-in algorithms; not public."""
        if self._ranked is None:
            return Standings(self.trials).ranking(measure)
        return self._ranked(measure)


class Sampler(Protocol):
    def propose(self, search: Search) -> Mapping[str, Any] | None:
        """A value for each applicable key of the space, or `None` to end the search."""


class Pruner(Protocol):
    def prune(self, trial: SearchTrial, search: Search) -> bool:
        """Whether to stop `trial`, whose newest value is the last of its `curve`."""


class Standings:
    """A search's trials and their rankings, updated incrementally as single trials change.

    A decision that needs only one trial's rank, or only the best trials, thus avoids a full scan.
    """

    def __init__(self, trials: Iterable[SearchTrial] = ()) -> None:
        self._trials: list[SearchTrial] = []
        self._numbers: list[int] = []
        self._orders: dict[Measure, _Order] = {}
        for trial in trials:
            self.put(trial)

    def __len__(self) -> int:
        return len(self._trials)

    def __getitem__(self, number: int) -> SearchTrial:
        (trial,) = self._trials[self._places(range(number, number + 1))]
        return trial

    def put(self, trial: SearchTrial) -> None:
        """Add a trial, or replace the one with its number."""
        place = bisect.bisect_left(self._numbers, trial.number)
        if self._numbers[place : place + 1] == [trial.number]:
            if self._trials[place] == trial:
                return
            self._trials[place] = trial
        else:
            self._numbers.insert(place, trial.number)
            self._trials.insert(place, trial)
        for order in self._orders.values():
            order.put(trial)

    def in_order(self, hidden: range = _NONE) -> list[SearchTrial]:
        """The trials whose numbers are not `hidden`, in order."""
        places = self._places(hidden)
        return self._trials[: places.start] + self._trials[places.stop :]

    def ranking(self, measure: Measure, hidden: range = _NONE) -> Ranking:
        """The trials that `measure` scores, ranked. The result is valid until the next `put`."""
        if measure not in self._orders:
            self._orders[measure] = _Order(measure, self._trials)
        return Ranking(self._orders[measure], self._numbers[self._places(hidden)])

    def _places(self, numbers: range) -> slice:
        start = bisect.bisect_left(self._numbers, numbers.start)
        return slice(start, bisect.bisect_left(self._numbers, numbers.stop))


class _Order:
    def __init__(self, measure: Measure, trials: Iterable[SearchTrial]) -> None:
        self._measure = measure
        self.scores = {t.number: score for t in trials if (score := measure(t)) is not None}
        self.best_first = sorted((score, number) for number, score in self.scores.items())

    def put(self, trial: SearchTrial) -> None:
        if (old := self.scores.pop(trial.number, None)) is not None:
            del self.best_first[bisect.bisect_left(self.best_first, (old, trial.number))]
        if (new := self._measure(trial)) is not None:
            self.scores[trial.number] = new
            bisect.insort(self.best_first, (new, trial.number))


class Ranking:
    """The visible trials that a measure scores. Iterating gives their numbers, best first."""

    def __init__(self, order: _Order, hidden: Collection[int]) -> None:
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
