"""The target column of built-in data: classes or numbers."""

from __future__ import annotations

import itertools
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dasktrain.data.tables.numbers import NumberParser
from dasktrain.data.tables.table import Table
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import BuiltinData
from dasktrain.spec.schema.settings import suggest

COUNTS_AS_EMPTY = "counts as empty; if it is a class, set data.missing to []"
_MAX_INTEGER_CLASSES = 20
_BAD_NUMBER_ADVICE = "set data.task to classification"


def labelled(table: Table, settings: BuiltinData) -> Table:
    """The table without its unlabelled rows, which are an error unless `drop_unlabelled`."""
    cells = table.column(settings.target)
    rows = [row for row, cell in enumerate(cells) if not table.is_missing(cell)]
    if len(rows) == len(table):
        return table
    word = next((cell for cell in cells if cell and table.is_missing(cell)), None)
    hint = f'. "{word}" {COUNTS_AS_EMPTY}' if word else ""
    if not (settings.drop_unlabelled and rows):
        raise table.error(
            next(row for row, cell in enumerate(cells) if table.is_missing(cell)),
            f'the target "{settings.target}" is empty in {len(table) - len(rows)} of {len(table)} '
            f"rows, first here; fill it in, or set data.drop_unlabelled to true{hint}",
        )
    note = f"{len(table) - len(rows)} row(s) of {table.name} have no target, and are left out{hint}"
    return replace(table.select(rows), notes=(*table.notes, note))


def learn_target(
    table: Table, train: Sequence[int], settings: BuiltinData, task: str | None
) -> dict[str, Any]:
    """Decide whether the target is a class or a number, and return how to encode it.

    The result has the `classes` of the whole table, or the `mean` and `std` of the `train` rows.
    """
    numbers, column = NumberParser(table, settings.decimal), settings.target
    task = settings.task or task
    cells = table.column(column)
    if task == "classification":
        numeric = all(
            cell.lstrip("+-").replace(",", ".").replace(".", "", 1).isdecimal() for cell in cells
        )
    else:
        numeric = task == "regression" or numbers.is_numeric(column)
    if numeric:
        values = _numbers(table, settings)
        whole = bool((values == values.round()).all())
        if task == "classification" and not whole and not settings.task:
            raise InputError(
                f'{table.name}: the target "{column}" has fractions, but the loss or a metric is '
                "for classes; use mae or rmse, or set data.task to classification"
            )
        distinct = np.unique(values)
        if task == "regression" or not (task or (whole and len(distinct) <= _MAX_INTEGER_CLASSES)):
            return {"mean": float(values[train].mean()), "std": float(values[train].std()) or 1.0}
        classes: list[Any] = [int(each) if whole else float(each) for each in distinct]
    else:
        classes = sorted(set(cells), key=lambda name: (name.casefold(), name))
        for one, other in itertools.pairwise(sorted(classes, key=_spelling)):
            if _spelling(one) == _spelling(other):
                rarer = min(one, other, key=cells.count)
                problem = f"{one!r} and {other!r} are both classes; spell a class in one way"
                raise table.error(cells.index(rarer), problem)
    if len(classes) < 2:
        raise InputError(f'{table.name}: every row has the class "{classes[0]}"; two are needed')
    return {"classes": classes}


def encode_target(table: Table, settings: BuiltinData, learned: Mapping[str, Any]) -> torch.Tensor:
    if "classes" not in learned:
        return torch.from_numpy(_numbers(table, settings)).float()
    classes = learned["classes"]
    named = isinstance(classes[0], str)
    cells = table.column(settings.target) if named else _numbers(table, settings).tolist()
    positions = {name: position for position, name in enumerate(classes)}
    for row, cell in enumerate(cells):
        if cell not in positions:
            advice = suggest(cell, map(str, classes))
            raise table.error(row, f'the model was not trained on the class "{cell}"; {advice}')
    return torch.tensor([positions[cell] for cell in cells])


def _spelling(name: str) -> str:
    """A class name, normalised to reveal typos in case, spacing and trailing dots.

    Single letters keep their case.
    """
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    tidy = " ".join(visible.rstrip(".").split()) or name
    return tidy.casefold() if len(tidy) > 1 else tidy


def _numbers(table: Table, settings: BuiltinData) -> Any:
    values = NumberParser(table, settings.decimal).read(settings.target, _BAD_NUMBER_ADVICE)
    for row, value in enumerate(values):
        if math.isnan(value):
            raise table.error(row, f'the target "{settings.target}" has no number; fill it in')
    return values
