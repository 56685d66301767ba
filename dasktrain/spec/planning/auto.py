"""Resolving `sampler: auto` and `pruner: auto` to concrete algorithms.

A run stores the resolved values, so that it never changes its method, and a change here affects
only new runs. benchmarks/search_quality measures the choices.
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
    """The algorithm that one `auto` was resolved to, as a run stores it."""

    step: str
    key: str
    given: dict[str, Any]
    """The facts about the step that decided `value`. An update that changes one resolves it again.

    Older releases stored fewer facts, and only the stored ones are compared.
    """
    value: dict[str, Any]


def settled(
    data: dict[str, Any], plans: Mapping[str, StepPlan], earlier: Sequence[Settled] = ()
) -> tuple[dict[str, Any], list[Settled]]:
    """Replace each `auto` in the valid pipeline `data`. Returns the new data and the choices made.

    `earlier` holds the run's stored choices, which take precedence over this release's.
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
    """The ASHA arguments for `pruner: auto`. Rungs are adaptive if the epoch count is unknown."""
    if any(work.epochs is None for work in works):
        return {"adaptive": True}
    epochs = min(1 if work.may_end_early else work.epochs or 1 for work in works)
    rung = 1
    while rung * MOST_EPOCHS_OF_A_SHORT_TRIAL < epochs:
        rung *= AshaSettings().reduction_factor
    return {"first_rung": rung} if rung > 1 else {}


def best_pruner(*, can_pause: bool, rungs: dict[str, Any]) -> dict[str, Any]:
    return {"type": "asha"} | ({"pause": True} if can_pause else {}) | rungs | {"timed": True}


def best_sampler(*, pauses: bool, objectives: int) -> dict[str, Any]:
    if objectives > 1:
        return {"type": "tpe"}
    # With pausing, most scores come from one epoch, and are too noisy for a local refinement.
    return {"type": "gp", "refine": False} if pauses else {"type": "gp"}
