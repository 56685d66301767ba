"""Counting a search's epochs, for its `epoch_budget`. All counts are for one fold and seed."""

from __future__ import annotations

from collections.abc import Iterable

from dasktrain.core.trial_state import TrialState
from dasktrain.spec.plan import StepPlan


def budget_of(plan: StepPlan) -> float | None:
    return plan.step.epoch_budget and plan.step.epoch_budget / (len(plan.parts) or 1)


def epochs_of(trial: TrialState) -> float:
    """What a paused or ended trial has cost. An epoch that a restart repeated counts once.

    Every trial counts as at least one, so that a budget ends a search of trials that never report.
    """
    if trial.status == "finished":
        epochs = [(each.earlier_result or each).epoch for each in trial.trainings]
    elif trial.status in ("paused", "pruned"):
        epochs = [each.reached for each in trial.trainings]
    else:  # how far the other parts of a failed trial had come is a matter of timing
        epochs = [trial.reached]
    return max(1, sum(epochs) / len(epochs))


def whole_length(plan: StepPlan, visible: Iterable[TrialState]) -> int | None:
    """The epochs to reckon with for a trial that runs to its end; `None` if nothing shows that."""
    works = [example.work for example in plan.examples]
    stated = None if any(w.epochs is None for w in works) else max(w.epochs or 1 for w in works)
    if stated and not any(work.may_end_early for work in works):
        return stated
    return max((t.epoch or 1 for t in visible if t.status == "finished"), default=stated)
