"""A search under `pause: true`, which promotes its trials from one rung to the next."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from dasktrain.core.search.epochs import budget_of, whole_length
from dasktrain.core.search.horizon import Horizon
from dasktrain.core.search.searching import Searcher, TurnEvent
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.promotion import Promoter, Promotion, Standing
from dasktrain.search.standings import Measure, Ranking
from dasktrain.search.view import SearchTrial


class _Choice(NamedTuple):
    turn: Promotion | None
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
    def _horizon(self) -> Horizon:
        """The trial results that the last promotion decision saw."""
        return Horizon(self._step, self._shown, self._is_at_target)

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
        if self.reason_to_stop(now) or (choice and choice.turn is None):
            return 0
        # A promotion is recorded as soon as it is due, and then counts as a waiting trial.
        return 0 if self._exhausted else self._trials_left()

    def propose(self, now: float) -> events.TrialPlanned | None:
        choice = self._choose(now)
        if (
            self.reason_to_stop(now)
            or not choice
            or not choice.turn
            or choice.turn.trial is not None
        ):
            return None
        planned = self._proposal()
        return planned and dataclasses.replace(planned, first_rung=choice.turn.until)

    def _others(self, index: int) -> Sequence[SearchTrial]:
        return self._horizon.trials.in_order()

    def _ranking(self, index: int, measure: Measure[SearchTrial]) -> Ranking:
        return self._horizon.trials.ranking(measure)

    def _first_until(self, trial: TrialState) -> int | None:
        """A trial's first rung. After an update or a retry, it may have passed some rungs."""
        return self._next_rung(trial) if trial.attempts else trial.plan.first_rung

    def turn_events(self, now: float) -> Iterator[TurnEvent]:
        yield from self._first_turns()
        while not self.reason_to_stop(now) and (choice := self._choose(now)):
            if choice.turn is None:
                over = not self._step.under_way
                for trial in list(self._step.paused.values()) if over else ():
                    yield self._pruning(trial, now)
                return
            indexes = choice.promoter.needless()
            needless = [self._by_index[n] for n in indexes if n != choice.turn.trial]
            if choice.promoter.ladder.is_provisional:
                # Drop only the checkpoints: these trials restart if the first rung moves up.
                yield from (
                    events.WeightsDropped(number=t.number) for t in needless if t.holds_files
                )
                needless = []
            if needless:
                for trial in needless:
                    yield self._pruning(trial, now)
            elif choice.turn.trial is None:
                return
            else:
                number = self._by_index[choice.turn.trial].number
                yield events.TurnGiven(number=number, until=choice.turn.until)

    def _choose(self, now: float) -> _Choice | None:
        """The next promotion, or `None` while one that it has to see is still running."""
        step, is_late = self._step, self.is_out_of_time(now)
        counts = (step.turns_given, len(step.trials), len(step.under_way), len(step.paused))
        key = (counts, self._plan, self._exhausted, is_late)
        if key != self._choice[0]:
            self._choice = (key, self._choose_anew(is_late))
        return self._choice[1]

    def _choose_anew(self, is_late: bool) -> _Choice | None:
        lag, given = self._plan.step.reproducible, self._step.turns_given
        busy = [t.turns[-1].position for t in self._step.under_way.values() if t.turns]
        if lag and min(busy, default=math.inf) <= given - lag:
            return None
        choice = self._choice_from(given - lag + 1 if lag else given, is_late)
        return self._choice_from(given, is_late) if lag and not (choice.turn or busy) else choice

    def _choice_from(self, position: int, is_late: bool) -> _Choice:
        """Choose as if the promotions from `position` on were still running."""
        plan, seen = self._plan, self._horizon
        seen.move_to(position, lowest=self._step.turns_given - (plan.step.reproducible or 0))
        length = whole_length(plan, seen.longest)
        spent = seen.spent(length)
        standing = Standing(
            trials=seen.trials,
            heading_for=seen.heading_for,
            direction=next(iter(plan.objectives.values())),
            keep=self._keep,
            may_begin=not (is_late or self._exhausted or self._trials_left() == 0),
            length=length,
            budget=spent if is_late else budget_of(plan),
            spent=spent,
        )
        promoter = Promoter(plan.rungs, standing)
        return _Choice(None if seen.at_target else promoter.next_promotion(), promoter)
