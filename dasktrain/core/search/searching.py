"""A search's own decisions: when to begin a trial, which ones to prune, and when to stop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from dasktrain.core import planning
from dasktrain.core.search.blaming import blaming
from dasktrain.core.search.epochs import EpochCount, budget_of, epochs_spent, full_length
from dasktrain.core.search.proposing import Proposer
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, keep_rule
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.algorithms import Resolve, make_pruner
from dasktrain.search.asha import rung_after
from dasktrain.search.ranking import costs, first_sign
from dasktrain.search.view import Measure, Pruner, Ranking, Search, SearchTrial, Standings
from dasktrain.spec.plain import seed_from
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.planning.subtrials import means_and_deviations

PromotionEvent = events.TurnGiven | events.TrialEnded | events.WeightsDropped


class Searcher:
    """Calls a search's sampler and pruner. Its state can be rebuilt from the step's events.

    With `reproducible: N`, called `lag` here, the trial at index i sees exactly the trials up to
    i - N, and so has to wait until those have ended. That makes results independent of timing.
    """

    def __init__(self, run: RunState, plan: StepPlan, resolve: Resolve) -> None:
        self._run = run
        self._step = run.steps[plan.name]
        self._resolve = resolve
        self._smoke = run.inputs.stored.smoke
        self._by_index: dict[int, TrialState] = {}
        self._proposer = Proposer(run, plan.name, resolve)
        self._next_index = 0
        """All search indexes below this one are taken."""
        self._exhausted = False
        self._at_target: set[int] = set()
        self._first_to_finish_at: dict[int, int] = {}
        """For each epoch at which a trial has finished, the lowest index of such a trial."""
        self._shortest = 0
        """The epochs of the shortest finished trial."""
        self._standings = Standings()
        self._standings_version = 0
        """The step's `version` when `_standings` was last updated."""
        self._epochs = EpochCount()
        self._epochs_version = 0
        for trial in self._step.trials.values():
            self.note_planned(trial)
            self.note_end(trial)

    @property
    def _plan(self) -> StepPlan:
        return self._run.inputs.plans[self._step.name]

    @cached_property
    def _pruner(self) -> Pruner:
        assert self._plan.step.pruner is not None
        return make_pruner(self._plan.step.pruner, self._resolve, self._keep)

    @property
    def _keep(self) -> int:
        """The fewest trials that must finish under `pause`: `keep` if that is a number, else 1."""
        return keep if isinstance(keep := keep_rule(self._plan), int) else 1

    def note_end(self, trial: TrialState) -> None:
        trial = trial.earlier_result or trial
        shows_length = trial.status == "finished" and not trial.work.marks_last_report
        if shows_length and not self._is_outdated(trial):
            earlier = self._first_to_finish_at.get(trial.epoch, index_of(trial))
            self._first_to_finish_at[trial.epoch] = min(earlier, index_of(trial))
        if trial.status == "finished":
            self._shortest = min(self._shortest or trial.epoch, trial.epoch)
        if self._is_at_target(trial):
            self._at_target.add(index_of(trial))

    def _is_at_target(self, trial: TrialState) -> bool:
        target, objectives = self._plan.step.target, self._plan.objectives
        if target is None or trial.status != "finished":
            return False
        found = costs(trial.performance, objectives)
        return found is not None and found[0] <= first_sign(objectives) * target

    def is_out_of_time(self, now: float) -> bool:
        budget = self._plan.step.time_budget
        return budget is not None and self._step.elapsed(now) >= budget

    def reason_to_stop(self, now: float) -> str | None:
        """Why the unfinished trials must stop now, or `None` if they may continue."""
        if self.is_out_of_time(now):
            return self.why_it_ended(now)
        return None if self._plan.step.reproducible else self.target_message

    def why_it_ended(self, now: float) -> str | None:
        """A message about the budget or the target that ended the search, if one did."""
        if self.is_out_of_time(now):
            return f"the time budget of {self._plan.step.time_budget:g} s is spent"
        budget, seconds = self._plan.step.epoch_budget, self._plan.step.time_budget
        if self.target_message or self._exhausted or self._trials_left() == 0:
            return self.target_message
        if not budget:
            late = f"no other trial could finish within the time budget of {seconds or 0:g} s"
            return late if seconds else None
        spent = sum(map(epochs_spent, self._by_index.values()))
        why = ", as trials that have begun run to their end" if spent > budget else ""
        return f"it has taken {round(spent):,} epochs of its budget of {budget:,}{why}"

    @property
    def target_message(self) -> str | None:
        if not self._at_target:
            return None
        number = self._by_index[min(self._at_target)].number
        return f"trial {number} reached the target of {self._plan.step.target:g}"

    def remaining(self, now: float) -> int | None:
        """How many trials are still to be proposed; `None` if that has no bound yet."""
        if self._exhausted or self.reason_to_stop(now) or self._is_too_late_to_start(now):
            return 0
        limits = [left for left in (self._trials_left(), self._affordable()) if left is not None]
        if self._at_target and (lag := self._plan.step.reproducible):
            # Trials that cannot see the trial at the target always run, whatever the timing.
            start, end = self._next_index, min(self._at_target) + lag
            limits.append(end - start - sum(start <= index < end for index in self._by_index))
        return max(0, min(limits)) if limits else None

    def _is_too_late_to_start(self, now: float) -> bool:
        """Whether the `time_budget` would stop a new trial, even one a third faster than usual."""
        costs, budget = self._step.costs, self._plan.step.time_budget
        if not (costs and budget and self._plan.rungs.timed and self._shortest):
            return False
        start = 0 if costs.includes_imports else costs.start
        return self._step.elapsed(now) + (start + self._shortest * costs.epoch) / 1.5 > budget

    def _trials_left(self) -> int | None:
        size = planning.search_size(self._run, self._plan)
        return None if size is None else max(0, size - len(self._by_index))

    def _affordable(self) -> int | None:
        """How many more trials fit into the `epoch_budget`, if each runs to its end."""
        if (budget := budget_of(self._plan)) is None:
            return None
        lag, index = self._plan.step.reproducible, self._first_free_index()
        later = range(index - lag + 1, max(self._by_index, default=0) + 1) if lag else ()
        hidden = [self._by_index[each].number for each in later if each in self._by_index]
        found = self._affordable_by(budget, hidden)
        # Once all trials have ended, timing no longer matters, so all of them may be counted.
        is_stuck = found == 0 and not self._step.in_progress
        return self._affordable_by(budget, ()) if is_stuck else found

    def _affordable_by(self, budget: float, hidden: Sequence[int]) -> int | None:
        """How many more trials fit into `budget`, counting `hidden` trials at their full length."""
        for trial in self._step.changed_since(self._epochs_version):
            has_result = trial.has_ended or trial.retraining
            self._epochs.put(trial.number, (trial.earlier_result or trial) if has_result else None)
        self._epochs_version = self._step.version
        spent, longest, counted = self._epochs.totals(hidden)
        unended = len(self._step.trials) - counted
        length = full_length(self._plan, longest)
        left = budget - spent - unended * (length or 1)
        if length is None and self._plan.rungs.adaptive:
            # Little is pruned until a trial has shown its length, so the first one runs alone.
            return int(left > 0 and not unended)
        if length is None:
            return None if left > 0 else 0
        return max(int(left // length), 0 if self._by_index else 1)

    def may_start(self, trial: TrialState, now: float) -> bool:
        lag, index = self._plan.step.reproducible, index_of(trial)
        # An update can leave a gap among the indexes that this trial has to see. Fill that first.
        if lag and self._first_free_index() <= index - lag and self.remaining(now) != 0:
            return False
        return self._visible_trials_have_ended(index)

    def _first_free_index(self) -> int:
        while self._next_index in self._by_index:
            self._next_index += 1
        return self._next_index

    def _visible_trials_have_ended(self, index: int) -> bool:
        lag = self._plan.step.reproducible
        return not lag or all(index_of(t) > index - lag for t in self._step.in_progress.values())

    def propose(self, now: float) -> events.TrialPlanned | None:
        if self.remaining(now) != 0 and self._visible_trials_have_ended(self._first_free_index()):
            return self._proposal()
        return None

    def _proposal(self) -> events.TrialPlanned | None:
        index = self._first_free_index()
        with blaming("sampler"):
            point = self._proposer.point(lambda salt: self._view(index, salt, self._others))
        if point is None:
            self._exhausted = True
            return None
        return planning.search_trial(self._plan, self._step.next_number, index, point)

    def note_planned(self, trial: TrialState) -> None:
        self._by_index[index_of(trial)] = trial
        self._proposer.note_planned(trial)

    def promotion_events(self, now: float, *, has_slot: bool = False) -> Iterator[PromotionEvent]:
        """Events that promote or prune the paused trials, and give new trials their first rung.

        Record each event before asking for the next. A pruner judges the mean of a trial's
        subtrials, so they wait for one another at its rungs. `has_slot` says that a slot is free.
        """
        has_rungs = bool(self._plan.parts and self._plan.step.pruner) and not self._smoke
        for trial in sorted(self._step.paused.values(), key=index_of):
            judged = len(trial.promotions[-1].before) if trial.promotions else len(trial.curve)
            if trial.pruned_by or self.prunes_along(trial, trial.curve, judged):
                yield self._pruning(trial, now)
            else:
                until = self._next_rung(trial) if has_rungs else None
                yield events.TurnGiven(number=trial.number, until=until)
        if has_rungs:
            yield from self._first_promotions()

    @property
    def asks_at_rungs(self) -> bool:
        """Whether a trial that reaches its rung waits for `at_rung`, before it saves and pauses."""
        return False

    def at_rung(self, trial: TrialState, now: float) -> events.TrialEvent | None:
        """The promotion or the pruning of a running trial at its rung. With `None` it pauses."""
        return None

    @property
    def measures_costs(self) -> bool:
        step = self._plan.step
        return bool(step.time_budget) and self._plan.rungs.timed

    def _first_promotions(self) -> Iterator[events.TurnGiven]:
        for trial in sorted(self._step.in_progress.values(), key=index_of):
            if not trial.promotions and not trial.retraining:
                yield events.TurnGiven(number=trial.number, until=self._first_until(trial))

    def _first_until(self, trial: TrialState) -> int | None:
        return self._next_rung(trial)

    def _next_rung(self, trial: TrialState) -> int:
        rung = rung_after(trial.reached, self._plan.rungs)
        return rung_after(rung, self._plan.rungs) if self._may_be_last(trial, rung) else rung

    def _may_be_last(self, trial: TrialState, epoch: int) -> bool:
        """Whether `epoch` may be the trial's last, because another trial has finished there."""
        finished, lag = self._first_to_finish_at.get(epoch), self._plan.step.reproducible
        is_visible = finished is not None and (not lag or finished <= index_of(trial) - lag)
        return is_visible and not trial.work.marks_last_report

    def _pruning(self, trial: TrialState, now: float) -> events.TrialEnded:
        of_parts = [part.last_metrics for part in trial.parts]
        return events.TrialEnded(
            number=trial.number,
            time=now,
            status="pruned",
            performance=means_and_deviations(of_parts) if of_parts else trial.last_metrics,
            pruned_by=planning.pruning_rule(self._plan),
        )

    @property
    def judges_reports(self) -> bool:
        """Whether the pruner is asked at each report, rather than between two promotions."""
        return self._plan.step.pruner is not None and not self._plan.parts

    def prunes_along(self, trial: TrialState, curve: dict[int, float], judged: int = 0) -> bool:
        """Whether the pruner stops `trial` at any point of `curve`, skipping the first `judged`."""
        points = list(curve.items())
        epochs = [0, *curve]
        return any(
            self._is_judged(epochs[n], epochs[n + 1]) and self._prunes(trial, dict(points[: n + 1]))
            for n in range(judged, len(points))
        )

    def prunes_at(self, trial: TrialState, epoch: int, value: float) -> bool:
        """Whether the pruner stops `trial` at this new point of its curve."""
        passed = next(reversed(self._passed(trial)), 0)
        if passed and epoch <= passed:
            return False
        is_judged = self._is_judged(max(trial.reached, passed), epoch)
        return is_judged and self._prunes(trial, self._curve(trial) | {epoch: value})

    def _passed(self, trial: TrialState) -> dict[int, float]:
        """The curve that a trial was promoted on, if it restarted because pausing was disabled."""
        promotions = trial.promotions if self._step.pausing_has_ended else ()
        return max((promotion.before for promotion in promotions), key=len, default={})

    def _curve(self, trial: TrialState) -> dict[int, float]:
        """A trial's curve for the pruner. Values that earned a promotion survive a restart."""
        if not (passed := self._passed(trial)):
            return trial.curve
        end = next(reversed(passed))
        return passed | {epoch: value for epoch, value in trial.curve.items() if epoch > end}

    def _is_judged(self, before: int, epoch: int) -> bool:
        """Whether to ask the pruner. ASHA is asked only at rungs, as each call copies the curve."""
        if (pruner := self._plan.step.pruner) is None or self._smoke:
            return False
        return pruner.type != "asha" or rung_after(before, self._plan.rungs) <= epoch

    def _prunes(self, trial: TrialState, curve: dict[int, float]) -> bool:
        epoch, index = next(reversed(curve)), index_of(trial)
        if self._may_be_last(trial, epoch):
            return False
        judged = as_search_trial(trial, curve)
        view = self._view(index, f"epoch {epoch}", self._rivals)
        with blaming("pruner"):
            return bool(self._pruner.prune(judged, view))

    def _view(
        self, index: int, salt: object, others: Callable[[int], Sequence[SearchTrial]]
    ) -> Search:
        """The search as the trial at `index` may see it. `salt` varies the seed between calls."""
        return Search(
            number=index,
            seed=seed_from(self._plan.pipeline.seed, self._plan.name, index, salt),
            space=self._plan.space.domains,
            objectives=self._plan.objectives,
            _others=lambda: others(index),
            _ranked=lambda measure: self._ranking(index, measure),
        )

    def _is_outdated(self, trial: TrialState) -> bool:
        return trial.has_ended and self._run.outdated(trial) is not None

    def _shown(self, trial: TrialState) -> SearchTrial:
        """The trial as samplers see it. Outdated trials get no curve, so they prune no others."""
        return as_search_trial(trial, {} if self._is_outdated(trial) else self._curve(trial))

    def _rivals(self, index: int) -> Sequence[SearchTrial]:
        others = self._others(index)
        if self._run.revision == 1:
            return others
        return [each for each in others if not self._is_outdated(self._by_index[each.number])]

    def _others(self, index: int) -> Sequence[SearchTrial]:
        standings, hidden = self._visible(index)
        return standings.in_order(hidden)

    def _ranking(self, index: int, measure: Measure) -> Ranking:
        standings, hidden = self._visible(index)
        return standings.ranking(measure, hidden)

    def _visible(self, index: int) -> tuple[Standings, range]:
        """The current standings, and the indexes in them that the trial at `index` may not see."""
        for trial in reversed(self._step.changed_since(self._standings_version)):
            self._standings.put(self._shown(trial))
        self._standings_version = self._step.version
        lag = self._plan.step.reproducible
        hidden = range(index - lag + 1, sys.maxsize) if lag else range(index, index + 1)
        return self._standings, hidden


def index_of(trial: TrialState) -> int:
    assert trial.plan.index is not None
    return trial.plan.index


def as_search_trial(trial: TrialState, curve: Mapping[int, float] | None = None) -> SearchTrial:
    return SearchTrial(
        number=index_of(trial),
        hps=trial.plan.hps,
        status="running" if trial.status == "unstarted" else trial.status,
        performance=trial.performance,
        curve=dict(trial.curve if curve is None else curve),
    )
