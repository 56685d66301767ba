"""Merging a trial's settings (its desc) from defaults, parent, step, unit and sampled values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from dasktrain.errors import SettingError
from dasktrain.spec.plain import merge
from dasktrain.spec.work import KINDS, WORK_KEYS, kind_named_by, work_of

_PLAIN_KEYS = {key for kind in KINDS if not kind.has_components for key in kind.own_keys()}


def add_layer(desc: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Override the settings in `desc` with `layer`, dropping the keys of other kinds of work."""
    kind = kind_named_by(layer)
    dropped = set(WORK_KEYS) - set(kind.own_keys()) if kind else set()
    merged = {key: value for key, value in desc.items() if key not in dropped}
    for key, value in layer.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge(merged.get(key), value, plain=key in _PLAIN_KEYS)
    weak, strong, work = desc.get("params"), layer.get("params"), work_of(merged)
    if work.has_dotted_params and isinstance(weak, Mapping) and isinstance(strong, Mapping):
        merged["params"] = work.merge_params(weak, strong)
    return merged


def add_sampled(desc: Mapping[str, Any], hps: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a trial's `desc` with the sampled hyperparameters `hps` set at their dotted keys.

    A sampled `None` unsets its key, except in `params`, where `None` is passed on as a value.
    """
    merged = copy.deepcopy(dict(desc))
    for key in sorted(hps, key=lambda key: key.count(".")):  # `model` before `model.width`
        *leading, last = parts = key.split(".")
        plain = parts[0] in _PLAIN_KEYS
        container: Any = merged
        is_argument = parts[0] == "params" and work_of(merged).has_dotted_params
        for depth, part in enumerate(leading):
            subscript, child = _key_and_value(container, part, key)
            dotted = ".".join(parts[depth:])
            if is_argument and depth and (isinstance(child, str) or dotted in container):
                last = dotted  # as in `model=small model.lr=0.1`
                break
            if child is None or (isinstance(child, str) and not plain):
                child = container[subscript] = {} if child is None else {"type": child}
            container = child
        subscript, weak = _key_and_value(container, last, key)
        is_named = isinstance(container, dict)
        if hps[key] is None and not plain and is_named:
            container.pop(subscript, None)
        elif is_argument and leading and is_named and {type(weak), type(hps[key])} == {str, dict}:
            # One is text and the other a mapping, so both may have to be kept.
            container.update(work_of(merged).merge_params(container, {last: hps[key]}))
        else:
            container[subscript] = merge(weak, hps[key], plain=plain, sampled=True)
    return merged


def _key_and_value(container: Any, part: str, key: str) -> tuple[Any, Any]:
    """The dict key or list index for one component of a dotted `key`, and the value there."""
    if isinstance(container, dict):
        return part, container.get(part)
    if isinstance(container, list) and part.isdigit() and int(part) < len(container):
        return int(part), container[int(part)]
    raise SettingError(
        key, f'{container!r:.40} has no part "{part}"; search the whole value instead'
    )
