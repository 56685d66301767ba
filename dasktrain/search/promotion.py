"""Successive halving that pauses trials at rungs: which trial is promoted next, and how far."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dasktrain.search.ladder import by_epoch, epoch_of, ladder_of, rung_after
from dasktrain.search.rungs import Rung, rank_rungs
from dasktrain.search.standings import Score, Standings
from dasktrain.search.view import SearchTrial
from dasktrain.spec.schema.algorithms import AshaSettings

_FINAL_SHARE = 0.35
"""The approximate share of an epoch budget that is reserved for the final phase."""
_MOST_TRIALS_BEFORE_A_SCOUT = 128
"""After this many trials, one runs to its end, so that no large budget goes on noisy first
reports."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A search between two promotions. Each curve ends where its last visible promotion did."""

    trials: Standings[SearchTrial]
    """The trials so far. Those whose promotion is not completed have the status `running`."""
    heading_for: Mapping[int, int | None]
    """For each running trial, the epoch at which it will pause; `None` if it runs to its end."""
    direction: str
    """`min` or `max`."""
    keep: int
    """How many trials have to finish."""
    may_begin: bool
    """Whether `trials`, the sampler and the `time_budget` allow another trial."""
    length: int | None
    """The epochs of a full trial. Except for the trainer, unknown until a trial has finished."""
    budget: float | None
    """The epochs that the search may train in all, per subtrial."""
    spent: float
    """The epochs of the budget that are used, or promised to running trials."""


class Promotion(NamedTuple):
    trial: int | None
    """The `number` of a paused trial, or `None` for a new trial."""
    until: int | None
    """The epoch at which the trial pauses next, or `None` if it runs to its end."""


