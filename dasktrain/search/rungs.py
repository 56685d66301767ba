"""The rungs of a search that pauses: how many trials have reached each, and which wait there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dasktrain.search.rung_schedule import MeanAtRung, epoch_of
from dasktrain.search.standings import Score, Standings
from dasktrain.search.view import SearchTrial


@dataclass(frozen=True, kw_only=True)
class Rung:
    """The trials at one rung. Pruning a paused trial that is not `waiting` changes no field."""

    epoch: int
    arrived: int
    """How many trials have reached this rung."""
    waiting: Sequence[SearchTrial]
    """The best trials that are paused at this rung and have not diverged, best first."""
    passed: int
    """How many trials have been promoted from this rung."""
    ahead: int
    """How many arrived trials rank before the best waiting one. In a tie, the later trial loses."""

    def first_waiting(self, places: int) -> SearchTrial | None:
        """The best waiting trial, if it is among the top `places` of all that reached this rung."""
        return self.waiting[0] if self.waiting and self.ahead < places else None


def rank_rungs(
    trials: Standings[SearchTrial],
    epochs: Sequence[int],
    direction: str,
    most_waiting: int,
    *,
    are_long: bool,
) -> list[Rung]:
    """A rung for each of `epochs`. A paused trial waits at the highest rung that it has reached."""
    sign = 1 if direction == "min" else -1
    rungs: list[Rung] = []
    for epoch, above in zip(epochs, [*epochs[1:], math.inf], strict=True):
        # A trial that stopped short of the first rung counts as being there, unless it is long.
        start = epoch if rungs or are_long else -math.inf
        place = _position(epoch, sign, start, end=above, by_mean=are_long)
        ranked = trials.ranking(place.arrived)
        best = itertools.islice(trials.ranking(place.waiting), most_waiting)
        waiting = [trials[number] for number in best]
        rungs.append(
            Rung(
                epoch=epoch,
                arrived=len(ranked),
                waiting=waiting,
                passed=len(ranked) - len(trials.ranking(place.stopped)),
                ahead=ranked.count_better(place.judged_score(waiting[0])) if waiting else 0,
            )
        )
    return rungs


@dataclass(frozen=True)
class _Position:
    """A rung, and the epochs at which a trial counts as being there: `start` <= epoch < `end`."""

    epoch: int
    sign: int
    start: float
    end: float
    by_mean: bool

    def score(self, trial: SearchTrial) -> Score:
        if self.by_mean:
            return *(MeanAtRung(self.epoch, self.sign)(trial) or ()), trial.number
        return _cost_at(trial, self.epoch, self.sign), trial.number

    def judged_score(self, trial: SearchTrial) -> Score:
        """The score that a waiting trial is judged by, which allows for a long trial's noise."""
        if self.by_mean:
            return MeanAtRung(self.epoch, self.sign).lower_bound(trial), trial.number
        return self.score(trial)

    def holds(self, trial: SearchTrial) -> bool:
        return bool(trial.curve) and self.start <= epoch_of(trial) < self.end

    def arrived(self, trial: SearchTrial) -> Score | None:
        is_done = self.by_mean and trial.status == "finished"
        has_arrived = trial.curve and (is_done or epoch_of(trial) >= self.start)
        return self.score(trial) if has_arrived else None

    def stopped(self, trial: SearchTrial) -> Score | None:
        return () if trial.status in ("paused", "pruned") and self.holds(trial) else None

    def waiting(self, trial: SearchTrial) -> Score | None:
        if trial.status != "paused" or not self.holds(trial):
            return None
        return self.score(trial) if math.isfinite(trial.curve[epoch_of(trial)]) else None


_position = functools.cache(_Position)
"""Gives one object for equal arguments, so that its methods, as measures, share their rankings."""


def _cost_at(trial: SearchTrial, rung: int, sign: int) -> float:
    """The best value up to the first report at or after the rung, so one bad epoch does no harm."""
    best = math.inf
    for epoch, value in trial.curve.items():
        is_finite = math.isfinite(value)
        if is_finite and sign * value < best:
            best = sign * value
        if epoch >= rung:
            return best if is_finite else math.inf
    return best
