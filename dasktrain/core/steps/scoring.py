"""Choosing the report that a trial's record is scored by."""

from __future__ import annotations

import math

from dasktrain.core import planning
from dasktrain.core.state.events import Metrics
from dasktrain.core.state.trial_state import TrialState
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.pipeline import MeanOfLast
from dasktrain.spec.planning.plan import StepPlan


def performance_of(plan: StepPlan, trial: TrialState, outcome: Outcome) -> Metrics:
    metrics = _of_one_report(plan, trial, outcome)
    if isinstance(plan.step.score, MeanOfLast):
        for name in plan.objectives:
            end = math.inf if outcome.scored_epoch is None else outcome.scored_epoch
            curve = [value for epoch, value in trial.curve_of(name).items() if epoch <= end]
            if values := curve[-plan.step.score.mean_of_last :]:
                metrics = metrics | {name: sum(values) / len(values)}
    return metrics


def _of_one_report(plan: StepPlan, trial: TrialState, outcome: Outcome) -> Metrics:
    if outcome.scored_epoch is not None and outcome.performance is not None:
        # A subprocess may print a report's other metrics after the checkpoint that it resumes from.
        rows = trial.history if trial.work.is_subprocess else ()
        row = next((row for row in rows if row["epoch"] == outcome.scored_epoch), {})
        later = row.keys() - outcome.performance.keys() - {"epoch"}
        return outcome.performance | {name: row[name] for name in row if name in later}
    best = None
    if planning.scores_best_report(plan, trial.work):
        best = trial.best_metrics(*next(iter(plan.objectives.items())))
    if best is not None:
        return (outcome.performance or outcome.later_metrics) | best
    if outcome.performance is not None:
        return outcome.performance
    return trial.last_metrics | outcome.later_metrics


def is_scored_alike(plan: StepPlan, trial: TrialState, source: TrialState) -> bool:
    """Whether `trial` would end with the score and model of `source`, and so may reuse them.

    Equal fingerprints are not enough: `score: saved` and `score: last` hash alike, and under
    `score: best` the model of `source` may not be the one from its best report.
    """
    has_model = bool(source.weights or source.weights_dropped)
    is_best = planning.scores_best_report(plan, trial.work)
    if is_best and source.scored_epoch is not None:
        return True
    if not (has_model and (is_best or source.plan.scores_saved != trial.plan.scores_saved)):
        return True
    if not source.work.returns_metrics or source.scored_epoch not in (None, source.epoch):
        return False
    has_returned_metrics = not is_best and source.performance != source.last_metrics
    return has_returned_metrics or len(source.history) < 2 or _was_saved_at_its_end(plan, source)


def _was_saved_at_its_end(plan: StepPlan, source: TrialState) -> bool:
    """Whether the saved model is surely the last epoch's, and not an earlier, better one's."""
    saved, objective = source.checkpoint, next(iter(plan.objectives.items()), None)
    if saved is None or saved.position.epoch < source.epoch - 1:
        return False
    if any(name.startswith(MODEL) for name in saved.checksums or ()):
        return False
    return objective is None or source.best_metrics(*objective) == source.last_metrics
