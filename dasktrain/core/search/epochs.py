"""Counting a search's epochs, for its `epoch_budget`. Most counts are for one fold and seed."""

from __future__ import annotations

from typing import NamedTuple

from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan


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


def epochs_spent(trial: TrialState) -> float:
    """What a trial has taken of an `epoch_budget` so far, with all its folds and seeds."""
    if trial.status in ("unstarted", "running"):
        return sum(each.epoch for each in trial.trainings)
    return epochs_of(trial) * len(trial.trainings)


def whole_length(plan: StepPlan, longest: int) -> int | None:
    """The epochs to reckon with for a trial that runs to its end; `None` if nothing shows that.

    `longest` is the epochs of the longest finished trial, or 0 if there is none.
    """
    works = [example.work for example in plan.examples]
    stated = None if any(w.epochs is None for w in works) else max(w.epochs or 1 for w in works)
    if stated and not any(work.may_end_early for work in works):
        return stated
    return longest or stated


class Totals(NamedTuple):
    spent: float
    """The epochs of the ended trials."""
    longest: int
    """The epochs of the longest finished trial, or 0."""
    unended: int


class EpochCounter:
    """Counts each trial's epochs when it changes, and not each time that a total is wanted."""

    def __init__(self, step: StepState) -> None:
        self._step, self._version = step, 0
        self._spent: dict[int, float] = {}
        """By index, in the order of the trials' numbers. It is 0 for a trial that has not ended."""
        self._lengths: dict[int, int] = {}
        self._highest_index = 0

    def totals(self, newest: int | None) -> Totals:
        """Trials beyond the index `newest` count as not ended."""
        self._catch_up()
        spent, lengths = self._spent, self._lengths
        if newest is not None:
            unseen = [i for i in range(max(0, newest + 1), self._highest_index + 1) if i in spent]
            spent, lengths = spent | dict.fromkeys(unseen, 0), lengths | dict.fromkeys(unseen, 0)
        # Summed anew, since the rounding of a running total would depend on the order of events.
        each = list(spent.values())
        return Totals(sum(each), max(lengths.values(), default=0), each.count(0))

    def _catch_up(self) -> None:
        for live in sorted(self._step.changed_since(self._version), key=lambda t: t.number):
            trial, index = live.earlier_result or live, live.plan.index
            assert index is not None
            self._spent[index] = epochs_of(trial) if live.has_ended or live.retraining else 0
            self._lengths[index] = (trial.epoch or 1) if trial.status == "finished" else 0
            self._highest_index = max(self._highest_index, index)
        self._version = self._step.version
