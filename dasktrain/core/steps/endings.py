"""The event that ends a trial, and the report that its record is scored by."""

from __future__ import annotations

import dataclasses
import math

from dasktrain.core import planning
from dasktrain.core.cause import cause
from dasktrain.core.state import events
from dasktrain.core.state.events import Metrics, Status
from dasktrain.core.state.trial_state import TrialState
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.pipeline import MeanOfLast
from dasktrain.spec.planning.plan import StepPlan

MAX_LOST_NODES = 10
"""A trial fails after losing this many nodes with no new checkpoint, since it may crash them."""


def ending(
    plan: StepPlan,
    trial: TrialState,
    now: float,
    status: Status,
    message: str | None = None,
    performance: Metrics | None = None,
) -> events.TrialEnded:
    """A `TrialEnded` for `trial`. By default `performance` is computed from its reports so far."""
    if performance is None:
        performance = performance_of(plan, trial, Outcome())
    return events.TrialEnded(
        **trial.ids, time=now, status=status, performance=performance, message=message
    )


def ending_of(plan: StepPlan, trial: TrialState, outcome: Outcome, now: float) -> events.TrialEnded:
    """The event that ends a trial whose work has returned or raised."""
    metrics = performance_of(plan, trial, outcome)
    missing = [metric for metric in plan.objectives if metric not in metrics]
    if trial.pruned_by:
        event = ending(plan, trial, now, "pruned")
    elif outcome.error is not None:
        event = ending(plan, trial, now, "error", outcome.error)
    elif missing:
        seen = ", ".join(sorted(metrics)) or "none (return them, or use trial.report)"
        detail = outcome.where_it_looked or f"the metrics seen are: {seen}"
        problem = f'the objective "{missing[0]}" is missing; {detail}'
        event = ending(plan, trial, now, "error", problem, metrics)
        event = dataclasses.replace(event, lacks_objective=True)
    else:
        not_finite = [m for m in plan.objectives if not math.isfinite(metrics[m])]
        note = next((f"{m} is {metrics[m]}, so it cannot be kept" for m in not_finite), None)
        event = ending(plan, trial, now, "finished", note, metrics)
    # Under `allow_failures` the last files are the trial's result, and so take its folder.
    is_final = event.lacks_objective or plan.step.allow_failures
    if event.status == "error" and not is_final and trial.checkpoint and not trial.retraining:
        return dataclasses.replace(event, beside_checkpoint=True)
    return dataclasses.replace(
        event,
        weights=outcome.weights,
        seeds_itself=outcome.seeds_itself,
        scored_epoch=outcome.scored_epoch,
    )


def ending_after_loss(
    plan: StepPlan, trial: TrialState, loss: events.Loss, message: str, now: float
) -> events.TrialEnded | None:
    """The event that ends a trial whose attempt was lost, or `None` if it gets another attempt."""
    if trial.pruned_by:
        return ending(plan, trial, now, "pruned")
    if loss == "process" and trial.deaths >= plan.step.retries:
        tries = f" (tried {trial.deaths + 1} times)" if trial.deaths else ""
        return ending(plan, trial, now, "error", message + tries)
    if loss == "node" and trial.lost_nodes + 1 >= MAX_LOST_NODES:
        problem = f"lost {MAX_LOST_NODES} nodes in a row with no new checkpoint; last: {message}"
        return ending(plan, trial, now, "error", problem)
    return None


def stop_by_request(trial: TrialState, now: float) -> events.TrialEnded:
    """The event that ends one trial for `dasktrain stop`."""
    return events.TrialEnded(
        number=trial.number,
        time=now,
        status="stopped",
        performance=trial.last_metrics,
        message="stopped by `dasktrain stop`",
        by_request=True,
    )


def has_timed_out(plan: StepPlan, trial: TrialState, now: float) -> bool:
    return now - trial.attempts[-1].start >= (plan.step.timeout or math.inf)


def may_have_failed_by_resuming(
    plan: StepPlan, trial: TrialState, outcome: Outcome, now: float
) -> bool:
    """Whether a trial may have failed by resuming with no epoch left, so that a restart helps."""
    has_failed = bool(outcome.error) and not outcome.missing_module
    # A restart after a pause is cheap. A long training restarts only on the error that is typical
    # of a loop which had nothing left to do.
    is_unbound = cause(outcome.error).startswith(("UnboundLocalError", "NameError"))
    is_suspect = trial.is_at_last_pause or (trial.is_as_resumed and is_unbound)
    is_resumed = is_suspect and trial.checkpoint is not None
    may_have_been_complete = is_resumed and not trial.work.marks_last_report
    return has_failed and may_have_been_complete and not has_timed_out(plan, trial, now)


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
