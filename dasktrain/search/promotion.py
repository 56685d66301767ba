"""Successive halving that pauses trials at rungs: which trial is promoted next, and how far."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dasktrain.search.asha import MeanAtRung, by_epoch, epoch_of, rung_after, schedule_for
from dasktrain.search.view import Score, SearchTrial, Standings
from dasktrain.spec.schema.algorithms import AshaSettings

_FINAL_SHARE = 0.35
"""The approximate share of an epoch budget that is reserved for the final phase."""
_MOST_TRIALS_BEFORE_A_FULL_ONE = 128
"""With a budget, one trial runs in full after this many, so that epochs are not spent on noise."""


@dataclass(frozen=True, kw_only=True)
class SearchState:
    """A search's state when a promotion is chosen. Curves include only completed promotions."""

    trials: Standings
    """The trials so far. Those whose promotion is not completed have the status `running`."""
    pauses_at: Mapping[int, int | None]
    """For each running trial, the epoch at which it will pause; `None` if it runs to its end."""
    sign: int
    """The factor that turns a curve's values into costs."""
    keep: int
    """How many trials have to finish."""
    may_begin: bool
    """Whether the step's `trials` limit, its sampler and its `time_budget` allow a new trial."""
    length: int | None
    """The epochs of a full trial. Except for the trainer, unknown until a trial has finished."""
    budget: float | None
    """The epochs that the search may train in all, per subtrial."""
    spent: float
    """The epochs of the budget that are used, or promised to running trials."""
    spare: float = math.inf
    """The epochs left of the `epoch_budget`. Unlike `budget`, they outlast the `time_budget`."""
    is_open_ended: bool = False
    """Whether the rungs are `timed` and `adaptive`, and only a `time_budget` limits the trials."""
    may_go_on: bool = False
    """Whether a trial can be promoted as it reaches its rung, without a pause."""
    arrived: int | None = None
    """A trial that is shown as paused, but still runs and waits to hear whether it goes on."""


class Promotion(NamedTuple):
    trial: int | None
    """The `number` of a paused trial, or `None` for a new trial."""
    until: int | None
    """The epoch at which the trial pauses next, or `None` if it runs to its end."""


class Rung:
    """The trials at one rung. Pruning a paused trial that is not `waiting` changes no field."""

    def __init__(self, trials: Standings, at: _Position, most_waiting: int) -> None:
        ranked = trials.ranking(at.arrived)
        self.epoch, self.arrived = at.epoch, len(ranked)
        self.passed = len(ranked) - len(trials.ranking(at.stopped))
        """How many of the arrived trials have been promoted from this rung."""
        best = itertools.islice(trials.ranking(at.waiting), most_waiting)
        self.waiting = [trials[number] for number in best]
        """The best trials that are paused at this rung and have not diverged, best first."""
        self._ranked, self._at, self._trials = ranked, at, trials

    def ahead_of(self, trial: SearchTrial) -> int:
        """How many trials at this rung rank above a waiting one. A tie goes to the earlier."""
        return self._ranked.count_better(self._at.judged_score(trial))

    def soon_ahead_of(self, trial: SearchTrial) -> int:
        """`ahead_of`, plus the running trials that are better before they have reached the rung."""
        on_the_way = self._trials.ranking(self._at.on_the_way)
        return self.ahead_of(trial) + on_the_way.count_better(self._at.score(trial))

    @property
    def winner(self) -> SearchTrial | None:
        """The best of all trials that have reached this rung, if it is waiting here."""
        best = next(iter(self._ranked), None)
        return next((each for each in self.waiting[:1] if each.number == best), None)

    def has_waiting(self, trial: SearchTrial) -> bool:
        return self._at.waiting(trial) is not None

    def first_waiting(self, places: int) -> SearchTrial | None:
        """The best waiting trial, if it is among the top `places` of all that reached this rung."""
        return next((each for each in self.waiting[:1] if self.ahead_of(each) < places), None)