class Promoter:
    """Chooses promotions from the search's state alone. Pruning `needless` changes no choice.

    A search has two phases. While it explores, new trials begin, and the best at each rung are
    promoted as in ASHA. In the final phase no trial begins: the rungs are decided from the lowest
    up, each when all its trials have arrived, so that the most epochs go to the best trials.

    When an adaptive schedule drops its lowest rungs, the trials paused there advance to its first.
    """

    def __init__(self, settings: AshaSettings, standing: Standing) -> None:
        self.ladder = ladder = ladder_of(settings, standing.trials.ranking)
        if standing.length and standing.length < ladder.furthest:
            standing = dataclasses.replace(standing, length=ladder.furthest)
        self._settings, self._standing = ladder.settings, standing
        self._most_waiting = max(settings.max_paused, standing.keep)
        self._rungs = rank_rungs(
            standing.trials,
            self._rung_epochs(),
            standing.direction,
            self._most_waiting,
            are_long=ladder.is_long,
        )
        earliest = next(iter(standing.trials.ranking(_first_report)), None)
        self._report_interval = 1 if earliest is None else min(standing.trials[earliest].curve)
        self._finishing = sum(until is None for until in standing.heading_for.values())

    def next_promotion(self) -> Promotion | None:
        """The next promotion. `None` means to wait or, with no trial running, that all is done."""
        if self._needs_a_scout and self._standing.heading_for:
            return None
        scout = self._finish_leader() if self._needs_a_scout else None
        return scout or self._heat() or self._final() or self._owed()

    def needless(self) -> list[int]:
        """The paused trials to give up, so that only a few checkpoints wait on the disk."""
        waiting = {trial.number for rung in self._rungs for trial in rung.waiting}
        waiting.update(trial.number for trial in self._unjudged())
        paused = self._standing.trials.ranking(_paused)
        return [number for number in paused if number not in waiting]

    def _unjudged(self) -> Iterator[SearchTrial]:
        """The trials that are paused below the first rung of long trials, the furthest first."""
        trials = self._standing.trials
        below = _PausedBelow(self._settings.first_rung)
        return (trials[n] for n in (trials.ranking(below) if self.ladder.is_long else ()))

    # The kinds of promotion

    @property
    def _needs_a_scout(self) -> bool:
        """Whether to run the best trial to its end, to learn the length that a budget needs.

        The trial is chosen when all others have paused, and runs alone: the budget might never
        allow for a later one.
        """
        standing = self._standing
        if standing.budget is None or standing.length is not None:
            return False
        if self.ladder.is_provisional and len(standing.trials) >= _MOST_TRIALS_BEFORE_A_SCOUT:
            return True
        return standing.spent >= standing.budget / (standing.keep + 2)

    def _heat(self) -> Promotion | None:
        reserve = sum(self._final_costs())
        return next((turn for turn in self._heats() if self._affords(turn, reserve)), None)

    def _heats(self) -> Iterator[Promotion]:
        # An epoch given to an early leader is lost to the final phase, so a budget promotes half.
        factor = self._settings.reduction_factor * (1 if self._standing.budget is None else 2)
        for rung in reversed(self._rungs):
            places = rung.arrived // factor
            if rung.passed < places and (trial := rung.first_waiting(places)):
                yield self._promotion(trial)
        if unjudged := next(self._unjudged(), None):
            yield self._promotion(unjudged)
        if self._standing.may_begin:
            yield Promotion(None, self._until(0))

    def _final(self) -> Promotion | None:
        standing, costs = self._standing, self._final_costs()
        for index, rung in enumerate(self._rungs):
            if any(until and until <= rung.epoch for until in standing.heading_for.values()):
                return None
            if trial := rung.first_waiting(self._places_in_final(rung)):
                turn = self._promotion(trial)
                if self._affords(turn, reserve=sum(costs[index + 1 :])):
                    return turn
        return None

    def _owed(self) -> Promotion | None:
        """A promotion that is needed for `keep` trials to finish, even if it exceeds the budget."""
        standing = self._standing
        if standing.may_begin and len(standing.trials) < standing.keep:
            return Promotion(None, self._until(0))
        finished = len(standing.trials.ranking(_with_result))
        will_pause = len(standing.heading_for) > self._finishing
        if will_pause or finished + self._finishing >= standing.keep:
            return None
        return self._finish_leader()

    def _finish_leader(self) -> Promotion | None:
        judged = (rung.waiting[0] for rung in reversed(self._rungs) if rung.waiting)
        leaders = itertools.chain(judged, self._unjudged())
        return next((Promotion(leader.number, None) for leader in leaders), None)

    def _places_in_final(self, rung: Rung) -> int:
        if self._standing.may_begin:  # the budget has ended exploring, and limits this phase too
            return rung.arrived
        share = math.ceil(rung.arrived / self._settings.reduction_factor)
        return max(share, self._standing.keep)

    # Epochs

    def _rung_epochs(self) -> list[int]:
        """The rungs' epochs, up to the trial length or, if that is unknown, the furthest trial."""
        standing = self._standing
        leaders = (standing.trials[number] for number in standing.trials.ranking(by_epoch))
        end = standing.length or next(map(epoch_of, leaders), 0) + 1
        epochs = [self._settings.first_rung]
        while (above := rung_after(epochs[-1], self._settings)) < end:
            epochs.append(above)
        return epochs

    def _promotion(self, trial: SearchTrial) -> Promotion:
        return Promotion(trial.number, self._until(epoch_of(trial)))

    def _until(self, epoch: int) -> int | None:
        rung, length = rung_after(epoch, self._settings), self._standing.length
        return None if length and rung >= length else rung

    def _stop(self, until: int | None) -> int:
        """The epoch at which a trial really pauses. One that reports rarely overshoots `until`."""
        length = self._standing.length
        if until is None:
            return length or 0
        interval = max(self._report_interval, 1)
        stop = math.ceil(until / interval) * interval
        return min(stop, length or stop)

    # The budget

    def _affords(self, turn: Promotion, reserve: float) -> bool:
        standing = self._standing
        if standing.budget is None:
            return True
        if standing.length is None:
            reserve = standing.budget * standing.keep / (standing.keep + 1)
        overruns = (self._stop(until) - until for until in standing.heading_for.values() if until)
        start = 0 if turn.trial is None else epoch_of(standing.trials[turn.trial])
        cost = max(self._stop(turn.until) - start, 1)
        return standing.spent + sum(overruns) + cost + reserve <= standing.budget

    def _final_costs(self) -> list[int]:
        """For each rung, the epochs reserved for promotions from it in the final phase."""
        standing = self._standing
        if standing.budget is None or standing.length is None:
            return []
        costs, count = [], self._most_waiting
        for rung in self._rungs:
            each = self._stop(self._until(rung.epoch)) - self._stop(rung.epoch)
            if each:
                share = _FINAL_SHARE * standing.budget / len(self._rungs)
                count = max(min(count, round(share / each)), standing.keep)
            costs.append(count * each)
        return costs


# Measures for `Standings.ranking`. Trials with equal scores are ranked by number.


def _first_report(trial: SearchTrial) -> Score | None:
    return (min(trial.curve),) if trial.curve else None


@dataclass(frozen=True)
class _PausedBelow:
    rung: int

    def __call__(self, trial: SearchTrial) -> Score | None:
        return by_epoch(trial) if trial.status == "paused" and epoch_of(trial) < self.rung else None


def _paused(trial: SearchTrial) -> Score | None:
    return () if trial.status == "paused" else None


def _with_result(trial: SearchTrial) -> Score | None:
    """The trials that have finished, and have not diverged on their way."""
    last = trial.curve.get(epoch_of(trial), 0.0)
    return () if trial.status == "finished" and math.isfinite(last) else None
