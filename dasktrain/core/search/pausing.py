"""A search under `pause: true`, which promotes its trials from one rung to the next."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from dasktrain.core.search.epochs import budget_of, full_length
from dasktrain.core.search.searching import PromotionEvent, Searcher, index_of
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.algorithms import Resolve
from dasktrain.search.promotion import Promoter, Promotion, SearchState
from dasktrain.search.view import Standings
from dasktrain.spec.planning.plan import StepPlan


class _Choice(NamedTuple):
    promotion: Promotion | None
    promoter: Promoter
    """Reads the searcher's standings, and so is valid only until the next choice is made."""


class PausingSearcher(Searcher):
    """A searcher that decides promotions from completed ones, never from running trials' progress.

    With `reproducible: K`, promotion n waits for the promotions up to n - K, and sees exactly
    those. If they justify no promotion, it waits for all promotions, and sees them all.
    """

    def __init__(self, run: RunState, plan: StepPlan, resolve: Resolve) -> None:
        super().__init__(run, plan, resolve)
        self._choice: tuple[object, _Choice | None] = (None, None)
        """The last choice, cached with the key of the state that it was made from."""
        self._unsettled: dict[int, TrialState] = {}
        """By search index, the trials whose standings the next `_look_from` has to recompute."""
        self._seen_at_target: set[int] = set()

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

    def _visible(self, index: int) -> tuple[Standings, range]:
        """Samplers see the trial results that the last promotion decision saw."""
        return self._standings, range(0)

    def _first_until(self, trial: TrialState) -> int | None:
        """The rung at which a trial first pauses. After an update or retry, it may be higher."""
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
        """The next promotion, or `None` while an earlier one that it depends on is running."""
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
        """Choose the next promotion as if those numbered `position` and up were still running."""
        plan, pauses_at = self._plan, self._look_from(position)
        spent, longest, _ = self._epochs.totals()
        length = full_length(plan, longest)
        spent += sum(  # the epochs that the running trials will have reached
            max(until or length or 0, next(reversed(list(self._standings[index].curve)), 1))
            for index, until in pauses_at.items()
        )
        state = SearchState(
            trials=self._standings,
            pauses_at=pauses_at,
            direction=next(iter(plan.objectives.values())),
            keep=self._keep,
            may_begin=not (is_late or self._exhausted or self._trials_left() == 0),
            length=length,
            budget=spent if is_late else budget_of(plan),
            spent=spent,
        )
        promoter = Promoter(plan.rungs, state)
        return _Choice(None if self._seen_at_target else promoter.next_promotion(), promoter)

    def _look_from(self, position: int) -> dict[int, int | None]:
        """Update the standings as if the promotions numbered `position` and up were still running.

        Returns the epoch at which each trial that is shown as running will pause.
        """
        for trial in self._step.changed_since(self._standings_version):
            self._unsettled[index_of(trial)] = trial
        self._standings_version, pauses_at = self._step.version, {}
        # No later choice looks from a position below this one.
        lowest = self._step.promotions_given - (self._plan.step.reproducible or 0)
        for index, live in sorted(self._unsettled.items()):
            trial = live.earlier_result or live
            unseen = [each for each in trial.promotions if each.position >= position]
            if trial.status in ("unstarted", "running"):
                unseen = unseen or list(trial.promotions[-1:])
            shown = self._shown(trial)
            if unseen:
                before, pauses_at[index] = unseen[0].before, unseen[-1].until
                shown = dataclasses.replace(shown, status="running", performance={}, curve=before)
            elif all(each.position < lowest for each in trial.promotions):
                del self._unsettled[index]
            self._standings.put(shown)
            self._epochs.put(index, None if unseen else trial)
            self._seen_at_target.discard(index)
            if not unseen and self._is_at_target(trial):
                self._seen_at_target.add(index)
        return pauses_at
