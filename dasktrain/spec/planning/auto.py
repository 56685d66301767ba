"""What `sampler: auto` and `pruner: auto` stand for. docs/search-quality.md has the evidence.

A run stores the settled value, so a change here reaches only new runs.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.algorithms import MOST_EPOCHS_OF_A_SHORT_TRIAL, AshaSettings
from dasktrain.spec.work import Work

AUTO = "auto"


class Settled(TypedDict):
    """What one `auto` has become. A run stores it."""

    step: str
    key: str
    given: dict[str, Any]
    """What the value was chosen for. If an update changes that, it is settled anew.

    An older release went by fewer keys, and only those count for a value that it settled.
    """
    value: dict[str, Any]


def settled(
    data: dict[str, Any], plans: Mapping[str, StepPlan], earlier: Sequence[Settled] = ()
) -> tuple[dict[str, Any], list[Settled]]:
    """The valid pipeline `data` with a value for each `auto`, and a list of those.

    `earlier` are the values that the run has already, which hold whatever this release prefers.
    """
    found: list[Settled] = []

    def settle(plan: StepPlan, key: str, best: Any, **given: Any) -> dict[str, Any]:
        of_key = (e for e in earlier if (e["step"], e["key"]) == (plan.name, key))
        same = (e for e in of_key if e["given"].items() <= given.items())
        new = Settled(step=plan.name, key=key, given=given, value=best(**given))
        found.append(next(same, new))
        return dict(found[-1]["value"])

    steps = []
    for written, plan in zip(data["steps"], plans.values(), strict=True):
        step, pauses = dict(written), plan.rungs.pause
        if plan.step.pruner and plan.step.pruner.type == AUTO:
            can_pause = all(work.can_checkpoint for work in plan.works)
            rungs = best_rungs(plan.works)
            step["pruner"] = settle(plan, "pruner", best_pruner, can_pause=can_pause, rungs=rungs)
            pauses = step["pruner"].get("pause", False)
        if plan.sampler.type == AUTO:
            count = len(plan.objectives)
            step["sampler"] = settle(plan, "sampler", best_sampler, pauses=pauses, objectives=count)
        steps.append(step)
    return data | {"steps": steps}, found


def describe_settled(choice: Settled) -> str:
    value = json.dumps(choice["value"]).replace('"', "")
    return f"{choice['step']}: {choice['key']}: auto is {value}"


def best_rungs(works: Sequence[Work]) -> dict[str, Any]:
    """ASHA's arguments for trials that state their epochs, or else show them only by running."""
    if any(work.epochs is None for work in works):
        return {"adaptive": True}
    epochs = min(1 if work.may_end_early else work.epochs or 1 for work in works)
    rung = 1
    while rung * MOST_EPOCHS_OF_A_SHORT_TRIAL < epochs:
        rung *= AshaSettings().reduction_factor
    return {"first_rung": rung} if rung > 1 else {}


def best_pruner(*, can_pause: bool, rungs: dict[str, Any]) -> dict[str, Any]:
    return ({"type": "asha", "pause": True} if can_pause else {"type": "asha"}) | rungs


def best_sampler(*, pauses: bool, objectives: int) -> dict[str, Any]:
    if objectives > 1:
        return {"type": "tpe"}
    # Most values of a search that pauses are from one epoch, and too rough to refine a point by.
    return {"type": "gp", "refine": False} if pauses else {"type": "gp"}
