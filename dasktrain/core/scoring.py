"""Which of a trial's reports its record is scored by."""

from __future__ import annotations

from dasktrain.core import planning
from dasktrain.core.events import Metrics
from dasktrain.core.trial_state import TrialState
from dasktrain.protocol.wire import Outcome
from dasktrain.spec.plan import StepPlan


def performance_of(plan: StepPlan, trial: TrialState, outcome: Outcome) -> Metrics:
    if outcome.scored_epoch is not None and outcome.performance is not None:
        return outcome.performance
    best = None
    if planning.scores_best_report(plan, trial.work):
        best = trial.best_metrics(*next(iter(plan.objectives.items())))
    if best is not None:
        return (outcome.performance or outcome.later_metrics) | best
    if outcome.performance is not None:
        return outcome.performance
    return trial.last_metrics | outcome.later_metrics
