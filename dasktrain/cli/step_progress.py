"""Measuring a step's progress and estimating its remaining time.

The meter runs on the master's event loop, so it examines each ended trial only once.
"""

from __future__ import annotations

from dataclasses import dataclass

from dasktrain.core.planning import SMOKE_TRIALS
from dasktrain.core.search.epochs import epochs_spent
from dasktrain.core.state.run_state import RunState, entry_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.views.repeats import Setting, has_repeats, leading


@dataclass(frozen=True, kw_only=True)
class StepProgress:
    plan: StepPlan
    status: str
    ended: int = 0
    started: int | None = None
    """While a search that pauses is running, since few of its trials end before it does."""
    paused: int = 0
    failed: int = 0
    total: int | None = None
    """The number of trials. `None` for a search that only a budget or a target ends."""
    fraction: float = 0.0
    spent: float = 0.0
    seconds_left: float | None = None
    is_waiting: bool = False
    """Whether the step is waiting for resources that another step's trials occupy."""
    best: Setting | None = None
    running: tuple[tuple[TrialState, int | None], ...] = ()
    """The running trials, each with the number of epochs that its desc asks for, if it has one."""
    new_failures: tuple[TrialState, ...] = ()
    """The trials that have failed since the previous `ProgressMeter.read`."""


class ProgressMeter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._master: object = None
        self._version = -1
        self._epochs: dict[TrialState, int | None] = {}
        self._reset_totals()

    def _reset_totals(self) -> None:
        self._ended: set[int] = set()
        self._failed = self._reused = self._most_epochs = 0
        self._epochs_ended = 0.0
        self._best: tuple[float, int] | None = None
        self._leader: Setting | None = None
        """The setting with the best mean, which replaces the best trial in a step of repeats."""

    def read(self, run: RunState, now: float) -> StepProgress:
        plan, step = run.inputs.plans[self._name], run.steps[self._name]
        if not run.is_current(self._name):
            return StepProgress(plan=plan, status="unstarted")
        failures = self._catch_up(run, plan, step)
        self._epochs = {
            trial: self._epochs[trial] if trial in self._epochs else _epochs_of(plan, trial)
            for _, trial in sorted(step.running.items())
        }
        total = _total(run, plan, step)
        spent = step.elapsed(now) if step.status == "running" else step.spent
        done = len(self._ended) + len(step.paused) + self._partial_trials_done(step)
        fraction, left = (done / total if total else 0.0), None
        # With pausing, the last trials run far longer than the first, so there is no estimate.
        if total and done > self._reused and not plan.rungs.pause:
            left = spent / (done - self._reused) * (total - done)
        if epochs := plan.step.epoch_budget:
            unended = (*step.in_progress.values(), *step.paused.values())
            taken = self._epochs_ended + sum(map(epochs_spent, unended))
            fraction = max(fraction, taken / epochs)
            left = spent / fraction - spent if fraction else None
        reported = [trial.attempts[-1].progress for trial in self._epochs]
        own_estimates = [each.seconds_left for each in reported if each and each.seconds_left]
        if own_estimates and len(self._ended) + len(own_estimates) == total:
            left = max(own_estimates)  # only these trials remain, so use their own estimates
        if any(trial.attempts[-1].silent_since for trial in self._epochs):
            left = None  # the step waits for a trial that may hang
        if budget := plan.step.time_budget:
            fraction = max(fraction, spent / budget)
            left = min(budget - spent, budget if left is None else left)
        best = self._best[1] if self._best else None
        if step.status == "finished":
            fraction, best = 1.0, step.kept[0] if step.kept and plan.objectives else None
        return StepProgress(
            plan=plan,
            status=step.status,
            ended=len(self._ended),
            started=_started(step) if plan.rungs.pause and step.status == "running" else None,
            paused=len(step.paused),
            failed=self._failed,
            total=total,
            fraction=min(fraction, 1.0),
            spent=spent,
            seconds_left=left if left and left > 0 and step.status == "running" else None,
            is_waiting=step.status == "running" and not step.running and _any_trial_is_running(run),
            best=self._leader or (None if best is None else Setting([step.trials[best]])),
            running=tuple(self._epochs.items()),
            new_failures=failures,
        )

    def _catch_up(self, run: RunState, plan: StepPlan, step: StepState) -> tuple[TrialState, ...]:
        """Add the newly ended trials to the totals, and return the new failures."""
        if (step.version, run.master) == (self._version, self._master):
            return ()
        ended = step.trials.keys() - step.in_progress.keys() - step.paused.keys()
        # The totals are reset if an ended trial may run again: a new master retries failed trials,
        # and any trial may be retrained to get its deleted weights back.
        resets = run.master != self._master or not self._ended <= ended
        if resets:
            self._reset_totals()
        newly_ended = [step.trials[number] for number in sorted(ended - self._ended)]
        self._ended, self._version, self._master = ended, step.version, run.master
        for trial in newly_ended:
            self._failed += trial.status == "error"
            self._epochs_ended += epochs_spent(trial)
            self._reused += trial.reused_from is not None
            self._most_epochs = max(
                self._most_epochs, trial.epoch if trial.status == "finished" else 0
            )
            if plan.objectives and (entry := entry_of(plan, trial)):
                rank = (entry.costs[0], trial.number)
                self._best = min(self._best or rank, rank)
        if newly_ended and plan.objectives and has_repeats(plan):
            self._leader = next(iter(leading(run, plan.name)), None)
        return () if resets else tuple(trial for trial in newly_ended if trial.status == "error")

    def _partial_trials_done(self, step: StepState) -> float:
        """The sum of the running trials' completed fractions, including finished subtrials."""
        trials = {trial.composite or trial for trial in step.running.values()}
        return sum(
            (self._fraction_done(each) if each in self._epochs else each.status != "unstarted")
            / len(trial.trainings)
            for trial in trials
            for each in trial.trainings
        )

    def _fraction_done(self, trial: TrialState) -> float:
        """The fraction of a running trial that is done.

        If its desc gives no number of epochs, as for a function, the trial is assumed to need as
        many as the longest finished trial.
        """
        reported = trial.attempts[-1].progress
        if reported and reported.steps:
            return min(reported.step / reported.steps, 0.99)
        epochs = self._epochs[trial] or self._most_epochs
        return min(trial.epoch / epochs, 0.99) if epochs else 0.0


def _started(step: StepState) -> int:
    unended = step.in_progress.values()
    return len(step.trials) - sum(not any(x.attempts for x in each.trainings) for each in unended)


def _any_trial_is_running(run: RunState) -> bool:
    return any(step.running for name, step in run.steps.items() if run.is_current(name))


def _total(run: RunState, plan: StepPlan, step: StepState) -> int | None:
    if plan.step.type != "search" or step.status == "finished":
        return len(step.trials)
    if run.inputs.stored.smoke:
        return min(plan.trials or SMOKE_TRIALS, SMOKE_TRIALS)
    return plan.trials


def _epochs_of(plan: StepPlan, trial: TrialState) -> int | None:
    return None if plan.evaluates else trial.work.epochs
