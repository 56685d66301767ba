"""Limits on a plan's size, checked arithmetically before any trial is created."""

from __future__ import annotations

from dasktrain.spec.plain import canonical
from dasktrain.spec.planning.grid import MAX_FORBIDDEN, MAX_GRID
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.settings import Problems

MAX_PLANNED_TRIALS = 1_000_000
"""The maximum number of trials in a train or evaluate step, which plans them all at once."""
MAX_VARIANTS = 100_000
"""The maximum number of distinct trial configurations that validation checks for one step."""
MAX_SETTINGS_BYTES = 500 * 10**6
"""The maximum total size of the settings of a step's planned trials, or of its variants."""


def too_many_trials(parents: int, plan: StepPlan) -> str | None:
    units, repeats = len(plan.step.units or (None,)), plan.step.repeats
    if parents * units * repeats <= MAX_PLANNED_TRIALS:
        return None
    return (
        f"{parents:,} parent(s) x {units:,} unit(s) x {repeats:,} repeat(s) is over the limit of "
        f"{MAX_PLANNED_TRIALS:,} trials in a step; lower one, or split the step"
    )


def size_problems(plan: StepPlan) -> Problems:
    """The size limits that a step exceeds. Earlier steps must have passed this check already."""
    step, trials = plan.step, 0
    if step.type == "search":
        variants = 1 + sum(
            len(domain.choice or (domain.low, domain.high)) for domain in plan.domains.values()
        )
    else:
        inherited = sum(len(parent.examples) for parent in plan.parent_steps) or len(plan.folder)
        variants = max(1, inherited) * len(step.units or (None,))
        parents = _parents(plan)
        if problem := too_many_trials(parents, plan):
            yield ("repeats",) if step.repeats > 1 else (), problem
            return
        trials = parents * _trials_for_a_parent(plan) * (len(plan.parts) or 1)
    if variants > MAX_VARIANTS:
        what = (
            "choices" if step.type == "search" else "units, times its parents' choices and units,"
        )
        yield (), f"its {what} make {variants:,} variants; the limit is {MAX_VARIANTS:,}"
    elif (size := max(trials, variants) * _desc_bytes(plan)) > MAX_SETTINGS_BYTES:
        limit = f"the limit is {MAX_SETTINGS_BYTES // 10**6} MB"
        yield (
            (),
            f"its trials' settings take {size // 10**6:,} MB; {limit}. Put large ones in files",
        )


def grid_problems(plan: StepPlan) -> Problems:
    """The size limits that a grid search exceeds. The search space must already be valid."""
    if plan.sampler.type != "grid" or not plan.space.is_finite:
        return
    if plan.size is None:
        passed = f"the grid would skip more than {MAX_FORBIDDEN:,} forbidden points"
        yield ("forbid",), f"{passed}, which is the limit; narrow the space instead"
    elif plan.size > MAX_GRID and not plan.step.trials:
        yield ("space",), f"the grid has over {MAX_GRID:,} points; shrink it, or set trials"


def _trials_for_a_parent(plan: StepPlan) -> int:
    return len(plan.step.units or (None,)) * plan.step.repeats


def _parents(plan: StepPlan) -> int:
    """The number of parent trials that the step will have if none fails, as far as is known."""
    kept: dict[str, int] = {}
    for each in _with_ancestors(plan):
        parents = sum(kept[parent.name] for parent in each.parent_steps) or len(each.folder) or 1
        if each.step.type == "search":
            trials, keep = each.trials or 1, each.step.keep or 1
            # With a budget, a target or a pruner, a search may finish as few as one trial.
            budget = each.step.time_budget or each.step.epoch_budget
            if budget or each.step.target is not None or each.step.pruner:
                trials = 1
        else:
            trials = 1 if each.step.type == "ensemble" else parents * _trials_for_a_parent(each)
            keep = each.step.keep or "all"
        kept[each.name] = trials if isinstance(keep, str) else min(trials, keep)
    return parents


def _with_ancestors(plan: StepPlan) -> list[StepPlan]:
    found, waiting = {plan}, [plan]
    while waiting:
        new = set(waiting.pop().parent_steps) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda each: each.position)


def _desc_bytes(plan: StepPlan) -> int:
    """The approximate size of one trial's desc in this step, as JSON."""
    inherited = [len(canonical(p.examples[0].desc)) for p in plan.parent_steps if p.examples]
    units = [len(canonical(unit.layer)) for unit in plan.step.units or ()]
    return (
        max(inherited, default=len(canonical(plan.pipeline.defaults.layer)))
        + len(canonical(plan.step.layer))
        + sum(units) // max(1, len(units))
        + sum(len(key) + len(canonical(domain.low)) for key, domain in plan.domains.items())
    )
