"""A search under `pause: true`, which promotes its trials from one rung to the next."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from dasktrain.core import planning
from dasktrain.core.search.costs import seconds_per_epoch
from dasktrain.core.search.epochs import budget_of, full_length
from dasktrain.core.search.searching import PromotionEvent, Searcher, index_of
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, entry_of
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.algorithms import Resolve
from dasktrain.search.promotion import Promoter, Promotion, SearchState
from dasktrain.search.ranking import first_sign
from dasktrain.search.timed import OVERTIME, DeadlinePromoter, TimedPromoter, Timing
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
        """A `target` stops trials, and so does the `time_budget` once the best have finished."""
        if self._plan.step.reproducible:
            return None
        budget = self._plan.step.time_budget
        is_overdue = budget and self._step.elapsed(now) >= (1 + OVERTIME) * budget
        if is_overdue and self._step.in_progress and self._leaders_have_finished():
            choice = self._choose(now)  # a paused trial may be better than the finished ones
            if not (choice and choice.promotion):
                return self.why_it_ended(now)
        return self.target_message

    def _leaders_have_finished(self) -> bool:
        """Whether `keep` trials have finished, each better than any running trial has been yet."""
        sign = first_sign(self._plan.objectives)
        running = (each for trial in self._step.in_progress.values() for each in trial.trainings)
        values = (sign * value for each in running for value in each.curve.values())
        rival = min(filter(math.isfinite, values), default=math.inf)
        entries = (entry_of(self._plan, trial) for trial in self._step.trials.values())
        return sum(entry.costs[0] < rival for entry in entries if entry) >= self._keep

    @property
    def measures_costs(self) -> bool:
        step = self._plan.step
        return not step.reproducible and bool(step.time_budget or self._plan.rungs.timed)

    @property
    def _is_open_ended(self) -> bool:
        plan, step = self._plan, self._plan.step
        has_other_limit = plan.trials or plan.size or step.epoch_budget or step.reproducible
        is_auto = plan.rungs.timed and plan.rungs.adaptive
        return is_auto and bool(step.time_budget) and not has_other_limit

    @property
    def asks_at_rungs(self) -> bool:
        """Subtrials, fused trials and ranks always pause together. So do reproducible trials, as
        timing would otherwise decide whether a script that resumes inexactly has to resume."""
        plan, step = self._plan, self._plan.step
        gpus = self._step.gpus or 0
        has_ranks = step.resources.nodes > 1 or any(
            work.has_ranks(step.processes, gpus) for work in plan.works
        )
        return not (step.reproducible or plan.parts or plan.max_group_size > 1 or has_ranks)

    def at_rung(self, trial: TrialState, now: float) -> events.TrialEvent | None:
        index, self._choice = index_of(trial), (None, None)
        promoter = self._choice_from(self._step.promotions_given, now, arrived=index).promoter
        promotion = promoter.going_on(index)
        is_unmeasured = self.measures_costs and self._step.costs is None
        if promotion is None and is_unmeasured and not self._plan.step.epoch_budget:
            promotion = promoter.leading(index)  # two reports of one attempt show an epoch's cost
        if promotion:
            return events.TurnGiven(number=trial.number, until=promotion.until)
        rule = planning.pruning_rule(self._plan)
        if promoter.stops_losers and rule and not self._may_be_last(trial, trial.reached):
            return events.PrunedAtRung(number=trial.number, pruned_by=rule)
        return None

    @property
    def _waits_for_slots(self) -> bool:
        """Whether a promotion is chosen only once a slot is free, since it depends on the time."""
        return bool(self._plan.step.time_budget and self._step.costs)

    def may_start(self, trial: TrialState, now: float) -> bool:
        return True

    def remaining(self, now: float) -> int | None:
        choice = self._choose(now)
        if self.reason_to_stop(now) or (choice and choice.promotion is None):
            return 0
        if (
            self._waits_for_slots
            and choice
            and choice.promotion
            and choice.promotion.trial is not None
        ):
            return len(self._step.paused)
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

    def promotion_events(self, now: float, *, has_slot: bool = False) -> Iterator[PromotionEvent]:
        yield from self._first_promotions()
        while not self.reason_to_stop(now) and (choice := self._choose(now)):
            promotion = choice.promotion
            if promotion is None and not self._step.in_progress:
                for trial in list(self._step.paused.values()):
                    yield self._pruning(trial, now)
                return
            chosen = promotion.trial if promotion else None
            needless = [self._by_index[n] for n in choice.promoter.needless() if n != chosen]
            if choice.promoter.schedule.is_provisional:
                # Drop only the checkpoints: these trials restart if the first rung moves up.
                holding = (trial for trial in needless if trial.holds_files)
                yield from (events.WeightsDropped(number=trial.number) for trial in holding)
                needless = []
            if needless:
                for trial in needless:
                    yield self._pruning(trial, now)
            elif promotion is None or chosen is None:
                return
            elif (has_slot and not self._step.waiting) or not self._waits_for_slots:
                yield events.TurnGiven(number=self._by_index[chosen].number, until=promotion.until)
            else:
                return

    def _choose(self, now: float) -> _Choice | None:
        """The next promotion, or `None` while an earlier one that it depends on is running."""
        step, is_late = self._step, self.is_out_of_time(now)
        counts = (step.promotions_given, len(step.trials), len(step.in_progress), len(step.paused))
        key = (
            counts,
            self._plan,
            self._exhausted,
            step.costs,
            now if self._waits_for_slots else is_late,
        )
        if key != self._choice[0]:
            self._choice = (key, self._choose_anew(now))
        return self._choice[1]

    def _choose_anew(self, now: float) -> _Choice | None:
        lag, given = self._plan.step.reproducible, self._step.promotions_given
        busy = [t.promotions[-1].position for t in self._step.in_progress.values() if t.promotions]
        if lag and min(busy, default=math.inf) <= given - lag:
            return None
        choice = self._choice_from(given - lag + 1 if lag else given, now)
        is_stuck = lag and not (choice.promotion or busy)
        return self._choice_from(given, now) if is_stuck else choice

    def _choice_from(self, position: int, now: float, arrived: int | None = None) -> _Choice:
        """Choose the next promotion as if those numbered `position` and up were still running."""
        plan, pauses_at = self._plan, self._look_from(position, arrived)
        is_late = self.is_out_of_time(now)
        spent, longest, _ = self._epochs.totals()
        length = full_length(plan, longest)
        spent += sum(  # the epochs that the running trials will have reached
            max(until or length or 0, next(reversed(list(self._standings[index].curve)), 1))
            for index, until in pauses_at.items()
        )
        state = SearchState(
            trials=self._standings,
            pauses_at=pauses_at,
            sign=first_sign(plan.objectives),
            keep=self._keep,
            may_begin=not (is_late or self._exhausted or self._trials_left() == 0),
            length=length,
            budget=spent if is_late else budget_of(plan),
            spent=spent,
            spare=(budget_of(plan) or math.inf) - spent,
            is_open_ended=self._is_open_ended,
            may_go_on=self.asks_at_rungs,
            arrived=arrived,
        )
        promoter = self._promoter(state, now)
        return _Choice(None if self._seen_at_target else promoter.next_promotion(), promoter)

    def _promoter(self, state: SearchState, now: float) -> Promoter:
        plan, step = self._plan, self._step
        if (costs := step.costs) is None or not self.measures_costs:
            return Promoter(plan.rungs, state)
        slots, parts = max(step.most_running, 1), len(plan.parts) or 1
        rounds = math.ceil(parts / slots)  # of subtrials that have to take turns
        timing = Timing(
            restart=rounds * (costs.start + costs.save),
            is_upper_bound=costs.includes_imports,
            epoch=rounds * costs.epoch,
            epoch_of=lambda index: rounds * seconds_per_epoch(self._by_index[index], costs),
            slots=max(slots // parts, 1),
            furthest=max((trial.reached for trial in step.running.values()), default=0),
        )
        if budget := plan.step.time_budget:
            return DeadlinePromoter(plan.rungs, state, timing, budget, budget - step.elapsed(now))
        return TimedPromoter(plan.rungs, state, timing)

    def _look_from(self, position: int, arrived: int | None) -> dict[int, int | None]:
        """Update the standings as if the promotions numbered `position` and up were still running.

        Returns the epoch at which each trial that is shown as running will pause. The trial that
        has `arrived` at its rung is shown as paused.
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
            if index == arrived:
                shown, unseen = dataclasses.replace(shown, status="paused"), []
            elif unseen:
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
