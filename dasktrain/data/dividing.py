"""Which rows of built-in data are for training, validation and the test."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from dasktrain.data.folds import Fold, hold_out_groups, hold_out_rows
from dasktrain.errors import InputError
from dasktrain.seeds import derive_seed
from dasktrain.spec.schema.data import BuiltinData, Stratify


class Rows(NamedTuple):
    """What dividing goes by: each row's class and group, where the rows have those."""

    size: int
    labels: Sequence[Hashable] | None
    groups: Sequence[Hashable] | None

    def select(self, rows: Sequence[int]) -> Rows:
        labels, groups = (each and [each[row] for row in rows] for each in self[1:])
        return Rows(len(rows), labels, groups)


def divide(
    every: Rows,
    settings: BuiltinData,
    val: Fold | float | None,
    data_seed: int,
    *,
    stratify_val: Stratify,
) -> dict[str, list[int]]:
    """The rows of `settings.path` by split. `val` is a fold, or a share of what `test` leaves."""
    rows = {"train": list(range(every.size))}
    for name, how in (("test", settings.test_split), ("val", val)):
        if not how:
            continue
        if len(train := rows["train"]) < 2:
            raise InputError(f"{settings.path} has too few rows to take {name} from")
        size, labels, groups = every.select(train)
        asked = (settings.stratify, name == "val" and stratify_val)
        stratify: Stratify = True in asked or ("auto" if "auto" in asked else False)
        if isinstance(how, Fold) and how.stratify is not None:
            stratify = how.stratify
        elif isinstance(how, Fold):
            how, stratify = how._replace(stratify=bool(stratify)), stratify or "auto"
        if stratify is True and labels is None:
            raise InputError(
                f"stratify needs classes, and the target of {settings.path} is a number"
            )
        labels = labels if stratify else None
        if isinstance(how, Fold):
            remaining, held_out = how.divide(size, data_seed, labels, groups)
        elif groups:
            remaining, held_out = hold_out_groups(groups, labels, how, derive_seed(data_seed, name))
        else:
            remaining, held_out = hold_out_rows(size, labels, how, data_seed, name, stratify)
        rows |= {"train": [train[i] for i in remaining], name: [train[i] for i in held_out]}
    return rows
