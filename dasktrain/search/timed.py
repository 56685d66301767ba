"""Promotions by the clock, for a search that has measured what a restart and an epoch cost."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dasktrain.search.asha import by_epoch, epoch_of, rung_after
from dasktrain.search.promotion import Promoter, Promotion, SearchState, cost_at
from dasktrain.search.view import Score, SearchTrial
from dasktrain.spec.schema.algorithms import MOST_EPOCHS_OF_A_SHORT_TRIAL, AshaSettings

_NEGLIGIBLE_SECONDS = 0.1
"""A quicker restart counts as free, so that the noise of short times changes no decision."""
_MOST_FIRST_RUNGS_PER_RESTART, _MOST_OF_A_TRIAL_PER_RESTART = 3, 1 / 8
"""If a restart takes longer than either, pausing is slower than plain ASHA."""
_SHARE_OF_A_RESTART = 1 / 10
"""A rung is skipped if reaching the next one costs at most this share of a restart."""
_CLOSING_SHARE = 0.2
"""The share of a time budget that follows the exploring, rounded to whole trials."""
_ROUNDING_SLACK = 0.25
"""The share of a trial by which the closing phase may be lengthened, to fit one more."""
_SHORT_TRIALS_BEFORE_A_PROBE = 3
"""After the time of so many of them, the leader trains on to show whether trials are long."""
OVERTIME = 0.08
"""The share of a time budget by which a rung's best `keep` trials may be late, so that none is lost
when trials slow down."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """What a search has measured. Times are in seconds."""

    restart: float
    """The cost of pausing a trial and resuming it."""
    is_upper_bound: bool
    """Whether `restart` includes imports that a slot pays for only once."""
    epoch: float
    epoch_of: Callable[[int], float]
    """The cost of an epoch of the trial with this number."""
    slots: int
    """How many trials can run at once."""
    furthest: int
    """The last epoch that a running trial has reported."""


class TimedPromoter(Promoter):
    """Under `timed`, avoids restarts that cost more than the epochs that they would save."""

    def __init__(self, settings: AshaSettings, state: SearchState, timing: Timing) -> None:
        super().__init__(settings, state)
        self._timing = timing
        is_free = timing.restart < _NEGLIGIBLE_SECONDS or not settings.timed
        self._restart = 0 if is_free else timing.restart / timing.epoch
        """The cost of a restart, in epochs."""
        self._length = self._state.length or max(timing.furthest, self._furthest, 1)
        """The epochs of a full trial, or the least that they can be."""

    @property
    def stops_losers(self) -> bool:
        """Until `keep` trials have a result, a loser may be needed in place of one that fails."""
        return self._avoids_resumes and not (self._timing.is_upper_bound or self._lacking)

    @property
    def _avoids_resumes(self) -> bool:
        """An epoch budget rules this out, as pausing is what saves epochs."""
        state = self._state
        most = min(
            _MOST_FIRST_RUNGS_PER_RESTART * self._settings.first_rung,
            _MOST_OF_A_TRIAL_PER_RESTART * (state.length or math.inf),
        )
        return self._restart > most and state.may_go_on and state.budget is None

    def going_on(self, number: int) -> Promotion | None:
        """Also lets a trial go on that will probably be promoted later, at the cost of a restart,
        and a leader whose slot has nothing else to do."""
        if (due := self.next_promotion()) and due.trial == number:
            return due
        trial = self._state.trials[number]
        rung, promotion = self._rung_of(trial), self._promotion(trial)
        if rung is None or not self._settings.timed or not self._is_exploring:
            return None
        places = rung.arrived // self._factor if self._restart else 0
        # A leader among few rivals is overtaken about twice as often as not.
        at_risk = 2 * ((self._stop(promotion.until) or self._length) - epoch_of(trial))
        is_lenient = self._avoids_resumes or self._restart > at_risk or due is None
        if is_lenient and self._state.budget is None:
            places = max(places, self._state.keep)
        is_affordable = self._affords(promotion, sum(self._final_costs()))
        return promotion if rung.soon_ahead_of(trial) < places and is_affordable else None

    @property
    def _is_exploring(self) -> bool:
        return True

    def _exploring(self) -> Iterator[Promotion]:
        unjudged = next(self._unjudged(), None)
        needed = (None, self._state.arrived, unjudged and unjudged.number)
        for promotion in super()._exploring():
            if promotion.trial in needed or not self._avoids_resumes:
                yield promotion

    def _final(self) -> Promotion | None:
        return None if self.stops_losers else super()._final()

    @property
    def _has_many_reports(self) -> bool:
        """Unlike `schedule.is_long`, this is known while the trial that shows it still runs."""
        return self._length > self._longest_short_trial

    @property
    def _longest_short_trial(self) -> float:
        """In epochs, of which there may be many to a report, as when a script counts its steps."""
        trials = self._state.trials
        furthest = next((trials[number] for number in trials.ranking(by_epoch)), None)
        apart = epoch_of(furthest) / len(furthest.curve) if furthest and furthest.curve else 1
        return MOST_EPOCHS_OF_A_SHORT_TRIAL * max(apart, 1)

    def _until(self, epoch: int) -> int | None:
        """Skips the rungs that come so soon after a start that stopping there saves little."""
        # A long trial's first reports are mostly noise, so more are worth a whole restart's time.
        share = 1 if self._state.is_open_ended and self._has_many_reports else _SHARE_OF_A_RESTART
        cheap = 0 if self._timing.is_upper_bound else self._restart * share
        latest = min(cheap, self._length / self._settings.reduction_factor)
        while rung_after(rung := rung_after(epoch, self._settings), self._settings) <= latest:
            epoch = rung
        return super()._until(epoch)


class DeadlinePromoter(TimedPromoter):
    """Plans for a time budget: explores for as long as the best trials can still finish after it.

    From then on, each free slot takes the paused trial that ranks best at its rung, among those
    that can finish in time. A slot for which there is none is given up.
    """

    def __init__(
        self, settings: AshaSettings, state: SearchState, timing: Timing, budget: float, left: float
    ) -> None:
        super().__init__(settings, state, timing)
        self._budget, self._left = budget, left

    @property
    def _avoids_resumes(self) -> bool:
        return False  # in the final phase, resuming a good trial costs no more than a new one

    def next_promotion(self) -> Promotion | None:
        exploring = self._explore() if self._is_exploring else None
        planned = self._learn_length() or exploring or self._overtaker() or self._finalist()
        return planned or self._required_by_keep()

    @property
    def _sign_of_unjudged(self) -> int:
        """There may be no time to judge them all, so the best so far come first."""
        return self._state.sign

    @property
    def _factor(self) -> int:
        return 3 * self._settings.reduction_factor

    @property
    def _is_exploring(self) -> bool:
        timing = self._timing
        full = self._seconds(None, self._length)
        rounds = math.floor(_CLOSING_SHARE * self._budget / full + _ROUNDING_SLACK)
        final = max(math.ceil(self._state.keep / timing.slots), rounds) * full
        return self._left > self._seconds(None, self._stop(self._until(0))) + final

    def _learn_length(self) -> Promotion | None:
        """One trial runs to its end early, since the plan needs the length of a trial."""
        state, spent = self._state, (self._budget - self._left) * self._timing.slots
        if state.length or None in state.pauses_at.values():
            return None
        if spent < self._budget / 3:
            return self._probe(spent)
        # The probed trial is the furthest, but may have been beaten since.
        winners = (rung.winner for rung in self._rungs if self._has_many_reports)
        winner = next(filter(None, winners), None)
        return Promotion(winner.number, None) if winner else self._finish_leader()

    def _probe(self, spent: float) -> Promotion | None:
        """The leader's promotion past the end of a short trial, as long ones need other rungs."""
        state, short = self._state, self._longest_short_trial
        until = rung_after(int(short), self._settings)
        is_due = spent >= _SHORT_TRIALS_BEFORE_A_PROBE * short * self._timing.epoch
        is_known = self._has_many_reports or until in state.pauses_at.values()
        if not (state.is_open_ended and is_due) or is_known:
            return None
        leader = self._finish_leader()
        return leader and Promotion(leader.trial, until)

    def _overtaker(self) -> Promotion | None:
        """A paused trial that is too late to finish, but is already among the `keep` best."""
        if self._lacking:
            return None
        state = self._state
        for number in itertools.islice(state.trials.ranking(_BestValue(state.sign)), state.keep):
            trial = state.trials[number]
            is_late = self._left <= 0 or not self._is_in_time(number, OVERTIME * self._budget)
            fits = self._length - epoch_of(trial) <= state.spare
            if trial.status == "paused" and is_late and fits:
                return Promotion(number, None)
        return None

    def _finalist(self) -> Promotion | None:
        ranked = [
            (rung.ahead_of(trial), -rung.epoch, trial.number)
            for rung in self._rungs
            for trial in rung.waiting
        ]
        state, overtime = self._state, OVERTIME * self._budget
        options = [
            (self._promotion(state.trials[number]), overtime if ahead < state.keep else 0)
            for ahead, _, number in sorted(ranked)
        ]
        unjudged = itertools.islice(self._unjudged(), self._most_waiting)
        options += [(self._promotion(trial), 0) for trial in unjudged]
        options += [(Promotion(None, self._until(0)), 0)] if self._state.may_begin else []
        for promotion, more in options:
            if self._is_in_time(promotion.trial, more) and self._affords(promotion, 0):
                return promotion
        return None

    def _is_in_time(self, number: int | None, overtime: float) -> bool:
        return self._seconds(number, self._length) <= self._left + overtime

    def _seconds(self, number: int | None, until: int) -> float:
        """How long a paused trial, or with `None` a new one, takes to reach an epoch."""
        timing = self._timing
        # Only a second attempt on a slot can show that the upper bound is the true cost.
        restart = 0 if timing.is_upper_bound else timing.restart
        if number is None:
            return restart + until * timing.epoch
        start = 0 if number == self._state.arrived else restart
        epochs = max(until - epoch_of(self._state.trials[number]), 1)
        return start + epochs * timing.epoch_of(number)


@dataclass(frozen=True)
class _BestValue:
    """A `Measure` of the trials that have not failed or diverged, by their best value."""

    sign: int

    def __call__(self, trial: SearchTrial) -> Score | None:
        last = trial.curve.get(epoch_of(trial), math.nan)
        if trial.status == "error" or not math.isfinite(last):
            return None
        # A tie with a finished trial is not worth the time.
        return cost_at(trial, math.inf, self.sign), trial.status != "finished"
