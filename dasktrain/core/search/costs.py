"""Measuring what a start, a save and an epoch cost, from the times of a step's events."""

from __future__ import annotations

import statistics

from dasktrain.core.state import events
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import Attempt, Moment, TrialState

_USUAL_EPOCHS = 1
"""A trial's pace is averaged with so many epochs at the usual pace, as few epochs say little."""


def due_measurement(step: StepState) -> events.CostsMeasured | None:
    """The costs to record now: the first, the first without imports, and as the attempts double."""
    known = step.costs
    if known and not known.includes_imports and step.attempts < 2 * step.costs_measured_at:
        return None
    costs = _measured(step)
    if known and costs and known.includes_imports and costs.includes_imports:
        return None
    return costs


def _measured(step: StepState) -> events.CostsMeasured | None:
    """The step's costs, or `None` until an attempt has made two reports."""
    attempts = [a for trial in step.trials.values() for t in trial.trainings for a in t.attempts]
    paces = [(each, pace) for each in attempts if (pace := _pace(each)) is not None]
    if not paces:
        return None
    epoch = statistics.median(pace for _, pace in paces)
    # An attempt with one report may have had a slow start or a slow epoch, so it counts last.
    reported = [(each, epoch) for each in attempts if each.first_report]
    warm = next(filter(None, map(_warm, (paces, reported))), None)
    saves = (a.end - a.last_report.time for a in attempts if a.paused and a.end and a.last_report)
    return events.CostsMeasured(
        start=statistics.median(_start(each, pace) for each, pace in warm or paces),
        save=statistics.median([max(0, seconds) for seconds in saves] or [0]),
        epoch=epoch,
        includes_imports=warm is None,
    )


def seconds_per_epoch(trial: TrialState, costs: events.CostsMeasured) -> float:
    """A trial's own pace as far as that has shown, since a wider model trains more slowly."""
    seconds, epochs = _USUAL_EPOCHS * costs.epoch, _USUAL_EPOCHS
    for each in (attempt for training in trial.trainings for attempt in training.attempts):
        if each.first_report and each.last_report:
            # Starts vary too, so the first report counts only if a start is short beside it.
            is_clear = not each.is_first_of_slot and costs.start < costs.epoch
            since = Moment(each.start + costs.start, each.from_epoch)
            since = since if is_clear else each.first_report
            seconds += max(0, each.last_report.time - since.time)
            epochs += max(0, each.last_report.epoch - since.epoch)
    return seconds / epochs


def _warm(paces: list[tuple[Attempt, float]]) -> list[tuple[Attempt, float]]:
    return [(attempt, pace) for attempt, pace in paces if not attempt.is_first_of_slot]


def _pace(attempt: Attempt) -> float | None:
    first, last = attempt.first_report, attempt.last_report
    if first and last and last.epoch > first.epoch and last.time > first.time:
        return (last.time - first.time) / (last.epoch - first.epoch)
    return None


def _start(attempt: Attempt, pace: float) -> float:
    assert attempt.first_report is not None
    epochs = max(0, attempt.first_report.epoch - attempt.from_epoch)
    return max(0, attempt.first_report.time - attempt.start - epochs * pace)
