"""How the layers of a desc combine: defaults, the parent, the step, the unit, sampled values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from dasktrain.errors import SettingError
from dasktrain.spec.merging import merge
from dasktrain.spec.work import KINDS, WORK_KEYS, kind_named_by

_PLAIN_KEYS = {key for kind in KINDS if not kind.has_components for key in kind.own_keys()}


def add_layer(desc: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """`desc` under a stronger layer."""
    kind = kind_named_by(layer)
    dropped = set(WORK_KEYS) - set(kind.own_keys()) if kind else set()
    merged = {key: value for key, value in desc.items() if key not in dropped}
    for key, value in layer.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, plain=key in _PLAIN_KEYS)
    return merged


def add_sampled(desc: Mapping[str, Any], hps: Mapping[str, Any]) -> dict[str, Any]:
    """`desc` with the values that a search chose. A sampled `None` is a value in `params`."""
    merged = copy.deepcopy(dict(desc))
    for key in sorted(hps, key=lambda key: key.count(".")):  # a whole before its parts
        *above, last = parts = key.split(".")
        plain = parts[0] in _PLAIN_KEYS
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
