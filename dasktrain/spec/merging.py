"""How a stronger value of a setting combines with a weaker one."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any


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
