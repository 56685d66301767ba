"""The data type `csv`: numeric columns are standardised, categorical ones one-hot encoded.

A date becomes its days since 1970, and its phases of the day, week and year.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from dasktrain.data.source import DataSource, Learned, UnknownCells
from dasktrain.data.tables.numbers import BOOLEANS, NumberParser, is_id, read_lists
from dasktrain.data.tables.table import Table, missing_of, plain_name
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import CsvData

_MAX_CATEGORIES = 200
_EMPTY_TO_PANDAS = {"none", "-nan", "#na", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
_BAD_NUMBER_ADVICE = "list the column under data.categorical or data.ignore"
_NEW_NUMBER_ADVICE = "list it under data.missing to have it count as empty"
_YES_OR_NO = BOOLEANS | {"yes": 1.0, "no": 0.0}
_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}
"""The length in days of each calendar cycle."""
_ISO = re.compile(r"\d{4}-\d\d-\d\d")


class Tabular(DataSource[CsvData]):
    preprocessing_keys = ("ignore", "categorical", "dates", "drop_ids", "expand_lists")

    def read(self, path: str) -> Table:
        return self.read_table(path, [self.settings.target])

    def new_rows(self, rows: Any, learned: Learned) -> Table:
        if isinstance(rows, (str, os.PathLike)):
            return self.read_table(os.fspath(rows), [each["name"] for each in learned["columns"]])
        is_frame = hasattr(rows, "to_dict")
        if is_frame:
            rows = rows.to_dict("records")
        if isinstance(rows, Mapping) or not all(isinstance(row, Mapping) for row in rows):
            raise InputError("rows must be the path of a table, a DataFrame or a list of dicts")
        named = [{plain_name(str(key)): cell for key, cell in row.items()} for row in rows]
        names = {name for row in named for name in row}
        mark = self.settings.decimal or "."
        of_lists = names & {each["name"] for each in learned["columns"] if "width" in each}
        columns = {
            name: ["" if name in of_lists else _as_cell(row.get(name), mark) for row in named]
            for name in names
        }
        lines, missing = list(range(1, len(named) + 1)), missing_of(self.settings.missing)
        lists = {
            name: [row[name] if np.ndim(row.get(name, 0)) else None for row in named]
            for name in of_lists
        }
        table = Table("rows", columns, lines, missing=missing, lists=lists)
        for column in learned["columns"] if is_frame else ():
            _warn_if_altered(column, table)
        return table

    def new_chunks(
        self, path: str, learned: Sequence[Learned], size: int, kept: Sequence[str]
    ) -> Iterator[Table]:
        wanted = dict.fromkeys(column["name"] for each in learned for column in each["columns"])
        return self.read_chunks(path, list(wanted), size, kept)

    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]:
        settings, numbers = self.settings, NumberParser(table, self.settings.decimal)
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
        unused, ids = [], []
        is_only_input = len(table.columns.keys() - left_out) == 1
        for name, cells in table.columns.items():
            if name in left_out:
                continue
            column: dict[str, Any] | None
            if name in dates:
                days = _read_days(table, name, dates[name])[train]
                if column := _numeric_stats(days):
                    column |= {"format": dates[name], "cycles": _cycles_in(days[~np.isnan(days)])}
            elif name in table.lists:
                column = _list_stats(read_lists(table, name, None)[train])
            elif name in categorical or not numbers.is_numeric(name):
                counts = Counter(_category(table, cells[row]) for row in train)
                # Drop values that occur once, such as names: the model could only memorise them.
                common = [each for each, n in counts.most_common(_MAX_CATEGORIES) if n > 1]
                column = {"categories": common} if any(common) else None
                rare = counts.keys() - {"", *common}
                if column and rare:
                    column["rare"] = sum(counts[each] for each in rare) / (len(train) - counts[""])
            else:
                values = numbers.read(name, _BAD_NUMBER_ADVICE)
                if settings.drop_ids and is_id(name, values, is_only_input=is_only_input):
                    ids.append(name)
                    continue
                column = _numeric_stats(values[train])
            if column:
                columns.append({"name": name, **column})
            else:
                unused.append(name)
        if not columns:
            fix = (
                f' and the id "{ids[0]}"; if it is no id, set data.drop_ids to false' if ids else ""
            )
            raise InputError(f"{table.name} has no column to learn from beside the target{fix}")
        return {"columns": columns, "unused": unused, **({"ids": ids} if ids else {})}

    def encode(self, table: Table, learned: Learned) -> torch.Tensor:
        needed = [column["name"] for column in learned["columns"]]
        if missing := [name for name in needed if name not in table.columns]:
            raise InputError(
                f'{table.name} has no column "{missing[0]}"; the model needs: {", ".join(needed)}'
            )
        parts, numbers = [], NumberParser(table, self.settings.decimal)
        for column in learned["columns"]:
            if "categories" in column:
                cells = table.column(column["name"])
                indices = _category_indices(table, set(cells), column["categories"])
                found = [indices[cell] for cell in cells]
                parts.append(np.equal.outer(found, np.arange(len(column["categories"]))))
                continue
            values = self._values(table, column, numbers)
            if "cycles" in column:
                parts.append(_on_circles(values[:, 0], column["cycles"]))
            parts.append(np.nan_to_num((values - column["mean"]) / column["std"]))
            if column["has_gaps"]:
                parts.append(np.isnan(values).any(axis=1, keepdims=True))
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))

    def count_unknown(
        self, table: Table, learned: Learned, counts: dict[str, UnknownCells]
    ) -> None:
        numbers = NumberParser(table, self.settings.decimal)
        for column in learned["columns"]:
            name, categories = column["name"], column.get("categories", [])
            own = counts.setdefault(name, UnknownCells(name, categories, column.get("rare", 0)))
            own.rows += len(table)
            if not categories:
                gaps = np.isnan(self._values(table, column, numbers)).any(axis=1)
                own.empty += 0 if column["has_gaps"] else int(gaps.sum())
                continue
            cells = Counter(table.column(name))
            for cell, index in _category_indices(table, cells, categories).items():
                if table.is_missing(cell):
                    own.empty += cells[cell] if index < 0 else 0
                    continue
                own.filled += cells[cell]
                if index < 0:
                    own.unknown, own.example = own.unknown + cells[cell], own.example or cell

    def _values(self, table: Table, column: Mapping[str, Any], numbers: NumberParser) -> Any:
        """A numeric, date or list column as a matrix with one row per table row."""
        name = column["name"]
        if "width" in column:
            return read_lists(table, name, column["width"])
        if "cycles" in column:
            forms = {plain_name(key): form for key, form in self.settings.date_formats.items()}
            return _read_days(table, name, forms.get(name, column["format"]))[:, None]
        return numbers.read(name, _NEW_NUMBER_ADVICE)[:, None]

    def describe(self, learned: Learned) -> list[str]:
        columns = learned["columns"]
        kinds = {
            "numeric columns": [c["name"] for c in columns if "mean" in c and "cycles" not in c],
            "dates": [each["name"] for each in columns if "cycles" in each],
            "categorical columns": [each["name"] for each in columns if "mean" not in each],
            "left out as ids": learned.get("ids"),
            "left out, as they are empty or no value repeats": learned["unused"],
        }
        return [f"{kind}: {', '.join(names):.500}" for kind, names in kinds.items() if names]


def _warn_if_altered(column: Mapping[str, Any], table: Table) -> None:
    """Warn if pandas may have read one of the column's categories, such as `None`, as NaN."""
    found = {_category(table, cell) for cell in table.columns.get(column["name"], ())}
    for category in column.get("categories", ()):
        if category not in found and "" in found and category in _EMPTY_TO_PANDAS:
            warnings.warn(
                f'the column "{column["name"]}" has a category "{category}", which pandas may have '
                "read as something else; give predict the file's path, or read the file with "
                "dtype=str and keep_default_na=False",
                stacklevel=8,
            )
            return


