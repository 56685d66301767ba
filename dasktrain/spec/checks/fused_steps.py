"""What `trainer.fuse` means for a step's other keys."""

from __future__ import annotations

import math

from dasktrain.spec.planning.limits import Problems
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.fusing import WAY, shapes_the_group


def groups_in_space(plan: StepPlan) -> int:
    """How many groups the trials of a search can fall into, at most."""
    shaping = (domain for key, domain in plan.domains.items() if shapes_the_group(key))
    return math.prod(1 if each.is_continuous else len(each.values) for each in shaping)


def step_problems(plan: StepPlan) -> Problems:
    """The keys of a step with fused trials that need a trial to have its slot to itself."""
    step, resources = plan.step, plan.step.resources
    alone = f"cannot be fused, since fused trials share one process on one device; {WAY}"
    if step.timeout:
        yield ("timeout",), alone
    is_large = resources.gpus != "auto" and resources.gpus > 1
    asked = {
        "fresh_process": resources.fresh_process,
        "nodes": resources.nodes > 1,
        "gpus": is_large,
    }
    yield from ((("resources", key), alone) for key, is_asked in asked.items() if is_asked)
    for position, unit in enumerate(step.units or ()):
        if unit.lane is not None:
            yield ("units", position, "lane"), f"cannot be fused: a lane runs in turn; {WAY}"
    for key, domain in step.space.items():
        if domain.is_continuous and shapes_the_group(key):
            problem = "must be equal in trials that are fused, and no two would be"
            yield (
                ("space", key),
                f"{problem}; give a choice of few values, or set trainer.fuse to 1",
            )
