"""Comparing two pipelines, ignoring the keys that cannot change a result."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from dasktrain.spec.plain import MISSING, same
from dasktrain.spec.planning.plan import StepPlan

_NO_EFFECT_ON_RESULTS = {
    *("secrets", "backup_seconds", "notify"),
    *("name", "tags", "backup", "track", "reuse", "node_timeout", "grace", "queues"),
    *("project", "files"),  # the files' contents are compared instead
    *("writable", "may_differ", "priority", "use_busy_gpus"),
}
_STEP_KEYS_WITHOUT_EFFECT = {
    "after",
    "timeout",
    "stall",
    "retries",
    "concurrency",
    "resources",
    "allow_failures",
    "export",
}


def changes(old: Mapping[str, StepPlan], new: Mapping[str, StepPlan]) -> list[str]:
    """Describe each pipeline change that can affect results, with the old and new values."""
    return list(differences(result_settings(old), result_settings(new)))


def result_settings(plans: Mapping[str, StepPlan]) -> dict[str, Any]:
    """The settings of a pipeline that can change a result, as nested plain data."""
    steps = {}
    for name, plan in plans.items():
        step, pipeline = plan.step, plan.pipeline
        parents = [parent.name for parent in plan.parent_steps]
        keys = step.model_dump(
            exclude=_STEP_KEYS_WITHOUT_EFFECT | {"from_", "units"}, exclude_none=True
        )
        for key, domain in step.space.items():
            keys["space"][key] |= {"was": domain.was} if domain.has_was else {}  # it may be null
        steps[name] = keys | step.layer
        steps[name] |= {
            "from": parents if len(parents) > 1 else next(iter(parents), None),
            "sampler": plan.sampler.model_dump(),
            # A list, since the order of objectives counts.
            "objectives": [
                f"{metric}: {direction}" for metric, direction in plan.objectives.items()
            ],
            "units": {
                unit.name: {"position": position, "lane": unit.lane, **unit.layer}
                for position, unit in enumerate(step.units or ())
            },
        }
    top = pipeline.model_dump(exclude=_NO_EFFECT_ON_RESULTS | {"steps", "defaults"})
    return top | {"defaults": pipeline.defaults.layer, "steps": steps}


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yield a `key: old -> new` line for each value that differs between two nested dicts."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            child_key = f"{key}.{name}" if key else name
            yield from differences(old.get(name, MISSING), new.get(name, MISSING), child_key)
    elif not same(old, new):
        whole_step = key.startswith("steps.") and key.count(".") == 1
        if whole_step and MISSING in (old, new):
            yield f"{key}: {'added' if old is MISSING else 'removed'}"
        else:
            yield f"{key}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "(not set)" if value is MISSING else json.dumps(value, ensure_ascii=False)
