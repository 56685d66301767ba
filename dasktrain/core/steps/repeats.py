"""Noticing that the repeats of a command or a function are one and the same training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan


def unused_seeds(plan: StepPlan, trainings: Iterable[TrialState]) -> str | None:
    """A message if all repeats scored the same because the work ignores its seed.

    Such code sets a seed of its own. Code that sets no seed differs from run to run, and passes.
    """
    if plan.step.repeats == 1 or plan.evaluates or not plan.objectives:
        return None
    scores, problem = defaultdict(list), "the command does not get their seeds; give it {seed}"
    for each in (each for each in trainings if each.status == "finished"):
        if each.seeds_itself:
            problem = "the function replaces their seeds with its own; seed it with trial.seed"
        elif each.work.gets_its_seed:
            return None
        setting = (str(each.plan.parent), each.plan.unit, each.plan.desc.get("fold"))
        # Accuracies may be equal by chance and timings always differ, so compare the losses too.
        names = [*plan.objectives, *(name for name in each.performance if "loss" in name.lower())]
        scores[setting].append((*map(each.performance.get, names), *each.curve.values()))
    repeated = [each for each in scores.values() if len(each) > 1]
    if not repeated or any(len(set(each)) > 1 for each in repeated):
        return None
    return f"the repeats all scored exactly the same, and {problem}, or remove repeats"
