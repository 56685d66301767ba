"""What the report says of a step's trials as a whole: the kept ones, the front and the rungs."""

from __future__ import annotations

import json
import math
from typing import Any

from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.spec.planning.plan import StepPlan

_MOST_KEPT, _MOST_DESCS = 200, 20
"""The page orders further kept trials by their scores, so that an update stays small."""


def standings(run: RunState, plan: StepPlan) -> dict[str, Any]:
    kept, trials = run.kept(plan.name), list(run.steps[plan.name].trials.values())
    # An ensemble's desc is that of its first candidate.
    described = [] if _is_ensemble(plan) else kept[:_MOST_DESCS]
    return {
        "kept": [trial.number for trial in kept[:_MOST_KEPT]],
        "keptCount": len(kept),
        "descs": [json.dumps(trial.plan.desc, indent=2) for trial in described],
        "front": _front(plan, trials) if len(plan.objectives) > 1 else [],
        "rungs": _rungs(plan, trials),
    }


def _is_ensemble(plan: StepPlan) -> bool:
    scored = plan.parent_steps if plan.step.type == "evaluate" else ()
    return plan.step.type == "ensemble" or any(map(_is_ensemble, scored))


def _front(plan: StepPlan, trials: list[TrialState]) -> list[int]:
    entries = [
        ranking.Entry(costs, trial.number, str(trial.number))
        for trial in trials
        if trial.status == "finished"
        if (costs := ranking.costs(trial.performance, plan.objectives))
    ]
    return ranking.kept(entries, "front")


def _rungs(plan: StepPlan, trials: list[TrialState]) -> list[tuple[int, int, int, float]]:
    """For each epoch at which ASHA has pruned: the trials there, its best few, and their worst."""
    if not (plan.step.pruner and plan.step.pruner.type == "asha"):
        return []
    found, is_max = [], next(iter(plan.objectives.values())) == "max"
    for epoch in sorted({trial.reached for trial in trials if trial.status == "pruned"})[
        :_MOST_KEPT
    ]:
        values = [trial.curve[epoch] for trial in trials if epoch in trial.curve]
        if best := sorted(filter(math.isfinite, values), reverse=is_max):
            best = best[: max(1, len(values) // plan.rungs.reduction_factor)]
            found.append((epoch, len(values), len(best), best[-1]))
    return found