class Promoter:
    """Chooses promotions from the search's state alone. Pruning `needless` changes no choice.

    A search has two phases. While it explores, new trials begin, and the best at each rung are
    promoted as in ASHA. In the final phase no trial begins: the rungs are decided from the lowest
    up, each when all its trials have arrived, so that the most epochs go to the best trials.

    When an adaptive schedule drops its lowest rungs, the trials paused there advance to its first.
    """

    def __init__(self, settings: AshaSettings, state: SearchState) -> None:
        schedule = schedule_for(settings, state.trials.ranking, is_open_ended=state.is_open_ended)
        self.schedule = schedule
        if state.length and state.length < schedule.furthest:
            state = dataclasses.replace(state, length=schedule.furthest)
        self._settings, self._state = schedule.settings, state
        self._most_waiting = max(settings.max_paused, state.keep)
        self._rungs = [Rung(state.trials, each, self._most_waiting) for each in self._positions()]
        earliest = next(iter(state.trials.ranking(_first_report)), None)
        self._report_interval = 1 if earliest is None else min(state.trials[earliest].curve)

    def next_promotion(self) -> Promotion | None:
        """The next promotion. `None` means to wait or, with no trial running, that all is done."""
        if self._needs_a_full_trial and self._state.pauses_at:
            return None
        full = self._finish_leader() if self._needs_a_full_trial else None
        return full or self._explore() or self._final() or self._required_by_keep()

    def going_on(self, number: int) -> Promotion | None:
        """The promotion of a trial that has just reached its rung, if it is due at once."""
        promotion = self.next_promotion()
        return promotion if promotion and promotion.trial == number else None

    def leading(self, number: int) -> Promotion | None:
        """The promotion of a paused trial, if it is the best that has reached its rung."""
        trial = self._state.trials[number]
        rung = self._rung_of(trial)
        return self._promotion(trial) if rung and rung.ahead_of(trial) == 0 else None

    def _rung_of(self, trial: SearchTrial) -> Rung | None:
        return next((rung for rung in self._rungs if rung.has_waiting(trial)), None)

    @property
    def stops_losers(self) -> bool:
        """Whether a trial that does not go on at its rung is pruned there, and not paused."""
        return False

    def needless(self) -> list[int]:
        """The numbers of the paused trials to prune, so that few checkpoints stay on disk."""
        waiting = {trial.number for rung in self._rungs for trial in rung.waiting}
        waiting.update(trial.number for trial in self._unjudged())
        paused = self._state.trials.ranking(_paused)
        return [number for number in paused if number not in waiting]

    def _unjudged(self) -> Iterator[SearchTrial]:
        """The trials paused below a first rung that was raised for long trials, furthest first."""
        trials = self._state.trials
        below = _PausedBelow(self._settings.first_rung, self._sign_of_unjudged)
        return (trials[n] for n in (trials.ranking(below) if self.schedule.is_long else ()))

    @property
    def _sign_of_unjudged(self) -> int:
        """0, as all of them will be judged, in whatever order."""
        return 0

    # The kinds of promotion

    @property
    def _needs_a_full_trial(self) -> bool:
        """Whether to run the best trial to its end, since `epoch_budget` needs a trial's length.

        The trial is chosen when all others have paused, and runs alone: the budget might never
        allow for a later one.
        """
        state = self._state
        if state.budget is None or state.length is not None:
            return False
        if self.schedule.is_provisional and len(state.trials) >= _MOST_TRIALS_BEFORE_A_FULL_ONE:
            return True
        return state.spent >= state.budget / (state.keep + 2)

    def _explore(self) -> Promotion | None:
        reserve = sum(self._final_costs())
        return next((each for each in self._exploring() if self._affords(each, reserve)), None)

    @property
    def _factor(self) -> int:
        # An epoch given to an early leader is lost to the final phase, so a budget promotes half.
        return self._settings.reduction_factor * (1 if self._state.budget is None else 2)

    def _exploring(self) -> Iterator[Promotion]:
        for rung in reversed(self._rungs):
            places = rung.arrived // self._factor
            if rung.passed < places and (trial := rung.first_waiting(places)):
                yield self._promotion(trial)
        if unjudged := next(self._unjudged(), None):
            yield self._promotion(unjudged)
        if self._state.may_begin:
            yield Promotion(None, self._until(0))

    def _final(self) -> Promotion | None:
        state, costs = self._state, self._final_costs()
        for index, rung in enumerate(self._rungs):
            if any(until and until <= rung.epoch for until in state.pauses_at.values()):
                return None
            if trial := rung.first_waiting(self._places_in_final(rung)):
                promotion = self._promotion(trial)
                if self._affords(promotion, reserve=sum(costs[index + 1 :])):
                    return promotion
        return None

    def _required_by_keep(self) -> Promotion | None:
        """A promotion that is needed for `keep` trials to finish, even if it exceeds the budget."""
        state = self._state
        if state.may_begin and len(state.trials) < state.keep:
            return Promotion(None, self._until(0))
        will_pause = any(until is not None for until in state.pauses_at.values())
        if will_pause or len(state.pauses_at) >= self._lacking:
            return None
        return self._finish_leader()

    @property
    def _lacking(self) -> int:
        """How many more trials have to finish with a result, for `keep`."""
        return max(0, self._state.keep - len(self._state.trials.ranking(_with_result)))

    def _finish_leader(self) -> Promotion | None:
        judged = (rung.waiting[0] for rung in reversed(self._rungs) if rung.waiting)
        leaders = itertools.chain(judged, self._unjudged())
        return next((Promotion(leader.number, None) for leader in leaders), None)

    def _places_in_final(self, rung: Rung) -> int:
        if self._state.may_begin:  # the budget has ended exploring, and limits this phase too
            return rung.arrived
        share = math.ceil(rung.arrived / self._settings.reduction_factor)
        return max(share, self._state.keep)

    # Epochs

    @property
    def _furthest(self) -> int:
        trials = self._state.trials
        return next((epoch_of(trials[number]) for number in trials.ranking(by_epoch)), 0)

    def _positions(self) -> Iterator[_Position]:
        """The rungs, up to the trial length or, if that is unknown, the furthest trial."""
        state, is_long = self._state, self.schedule.is_long
        end = state.length or self._furthest + 1
        sign, epoch = state.sign, self._settings.first_rung
        # A trial that stopped short of the first rung counts as being there, unless it is long.
        start = epoch if is_long else -math.inf
        while (above := rung_after(epoch, self._settings)) < end:
            yield _position(epoch, sign, start, above, is_long)
            start = epoch = above
        yield _position(epoch, sign, start, math.inf, is_long)

    def _promotion(self, trial: SearchTrial) -> Promotion:
        return Promotion(trial.number, self._until(epoch_of(trial)))

    def _until(self, epoch: int) -> int | None:
        rung, length = rung_after(epoch, self._settings), self._state.length
        return None if length and rung >= length else rung

    def _stop(self, until: int | None) -> int:
        """The epoch at which a trial really pauses: its first report at or after `until`."""
        length = self._state.length
        if until is None:
            return length or 0
        interval = max(self._report_interval, 1)
        stop = math.ceil(until / interval) * interval
        return min(stop, length or stop)

    # The budget

    def _affords(self, promotion: Promotion, reserve: float) -> bool:
        state = self._state
        if state.budget is None:
            return True
        if state.length is None:
            reserve = state.budget * state.keep / (state.keep + 1)
        overruns = (self._stop(until) - until for until in state.pauses_at.values() if until)
        start = 0 if promotion.trial is None else epoch_of(state.trials[promotion.trial])
        cost = max(self._stop(promotion.until) - start, 1)
        return state.spent + sum(overruns) + cost + reserve <= state.budget

    def _final_costs(self) -> list[int]:
        """For each rung, the epochs reserved for promotions from it in the final phase."""
        state = self._state
        if state.budget is None or state.length is None:
            return []
        costs, count = [], self._most_waiting
        for rung in self._rungs:
            each = self._stop(self._until(rung.epoch)) - self._stop(rung.epoch)
            if each:
                share = _FINAL_SHARE * state.budget / len(self._rungs)
                count = max(min(count, round(share / each)), state.keep)
            costs.append(count * each)
        return costs


