"""Successive halving that pauses trials at rungs: which trial gets the next turn, and how far."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dasktrain.search.view import SearchTrial
from dasktrain.spec.algorithms import AshaSettings


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A search between two turns. A trial's curve ends where its last visible turn did."""

    trials: Sequence[SearchTrial]
    """In order. One that has a turn under way is `running`."""
    heading_for: Mapping[int, int | None]
    """For each running trial, the epoch at which it will pause; `None` if it runs to its end."""
    direction: str
    """`min` or `max`."""
    keep: int
    """How many trials have to finish."""
    may_begin: bool
    """Whether `trials`, the sampler and the `time_budget` allow another trial."""
    length: int | None
    """The epochs of a whole trial. A function's or a command's is unknown until one has ended."""
    budget: float | None
    """The epochs that the search may take, counting those of one fold."""
    spent: float
    """How many of them are taken, or promised to running trials."""


class Turn(NamedTuple):
    trial: int | None
    """The `number` of a paused trial, or `None` for a new trial."""
    until: int | None
    """The epoch at which it pauses again, or `None` if it runs to its end."""


def rung_after(epoch: int, settings: AshaSettings) -> int:
    rung = settings.first_rung
    while rung <= epoch:
        rung *= settings.reduction_factor
    return rung


class Promoter:
    """Its answers depend on the standing alone, and stay the same once `needless` are pruned."""

    def __init__(self, settings: AshaSettings, standing: Standing) -> None:
        self._settings, self._standing = settings, standing
        self._sign = 1 if standing.direction == "min" else -1
        self._rungs = list(self._rankings())[::-1]
        """From the highest rung down: the rung, and the trials that have reached it, best first."""

    def next_turn(self) -> Turn | None:
        """`None` means to wait for the running trials. With none running, the search is over."""
        standing, factor = self._standing, self._settings.reduction_factor
        turn = next(self._promotions(lambda rivals: rivals // factor), None)
        if turn is None and standing.may_begin:
            turn = Turn(None, self._until(0))
        if turn is None and not standing.heading_for:
            turn = next(self._promotions(lambda rivals: standing.keep), None)
        if standing.budget is None:
            return turn
        unfinished = self._unfinished_best()
        left = standing.budget - standing.spent
        if standing.length is None:
            reserve = standing.budget / 2
        else:
            reserve = sum(standing.length - _epoch(trial) for trial in unfinished)
        if turn and (not standing.trials or self._cost(turn) + reserve <= left):
            return turn
        return Turn(unfinished[0].number, None) if unfinished else None

    def needless(self) -> list[int]:
        """The paused trials that are given up, so that few checkpoints wait on the disk."""
        most = max(self._settings.max_paused, self._standing.keep)
        waiting = {t.number for rung, ranked in self._rungs for t in self._at(rung, ranked)[:most]}
        paused = (trial for trial in self._standing.trials if trial.status == "paused")
        return [trial.number for trial in paused if trial.number not in waiting]

    def _rankings(self) -> Iterator[tuple[int, list[SearchTrial]]]:
        rung = self._settings.first_rung
        trials = self._standing.trials
        while trials := [trial for trial in trials if _epoch(trial) >= rung]:
            yield rung, sorted(trials, key=lambda trial: (self._cost_at(trial, rung), trial.number))
            rung *= self._settings.reduction_factor

    def _cost_at(self, trial: SearchTrial, rung: int) -> float:
        """The best value up to the first report at or after the rung."""
        best = math.inf
        for epoch, value in trial.curve.items():
            if math.isfinite(value):
                best = min(best, self._sign * value)
            if epoch >= rung:
                return best if math.isfinite(value) else math.inf
        return best

    def _at(self, rung: int, trials: Sequence[SearchTrial]) -> list[SearchTrial]:
        """Those of `trials` that wait at this rung, and have not diverged."""
        above = rung * self._settings.reduction_factor
        return [
            trial
            for trial in trials
            if trial.status == "paused"
            and _epoch(trial) < above
            and math.isfinite(trial.curve[_epoch(trial)])
        ]

    def _promotions(self, places: Callable[[int], int]) -> Iterator[Turn]:
        for rung, ranked in self._rungs:
            for trial in self._at(rung, ranked[: places(len(ranked))]):
                yield Turn(trial.number, self._until(_epoch(trial)))

    def _unfinished_best(self) -> list[SearchTrial]:
        """The paused trials that would have to run to their end, if the search ended now."""
        standing = self._standing
        finished = sum(trial.status == "finished" for trial in standing.trials)
        finished += sum(until is None for until in standing.heading_for.values())
        waiting = [trial for rung, ranked in self._rungs for trial in self._at(rung, ranked)]
        return waiting[: max(0, standing.keep - finished)]

    def _until(self, epoch: int) -> int | None:
        rung, length = rung_after(epoch, self._settings), self._standing.length
        return None if length and rung >= length else rung

    def _cost(self, turn: Turn) -> int:
        start = next((_epoch(t) for t in self._standing.trials if t.number == turn.trial), 0)
        return (turn.until or self._standing.length or start) - start


def _epoch(trial: SearchTrial) -> int:
    return next(reversed(trial.curve), 0)  # type: ignore[call-overload, no-any-return]