def _category_indices(
    table: Table, cells: Iterable[str], categories: Sequence[str]
) -> dict[str, int]:
    """Map each cell to its index in `categories`, or to -1.

    A program that re-saves a table may write 3 for 03, or 1 for True. A cell that matches no
    category exactly therefore gets the category of equal value, if there is only one.
    """
    exact = {each: index for index, each in enumerate(categories)}
    alike: dict[Decimal | None, int] = {None: -1}
    for index, meaning in enumerate(map(_meaning, categories)):
        alike[meaning] = -1 if meaning in alike else index
    words = {cell: _category(table, cell) for cell in cells}
    return {
        cell: exact[word] if word in exact else alike.get(_meaning(word), -1)
        for cell, word in words.items()
    }


def _meaning(word: str) -> Decimal | None:
    if re.fullmatch(r"[-+]?\d+([.,]\d+)?", word):
        return Decimal(word.replace(",", "."))
    return Decimal(_YES_OR_NO[word]) if word in _YES_OR_NO else None


def _list_stats(values: Any) -> dict[str, Any] | None:
    each = [_numeric_stats(index) for index in values.T]
    if not any(each):
        return None
    stats = [one or {"mean": 0.0, "std": 1.0, "has_gaps": True} for one in each]
    found = {key: [one[key] for one in stats] for key in ("mean", "std")}
    return found | {"width": len(stats), "has_gaps": any(one["has_gaps"] for one in stats)}


