"""Counting a search's epochs, for its `epoch_budget`. Most counts are per subtrial."""

from __future__ import annotations

from collections.abc import Iterable

from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan


def budget_of(plan: StepPlan) -> float | None:
    return plan.step.epoch_budget and plan.step.epoch_budget / (len(plan.parts) or 1)


def epochs_of(trial: TrialState) -> float:
    """The epochs that a trial has trained when it stops. An epoch that was repeated counts once.

    Every trial counts as at least one, so that a budget ends a search of trials that never report.
    """
    if trial.status == "finished":
        epochs = [(each.earlier_result or each).epoch for each in trial.trainings]
    elif trial.status in ("paused", "pruned"):
        epochs = [each.reached for each in trial.trainings]
    else:  # how far the other subtrials of a failed trial had come is a matter of timing
        epochs = [trial.reached]
    return max(1, sum(epochs) / len(epochs))


def epochs_spent(trial: TrialState) -> float:
    """The epochs of an `epoch_budget` that a trial has used so far, over all its subtrials."""
    if trial.status in ("unstarted", "running"):
        return sum(each.epoch for each in trial.trainings)
    return epochs_of(trial) * len(trial.trainings)


def full_length(plan: StepPlan, longest: int) -> int | None:
    """The expected epochs of a trial that runs to its end, or `None` if that is still unknown.

    `longest` is the epochs of the longest finished trial, or 0 if there is none.
    """
    works = [example.work for example in plan.examples]
    stated = None if any(w.epochs is None for w in works) else max(w.epochs or 1 for w in works)
    if stated and not any(work.may_end_early for work in works):
        return stated
    return longest or stated


class EpochCount:
    """The epochs that each trial of a search has trained, keyed by its number or index."""

    def __init__(self) -> None:
        self._spent: list[float] = []
        self._lengths: list[int] = []

    def put(self, position: int, trial: TrialState | None) -> None:
        """Store the epochs of a trial that is not running at `position`; `None` clears them."""
        for values in (self._spent, self._lengths):
            values.extend([0] * (position + 1 - len(values)))
        self._spent[position] = epochs_of(trial) if trial else 0
        self._lengths[position] = (trial.epoch or 1) if trial and trial.status == "finished" else 0

    def totals(self, hidden: Iterable[int] = ()) -> tuple[float, int, int]:
        """(total epochs, longest finished trial's epochs, trials counted), without `hidden`."""
        # Sum each time, since the rounding of a running total would depend on the order of events.
        spent, lengths = list(self._spent), list(self._lengths)
        for position in hidden:
            spent[position] = lengths[position] = 0
        return sum(spent), max(lengths, default=0), len(spent) - spent.count(0)
