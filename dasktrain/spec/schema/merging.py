"""How a stronger value of a setting combines with a weaker one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from dasktrain.spec.schema.command_line import flattened


def merge(weak: Any, strong: Any, *, plain: bool = False, sampled: bool = False) -> Any:
    """Mappings merge, anything else replaces, and `None` unsets. The result is a deep copy.

    Unless the data is `plain`, a mapping with a `type` is a component. If `strong` changes the
    type, the arguments in `weak` are dropped, except when a search has `sampled` the new type.
    """
    if not plain and isinstance(strong, str) and isinstance(weak, Mapping) and "type" in weak:
        strong = {"type": strong}
    if not isinstance(strong, Mapping):
        return copy.deepcopy(strong)
    if not plain and isinstance(weak, str):
        weak = {"type": weak}
    if not isinstance(weak, Mapping):
        weak = {}
    retyped = "type" in weak and strong.get("type", weak["type"]) != weak["type"]
    merged = {} if retyped and not (plain or sampled) else copy.deepcopy(dict(weak))
    for key, value in strong.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, plain=plain, sampled=sampled)
    return merged


def merge_overrides(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """Merge params for Hydra, where `model=small` chooses a group and `model.lr=0.1` sets its key.

    Text and a mapping under one name are therefore both kept, the mapping as dotted keys.
    """
    merged = copy.deepcopy(dict(weak))
    for key, value in strong.items():
        old = merged.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            merged[key] = merge_overrides(old, value)
        elif isinstance(old, str) and isinstance(value, Mapping) and value:
            merged = merge(merged, dict(flattened(value, f"{key}.")), plain=True)
        elif isinstance(old, Mapping) and isinstance(value, str):
            merged |= {key: value, **dict(flattened(old, f"{key}."))}
        else:
            merged = merge(merged, {key: value}, plain=True)
    return merged
