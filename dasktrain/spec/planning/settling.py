"""Settling `sampler: auto` and `pruner: auto`, so that a run never changes its method."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from dasktrain.spec.planning.auto import AUTO, best_pruner, best_rungs, best_sampler
from dasktrain.spec.planning.plan import StepPlan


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
            works = [example.work for example in plan.examples]
            can_pause, rungs = all(work.can_checkpoint for work in works), best_rungs(works)
            step["pruner"] = settle(plan, "pruner", _pruner, can_pause=can_pause, rungs=rungs)
            pauses = step["pruner"].get("pause", False)
        if plan.sampler.type == AUTO:
            count = len(plan.objectives)
            step["sampler"] = settle(plan, "sampler", best_sampler, pauses=pauses, objectives=count)
        steps.append(step)
    return data | {"steps": steps}, found


def _pruner(*, can_pause: bool, rungs: dict[str, Any]) -> dict[str, Any]:
    return best_pruner(can_pause=can_pause) | rungs


def describe_settled(choice: Settled) -> str:
    value = json.dumps(choice["value"]).replace('"', "")
    return f"{choice['step']}: {choice['key']}: auto is {value}"
