"""Measuring what a start, a save and an epoch cost, from the times of a step's events."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from dasktrain.core.state import events
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import Attempt, TrialState


def measured(step: StepState) -> events.CostsMeasured | None:
    """The step's costs, or `None` until an attempt has made two reports."""
    attempts = [a for trial in step.trials.values() for t in trial.trainings for a in t.attempts]
    paces = [(each, pace) for each in attempts if (pace := _pace([each])) is not None]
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
    attempts = [attempt for each in trial.trainings for attempt in each.attempts]
    if (pace := _pace(attempts)) is not None:
        return pace
    for each in (each for each in attempts if not each.is_first_of_slot):
        if each.first_report and (epochs := each.first_report.epoch - each.from_epoch) > 0:
            # Starts vary too, so a surplus of less than half a start says nothing.
            return max(
                costs.epoch, (each.first_report.time - each.start - 1.5 * costs.start) / epochs
            )
    return costs.epoch


def _warm(paces: list[tuple[Attempt, float]]) -> list[tuple[Attempt, float]]:
    return [(attempt, pace) for attempt, pace in paces if not attempt.is_first_of_slot]


def _pace(attempts: Iterable[Attempt]) -> float | None:
    spans = [(a.first_report, a.last_report) for a in attempts if a.first_report and a.last_report]
    epochs = sum(last.epoch - first.epoch for first, last in spans)
    seconds = sum(last.time - first.time for first, last in spans)
    return seconds / epochs if epochs > 0 and seconds > 0 else None


def _start(attempt: Attempt, pace: float) -> float:
    assert attempt.first_report is not None
    epochs = max(0, attempt.first_report.epoch - attempt.from_epoch)
    return max(0, attempt.first_report.time - attempt.start - epochs * pace)
