"""Trainer defaults that are stored with a run, so that a new release never changes them midway."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

from dasktrain.spec.schema.data import DATA_TYPES, Stratify
from dasktrain.spec.schema.settings import Settings

_TEXT_FILE = re.compile(r".*\.(csv|tsv|txt|gz|bz2|xz)", re.IGNORECASE)


class TrainerDefaults(Settings):
    """The top-level key `trainer_defaults`.

    Each field's default here is the old behaviour, which applies to runs that were stored without
    the key. New runs store `FOR_NEW_RUNS`.
    """

    stratify: Stratify = False
    f1_class: Literal["rarer", "second"] = "second"
    drop_ids: bool = False
    expand_lists: bool = False

    def filled_in(
        self, desc: dict[str, Any], *, keeps_rows: bool, has_folds: bool
    ) -> dict[str, Any]:
        """A copy of a trainer trial's unvalidated `desc`, with the relevant defaults added.

        `keeps_rows` leaves the data settings alone, for a trial that must use its parent's split.
        """
        data, trainer = desc.get("data"), desc.get("trainer")
        if not isinstance(trainer, Mapping):
            return desc
        metrics = _types_in(trainer.get("metrics"))
        keys = {"trainer": ["f1_class"] if "f1" in metrics else [], "data": []}
        if not keeps_rows:
            is_builtin = isinstance(data, Mapping) and type_of(data) in DATA_TYPES
            # The user's data often has its own val. A key without effect would still change the
            # fingerprint, so it is added only if rows are held out, or a score depends on it.
            matters = has_folds or "val_split" in trainer or metrics & {"f1", "balanced_accuracy"}
            if (is_builtin or matters) and trainer.get("stratify") is not False:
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


def _types_in(metrics: Any) -> set[str]:
    if isinstance(metrics, Mapping) and "type" not in metrics:
        metrics = list(metrics.values())
    return set(map(type_of, metrics if isinstance(metrics, list) else [metrics]))
