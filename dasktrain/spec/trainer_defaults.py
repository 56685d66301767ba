"""The trainer's defaults that a run stores, so that correcting one never changes a run midway."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from dasktrain.spec.data import DATA_TYPES, Stratify
from dasktrain.spec.settings import Settings

_TEXT_FILE = re.compile(r".*\.(csv|tsv|txt|gz|bz2|xz)", re.IGNORECASE)


class TrainerDefaults(Settings):
    """The top-level key `trainer_defaults`. Each field's own default is what a desc means without
    the key, and so what a run has that was stored without it."""

    stratify: Stratify = False
    f1_class: Literal["rarer", "second"] = "second"
    drop_ids: bool = False
    expand_lists: bool = False

    def filled_in(self, desc: dict[str, Any], *, keeps_rows: bool) -> dict[str, Any]:
        """A trainer's `desc`, which may be invalid, with each key that it lacks and could use.

        With `keeps_rows`, the data stays as the parent read and divided it.
        """
        data, trainer = desc.get("data"), desc.get("trainer")
        if not isinstance(trainer, Mapping):
            return desc
        keys = {"trainer": ["f1_class"] if _has_f1(trainer.get("metrics")) else [], "data": []}
        if not keeps_rows:
            is_builtin = isinstance(data, Mapping) and type_of(data) in DATA_TYPES
            if trainer.get("stratify") is not False:
                keys["data" if is_builtin else "trainer"].append("stratify")
            if isinstance(data, Mapping) and type_of(data) == "csv":
                is_text = _TEXT_FILE.fullmatch(str(data.get("path")))
                keys["data"] += ["drop_ids"] if is_text else ["drop_ids", "expand_lists"]
        values = self.model_dump(exclude_defaults=True)
        for part, names in keys.items():
            if lacking := {k: values[k] for k in names if k in values and k not in desc[part]}:
                desc = desc | {part: {**desc[part], **lacking}}
        return desc


FOR_NEW_RUNS = TrainerDefaults(stratify="auto", f1_class="rarer", drop_ids=True, expand_lists=True)


def type_of(component: Any) -> str:
    return str(component.get("type") if isinstance(component, Mapping) else component)


def _has_f1(metrics: Any) -> bool:
    if isinstance(metrics, Mapping) and "type" not in metrics:
        metrics = list(metrics.values())
    return any(type_of(x) == "f1" for x in (metrics if isinstance(metrics, list) else [metrics]))
