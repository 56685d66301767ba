"""`type: csv`: numeric columns are standardised, and categorical ones are one-hot encoded."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dasktrain.errors import InputError
from dasktrain.spec.data import CsvData
from dasktrain.training.data.builtin.dates import cycles_in, on_circles, read_days
from dasktrain.training.data.builtin.numbers import Numbers
from dasktrain.training.data.builtin.source import DataSource, Learned
from dasktrain.training.data.builtin.table import Table, missing_of, plain_name

_MAX_CATEGORIES = 200
_EMPTY_TO_PANDAS = {"none", "-nan", "#na", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
_BAD_NUMBER_ADVICE = "list the column under data.categorical or data.ignore"


class Tabular(DataSource[CsvData]):
    preprocessing_keys = ("ignore", "categorical", "dates")

    def read(self, path: str) -> Table:
        return self.read_table(path, [self.settings.target])

    def new_rows(self, rows: Any, learned: Learned) -> Table:
        if isinstance(rows, (str, os.PathLike)):
            return self.read_table(rows, [column["name"] for column in learned["columns"]])
        is_frame = hasattr(rows, "to_dict")
        if is_frame:
            rows = rows.to_dict("records")
        if isinstance(rows, Mapping) or not all(isinstance(row, Mapping) for row in rows):
            raise InputError("rows must be the path of a table, a DataFrame or a list of dicts")
        named = [{plain_name(str(key)): cell for key, cell in row.items()} for row in rows]
        names = {name for row in named for name in row}
        mark = self.settings.decimal or "."
        columns = {name: [_as_cell(row.get(name), mark) for row in named] for name in names}
        lines, missing = list(range(1, len(named) + 1)), missing_of(self.settings.missing)
        table = Table("rows", columns, lines, missing=missing)
        for column in learned["columns"] if is_frame else ():
            _warn_if_altered(column, table)
        return table

    def new_pieces(
        self, path: str, learned: Sequence[Learned], size: int, kept: Sequence[str]
    ) -> Iterator[Table]:
        wanted = dict.fromkeys(column["name"] for each in learned for column in each["columns"])
        return self.read_pieces(path, list(wanted), size, kept)

    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]:
        settings, numbers = self.settings, Numbers(table, self.settings.decimal)
        for name in (*settings.ignore, *settings.categorical, *settings.date_formats):
            table.column(name)
        left_out = {plain_name(name) for name in (settings.target, *settings.ignore)}
        categorical = {plain_name(name) for name in settings.categorical}
        if both := left_out & categorical:
            raise InputError(f'data.categorical: "{min(both)}" is the target, or is ignored')
        left_out |= {plain_name(settings.group)} - categorical if settings.group else set()
        dates = {plain_name(name): form for name, form in settings.date_formats.items()}
        if both := (left_out | categorical) & dates.keys():
            raise InputError(f'data.dates: "{min(both)}" has another role already')
        columns: list[dict[str, Any]] = []
        unused = []
        for name, cells in table.columns.items():
            if name in left_out:
                continue
            column: dict[str, Any] | None
            if name in dates:
                days = read_days(table, name, dates[name])[train]
                if column := _numeric_stats(days := days[~np.isnan(days)], len(train)):
                    column |= {"format": dates[name], "cycles": cycles_in(days)}
            elif name in categorical or not numbers.is_numeric(name):
                counts = Counter(_category(table, cells[row]) for row in train)
                # Drop values that occur once, such as names: the model could only memorise them.
                common = [each for each, n in counts.most_common(_MAX_CATEGORIES) if n > 1]
                column = {"categories": common} if any(common) else None
            else:
                values = numbers.read(name, _BAD_NUMBER_ADVICE)[train]
                column = _numeric_stats(values[~np.isnan(values)], len(values))
            if column:
                columns.append({"name": name, **column})
            else:
                unused.append(name)
        if not columns:
            raise InputError(f"{table.name} has no column to learn from beside the target")
        return {"columns": columns, "unused": unused}

    def encode(self, table: Table, learned: Learned) -> torch.Tensor:
        needed = [column["name"] for column in learned["columns"]]
        if missing := [name for name in needed if name not in table.columns]:
            raise InputError(
                f'{table.name} has no column "{missing[0]}"; the model needs: {", ".join(needed)}'
            )
        numbers = Numbers(table, self.settings.decimal)
        parts = []
        for column in learned["columns"]:
            if "categories" in column:
                positions = {each: index for index, each in enumerate(column["categories"])}
                cells = table.column(column["name"])
                places = {cell: positions.get(_category(table, cell), -1) for cell in set(cells)}
                found = [places[cell] for cell in cells]
                parts.append(np.equal.outer(found, np.arange(len(positions))))
                continue
            if "cycles" in column:
                values = read_days(table, column["name"], column["format"])
                parts.append(on_circles(values, column["cycles"]))
            else:
                values = numbers.read(column["name"], _BAD_NUMBER_ADVICE)
            parts.append(np.nan_to_num((values - column["mean"]) / column["std"])[:, None])
            if column["has_gaps"]:
                parts.append(np.isnan(values)[:, None])
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def describe(self, learned: Learned) -> list[str]:
        columns = learned["columns"]
        kinds = {
            "numeric columns": [c["name"] for c in columns if "mean" in c and "cycles" not in c],
            "dates": [each["name"] for each in columns if "cycles" in each],
            "categorical columns": [each["name"] for each in columns if "mean" not in each],
            "left out, as they are empty or no value repeats": learned["unused"],
        }
        return [f"{kind}: {', '.join(names):.500}" for kind, names in kinds.items() if names]


def _warn_if_altered(column: Mapping[str, Any], table: Table) -> None:
    """pandas reads the word `None` as an empty cell, and a code such as `007` as a number."""
    categories = column.get("categories", ())
    found = {_category(table, cell) for cell in table.columns.get(column["name"], ())}
    unknown = {_as_number(cell) for cell in found.difference(categories)} - {None}
    for category in categories:
        is_emptied = "" in found and category in _EMPTY_TO_PANDAS
        if category not in found and (is_emptied or _as_number(category) in unknown):
            warnings.warn(
                f'the column "{column["name"]}" has a category "{category}", which pandas may have '
                "read as something else; give predict the file's path, or read the file with "
                "dtype=str and keep_default_na=False",
                stacklevel=8,
            )
            return


def _as_number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _numeric_stats(values: Any, rows: int) -> dict[str, Any] | None:
    if not len(values):
        return None
    varies = values.min() < values.max()  # not std > 0: rounding can make that 1e-17
    std = float(values.std()) if varies else 1.0
    return {"mean": float(values.mean()), "std": std, "has_gaps": len(values) < rows}


def _category(table: Table, cell: str) -> str:
    if table.is_missing(cell):
        return ""
    whole, _, fraction = cell.replace(",", ".").partition(".")
    if whole.isdecimal() and fraction in ("0", "00"):  # pandas writes 3.0 in a column with gaps
        return whole
    return " ".join(cell.casefold().split()) if len(cell) > 1 else cell


def _as_cell(value: Any, mark: str) -> str:
    if isinstance(value, (float, np.floating)):
        # Add a zero after exactly three decimals, or the mark in 1.234 could be read as a thousands
        # separator.
        text = str(value) + "0" * (len(str(value).partition(".")[2]) == 3 and "e" not in str(value))
        return text.replace(".", mark)
    return "" if value is None else unicodedata.normalize("NFC", str(value).strip())
