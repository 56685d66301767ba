"""A search under `pause: true`, which promotes its trials from one rung to the next."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dasktrain.core.search.epochs import EpochCount, budget_of, full_length
from dasktrain.core.search.searching import PromotionEvent, Searcher
from dasktrain.core.state import events
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.promotion import Promoter, Promotion, SearchState
from dasktrain.search.standings import Measure, Ranking, Standings
from dasktrain.search.view import SearchTrial


class _Choice(NamedTuple):
    promotion: Promotion | None
    promoter: Promoter
    """Reads the horizon, and so is valid only until the next choice is made."""


class PausingSearcher(Searcher):
    """Chooses promotions from completed ones only, never from a running trial's progress.

    With `reproducible: K`, promotion n waits for the promotions up to n - K, and sees exactly
    those. If they call for nothing, it waits for all promotions, and sees them all.
    """

    _choice: tuple[object, _Choice | None] = (None, None)
    """The last choice, cached with the key of the state that it was made from."""

    @cached_property
    def _horizon(self) -> _Horizon:
        """The trial results that the last promotion decision saw."""
        return _Horizon(self._step, self._shown, self._is_at_target)

    @property
    def judges_reports(self) -> bool:
        return False

    def reason_to_stop(self, now: float) -> str | None:
        """Only a `target` stops trials. After the `time_budget`, the best still have to finish."""
        return None if self._plan.step.reproducible else self.target_message

    def may_start(self, trial: TrialState, now: float) -> bool:
        return True

    def remaining(self, now: float) -> int | None:
        choice = self._choose(now)
        if self.reason_to_stop(now) or (choice and choice.promotion is None):
            return 0
        # A promotion is recorded as soon as it is due, and then counts as a waiting trial.
        return 0 if self._exhausted else self._trials_left()

    def propose(self, now: float) -> events.TrialPlanned | None:
        choice = self._choose(now)
        promotion = choice.promotion if choice else None
        if self.reason_to_stop(now) or not promotion or promotion.trial is not None:
            return None
        planned = self._proposal()
        return planned and dataclasses.replace(planned, first_rung=promotion.until)

    def _others(self, index: int) -> Sequence[SearchTrial]:
        return self._horizon.trials.in_order()

    def _ranking(self, index: int, measure: Measure[SearchTrial]) -> Ranking:
        return self._horizon.trials.ranking(measure)

    def _first_until(self, trial: TrialState) -> int | None:
        """A trial's first rung. After an update or a retry, it may have passed some rungs."""
        return self._next_rung(trial) if trial.attempts else trial.plan.first_rung

    def promotion_events(self, now: float) -> Iterator[PromotionEvent]:
        yield from self._first_promotions()
        while not self.reason_to_stop(now) and (choice := self._choose(now)):
            if choice.promotion is None:
                over = not self._step.in_progress
                for trial in list(self._step.paused.values()) if over else ():
                    yield self._pruning(trial, now)
                return
            indexes = choice.promoter.needless()
            needless = [self._by_index[n] for n in indexes if n != choice.promotion.trial]
            if choice.promoter.schedule.is_provisional:
                # Drop only the checkpoints: these trials restart if the first rung moves up.
                holding = (trial for trial in needless if trial.holds_files)
                yield from (events.WeightsDropped(number=trial.number) for trial in holding)
                needless = []
            if needless:
                for trial in needless:
                    yield self._pruning(trial, now)
            elif choice.promotion.trial is None:
                return
            else:
                number = self._by_index[choice.promotion.trial].number
                yield events.TurnGiven(number=number, until=choice.promotion.until)

    def _choose(self, now: float) -> _Choice | None:
        """The next promotion, or `None` while one that it has to see is still running."""
        step, is_late = self._step, self.is_out_of_time(now)
        counts = (step.promotions_given, len(step.trials), len(step.in_progress), len(step.paused))
        key = (counts, self._plan, self._exhausted, is_late)
        if key != self._choice[0]:
            self._choice = (key, self._choose_anew(is_late))
        return self._choice[1]

    def _choose_anew(self, is_late: bool) -> _Choice | None:
        lag, given = self._plan.step.reproducible, self._step.promotions_given
        busy = [t.promotions[-1].position for t in self._step.in_progress.values() if t.promotions]
        if lag and min(busy, default=math.inf) <= given - lag:
            return None
        choice = self._choice_from(given - lag + 1 if lag else given, is_late)
        is_stuck = lag and not (choice.promotion or busy)
        return self._choice_from(given, is_late) if is_stuck else choice

    def _choice_from(self, position: int, is_late: bool) -> _Choice:
        """Choose as if the promotions from `position` on were still running."""
        plan, seen = self._plan, self._horizon
        seen.move_to(position, lowest=self._step.promotions_given - (plan.step.reproducible or 0))
        spent, longest, _ = seen.epochs.totals()
        length = full_length(plan, longest)
        spent += seen.promised(length)
        state = SearchState(
            trials=seen.trials,
            pauses_at=seen.pauses_at,
            direction=next(iter(plan.objectives.values())),
            keep=self._keep,
            may_begin=not (is_late or self._exhausted or self._trials_left() == 0),
            length=length,
            budget=spent if is_late else budget_of(plan),
            spent=spent,
        )
        promoter = Promoter(plan.rungs, state)
        return _Choice(None if seen.at_target else promoter.next_promotion(), promoter)


class _Horizon:
    """A search's trials as a decision may see them: with the promotions up to some position."""

    def __init__(
        self,
        step: StepState,
        shown: Callable[[TrialState], SearchTrial],
        is_at_target: Callable[[TrialState], bool],
    ) -> None:
        self._step, self._shown, self._is_at_target = step, shown, is_at_target
        self._version = 0
        self._unsettled: dict[int, TrialState] = {}
        """By index, the trials that may look different after the next `move_to`."""
        self.epochs = EpochCount()
        self.trials: Standings[SearchTrial] = Standings()
        self.pauses_at: dict[int, int | None] = {}
        """For each trial that is seen as running, the epoch at which it will pause."""
        self.at_target: set[int] = set()

    def move_to(self, position: int, *, lowest: int) -> None:
        """Show the promotions from `position` on as running, even if they are completed.

        No later call may ask for a position below `lowest`.
        """
        for trial in self._step.changed_since(self._version):
            assert trial.plan.index is not None
            self._unsettled[trial.plan.index] = trial
        self._version, self.pauses_at = self._step.version, {}
        for index, live in sorted(self._unsettled.items()):
            trial = live.earlier_result or live
            self._show(index, trial, position)
            if index not in self.pauses_at and all(t.position < lowest for t in trial.promotions):
                del self._unsettled[index]

    def promised(self, length: int | None) -> float:
        """The epochs that the running trials will have reached, if a full trial has `length`."""
        return sum(
            max(until or length or 0, next(reversed(list(self.trials[index].curve)), 1))
            for index, until in self.pauses_at.items()
        )

    def _show(self, index: int, trial: TrialState, position: int) -> None:
        unseen = [promotion for promotion in trial.promotions if promotion.position >= position]
        if trial.status in ("unstarted", "running"):
            unseen = unseen or list(trial.promotions[-1:])
        shown = self._shown(trial)
        if unseen:
            before = unseen[0].before
            shown = dataclasses.replace(shown, status="running", performance={}, curve=before)
            self.pauses_at[index] = unseen[-1].until
        self.trials.put(shown)
        self.epochs.put(index, None if unseen else trial)
        self.at_target.discard(index)
        if not unseen and self._is_at_target(trial):
            self.at_target.add(index)
