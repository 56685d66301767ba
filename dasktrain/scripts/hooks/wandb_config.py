"""Putting the params into `wandb.config` in every mode, and noting whether the script reads it."""

from __future__ import annotations

import sys

from ...isolation.patches.patching import wrap
from . import handover as notes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_WRITERS = ("update", "setdefaults", "__setitem__", "__setattr__")


class WandbConfig:
    def __init__(self, handover: notes.Handover) -> None:
        self._handover, self._params = handover, handover.wandb or {}

    def patch(self, wandb: Any) -> None:
        def init(original: Any, *args: Any, **keywords: Any) -> Any:
            run = original(*args, **keywords)
            given = keywords.get("config")
            self._lock(run.config, wandb.helper.parse_config(given) if given else {})
            self._watch(type(run.config))
            return run

        wrap(wandb, "init", init)

    def _lock(self, config: Any, defaults: dict[str, Any]) -> None:
        """Lock the params, since a disabled run lets a script overwrite them or lose defaults."""
        import copy

        if not hasattr(config, "merge_locked"):
            self._handover.refuse("args: wandb needs a newer wandb; upgrade it")
        params = copy.deepcopy(self._params)
        params.update({key: value for key, value in _leaves(params) if key in defaults})
        nested = {key: defaults[key] for key in params if isinstance(defaults.get(key), dict)}
        for values in (copy.deepcopy(nested), params):
            config.merge_locked(values, user="sweep", _allow_val_change=True)

    def _watch(self, kind: Any) -> None:
        """Note reads of the config by watching `_items`, which every accessor uses."""
        handover = self._handover

        def get(config: Any, name: str) -> Any:
            if name == "_items" and not handover.has_noted(notes.FACT, notes.READ_WANDB):
                frame, method = sys._getframe(1), ""
                while frame.f_back and frame.f_globals.get("__name__") == kind.__module__:
                    frame, method = frame.f_back, frame.f_code.co_name
                caller = frame.f_globals.get("__name__", "")
                is_from_script = not caller.startswith("wandb.") and caller != __name__
                is_a_copy = frame.f_code.co_name == "config_static"
                if (is_from_script and method not in _WRITERS) or is_a_copy:
                    handover.note(notes.FACT, notes.READ_WANDB)
            return object.__getattribute__(config, name)

        kind.__getattribute__ = get


def _leaves(params: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Nested params by dotted name, for a script whose defaults have dotted keys."""
    for key, value in params.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value