# Measures for `Standings.ranking`. Trials with equal scores are ranked by number.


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
        return cost_at(trial, self.epoch, self.sign), trial.number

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

    def on_the_way(self, trial: SearchTrial) -> Score | None:
        """The best value so far, which can only improve. A mean is left out, as it may worsen."""
        is_below = trial.status == "running" and bool(trial.curve) and epoch_of(trial) < self.start
        is_sound = is_below and math.isfinite(trial.curve[epoch_of(trial)])
        return self.score(trial) if is_sound and not self.by_mean else None

    def stopped(self, trial: SearchTrial) -> Score | None:
        return () if trial.status in ("paused", "pruned") and self.holds(trial) else None

    def waiting(self, trial: SearchTrial) -> Score | None:
        if trial.status != "paused" or not self.holds(trial):
            return None
        return self.score(trial) if math.isfinite(trial.curve[epoch_of(trial)]) else None


_position = functools.cache(_Position)
"""A cached constructor. `Standings` caches rankings by measure, and these methods are measures."""


def cost_at(trial: SearchTrial, rung: float, sign: int) -> float:
    """The best value up to the first report at or after the rung, so one bad epoch does no harm."""
    best = math.inf
    for epoch, value in trial.curve.items():
        is_finite = math.isfinite(value)
        if is_finite and sign * value < best:
            best = sign * value
        if epoch >= rung:
            return best if is_finite else math.inf
    return best


def _first_report(trial: SearchTrial) -> Score | None:
    return (min(trial.curve),) if trial.curve else None


@dataclass(frozen=True)
class _PausedBelow:
    rung: int
    sign: int
    """The objective's sign, by which trials of one epoch are ordered. With 0 they are not."""

    def __call__(self, trial: SearchTrial) -> Score | None:
        if trial.status != "paused" or epoch_of(trial) >= self.rung:
            return None
        return *by_epoch(trial), self.sign and cost_at(trial, self.rung, self.sign)


def _paused(trial: SearchTrial) -> Score | None:
    return () if trial.status == "paused" else None


def _with_result(trial: SearchTrial) -> Score | None:
    """A `Measure` that selects the finished trials whose last reported value is finite."""
    last = trial.curve.get(epoch_of(trial), 0.0)
    return () if trial.status == "finished" and math.isfinite(last) else None
