"""How two pipelines differ, and which of the differences can change a result."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.plain import MISSING, same
from dasktrain.spec.plan import source_name

_FREE = {"name", "tags", "backup", "reuse", "node_timeout", "queues", "files"}
_FREE_IN_STEP = {"timeout", "retries", "concurrency", "resources", "allow_failures", "export"}


def changes(old: PipelineSpec, new: PipelineSpec) -> list[str]:
    """A line for each difference that can change a result, with the old and new values."""
    return list(_compare(_essence(old), _essence(new), ""))


def _essence(pipeline: PipelineSpec) -> dict[str, Any]:
    steps = {}
    for position, step in enumerate(pipeline.steps):
        keys = step.model_dump(exclude=_FREE_IN_STEP | {"from_", "units"}, exclude_none=True)
        keys |= step.layer | {"from": source_name(pipeline, position)}
        keys["units"] = {
            unit.name: {"position": place, "lane": unit.lane, **unit.layer}
            for place, unit in enumerate(step.units or ())
        }
        if "objectives" in step.model_fields_set:
            keys["objectives"] = _in_order(step.objectives)
        if step.type == "search":
            keys["sampler"] = keys.get("sampler", {"type": "random"})
        steps[step.name] = keys
    defaults = pipeline.defaults.layer | {"objectives": _in_order(pipeline.defaults.objectives)}
    top = pipeline.model_dump(exclude=_FREE | {"steps", "defaults"})
    return top | {"defaults": defaults, "steps": steps}


def _in_order(objectives: Any) -> list[str]:
    """The order of objectives counts, which that of a mapping's keys would not."""
    return [f"{metric}: {way}" for metric, way in (objectives or {}).items()]


def _compare(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            below = f"{key}.{name}" if key else name
            yield from _compare(old.get(name, MISSING), new.get(name, MISSING), below)
    elif not same(old, new):
        whole_step = key.startswith("steps.") and key.count(".") == 1
        if whole_step and MISSING in (old, new):
            yield f"{key}: {'added' if old is MISSING else 'removed'}"
        else:
            yield f"{key}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "(not set)" if value is MISSING else json.dumps(value, ensure_ascii=False)
