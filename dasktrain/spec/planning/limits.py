"""Limits on a plan's size, checked arithmetically before any trial is created."""

from __future__ import annotations

from dasktrain.spec.plain import canonical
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
        what = "choices"
        variants = 1 + sum(
            len(domain.choice or (domain.low, domain.high)) for domain in plan.domains.values()
        )
    else:
        what = "units, times its parents' choices and units,"
        inherited = sum(len(parent.examples) for parent in plan.parent_steps) or len(plan.folder)
        variants = max(1, inherited) * len(step.units or (None,))
        if problem := too_many_trials(plan.expected_parents, plan):
            yield ("repeats",) if step.repeats > 1 else (), problem
            return
        trials = plan.expected_parents * plan.children_per_parent * (len(plan.parts) or 1)
    if variants > MAX_VARIANTS:
        yield (), f"its {what} make {variants:,} variants; the limit is {MAX_VARIANTS:,}"
    elif (size := max(trials, variants) * _desc_bytes(plan)) > MAX_SETTINGS_BYTES:
        limit = f"the limit is {MAX_SETTINGS_BYTES // 10**6} MB. Put large ones in files"
        yield (), f"its trials' settings take {size // 10**6:,} MB; {limit}"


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
