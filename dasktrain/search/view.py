"""What a sampler or a pruner sees of a search, and what it must answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from dasktrain.search.standings import Measure, Ranking, Standings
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
    _ranked: Callable[[Measure[SearchTrial]], Ranking] | None = field(default=None, repr=False)

    @cached_property
    def trials(self) -> Sequence[SearchTrial]:
        """The other trials, in order. Under `reproducible: K`, those up to `number` - K."""
        return self._others()

    def _ranking(self, measure: Measure[SearchTrial]) -> Ranking:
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