def _numeric_stats(cells: Any) -> dict[str, Any] | None:
    if not len(values := cells[~np.isnan(cells)]):
        return None
    varies = values.min() < values.max()  # not std > 0: rounding can make that 1e-17
    std = float(values.std()) if varies else 1.0
    return {"mean": float(values.mean()), "std": std, "has_gaps": len(values) < len(cells)}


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


def _read_days(table: Table, column: str, form: str | None) -> Any:
    """A date column as days since 1970, ignoring time zones, with NaN for empty cells."""
    if (key := (plain_name(column), "date", form)) not in table.parsed:
        cells = table.column(column)
        days = {cell: _days(table, column, cell, form) for cell in dict.fromkeys(cells)}
        table.parsed[key] = np.array([days[cell] for cell in cells])
    return table.parsed[key]


def _days(table: Table, column: str, cell: str, form: str | None) -> float:
    if table.is_missing(cell) or cell == "NaT":
        return math.nan
    moment = None
    with contextlib.suppress(ValueError, re.error):  # re.error: the format repeats a field
        moment = datetime.strptime(cell, form) if form else None
    # Fall back to ISO 8601, which is unambiguous: a program that re-saves the table may write it.
    if not form or (moment is None and _ISO.match(cell) and not form.startswith("%Y-")):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(cell)
    if moment is None:
        example = "%d/%m/%Y %H:%M" if ":" in cell else "%d/%m/%Y"
        fix = f'give its format, as in data.dates: {{{column}: "{example}"}}'
        problem = f'does not fit "{form}"' if form else "is not written as 2024-12-31 23:59"
        row = table.column(column).index(cell)
        raise table.error(row, f'the date "{cell:.40}" in column "{column}" {problem}; {fix}')
    return (moment.replace(tzinfo=None) - datetime(1970, 1, 1)) / timedelta(days=1)


def _cycles_in(days: Any) -> list[str]:
    """The calendar cycles worth encoding: the dates span the cycle, and vary within it."""
    return [
        name
        for name, length in _CYCLES.items()
        if (np.ptp(days) >= length or name == "day") and np.ptp(days % length) > 1e-6
    ]


def _on_circles(days: Any, cycles: list[str]) -> Any:
    """Encode each cycle's phase as a sine and a cosine, so that 23:59 is close to 00:00."""
    angles = 2 * np.pi * days[:, None] / np.array([_CYCLES[name] for name in cycles])
    return np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)], axis=1))
