"""How the layers of a desc combine."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from dasktrain.errors import SettingError

TRAINER_KEYS = ("model", "data", "trainer")
FUNCTION_KEYS = ("function", "params")
DESC_KEYS = (*TRAINER_KEYS, *FUNCTION_KEYS, "seed", "data_seed")


def merge(weak: Any, strong: Any, *, plain: bool = False, sampled: bool = False) -> Any:
    """Mappings merge, anything else replaces, and `None` unsets. The result shares nothing.

    Unless the data is `plain`, a mapping with a `type` is a component: another type drops the
    weaker arguments, except where that type was `sampled`.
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


def add_layer(desc: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """`desc` under a stronger layer."""
    dropped: tuple[str, ...] = ()
    if layer.get("function") is not None:
        dropped = TRAINER_KEYS
    elif any(layer.get(key) is not None for key in TRAINER_KEYS):
        dropped = FUNCTION_KEYS
    merged = {key: value for key, value in desc.items() if key not in dropped}
    for key, value in layer.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, plain=key in FUNCTION_KEYS)
    return merged


def add_sampled(desc: Mapping[str, Any], hps: Mapping[str, Any]) -> dict[str, Any]:
    """`desc` with the values that a search chose. A sampled `None` is a value in `params`."""
    merged = copy.deepcopy(dict(desc))
    for key in sorted(hps, key=lambda key: key.count(".")):  # a whole before its parts
        *above, last = parts = key.split(".")
        plain = parts[0] in FUNCTION_KEYS
        holder: Any = merged
        for part in above:
            slot, below = _slot(holder, part, key)
            if below is None or (isinstance(below, str) and not plain):
                below = holder[slot] = {} if below is None else {"type": below}
            holder = below
        slot, weak = _slot(holder, last, key)
        if hps[key] is None and not plain and isinstance(holder, dict):
            holder.pop(slot, None)
        else:
            holder[slot] = merge(weak, hps[key], plain=plain, sampled=True)
    return merged


def _slot(holder: Any, part: str, key: str) -> tuple[Any, Any]:
    if isinstance(holder, dict):
        return part, holder.get(part)
    if isinstance(holder, list) and part.isdigit() and int(part) < len(holder):
        return int(part), holder[int(part)]
    raise SettingError(key, f'{holder!r:.40} has no part "{part}"; search the whole value instead')
