"""Parsing a table's numbers, with a decimal point or comma, and recognising id columns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dasktrain.data.tables.table import MISSING, Table, plain_name

_NO_NUMBER = MISSING | {"none", "-", "--", "\u2013", "\u2014", "."}
BOOLEANS = {"true": 1.0, "false": 0.0}
_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_SPACES = " \u00a0\u202f\u2009'\u2019"
_DECORATED = re.compile(rf"[-+\u2212(<>~'$€£¥\s]*\d[\d.,{_SPACES}]*[-)%$€£¥\s]*")
_WITH_UNIT = re.compile(r"[-+\u2212]?\d[\d.,]*\s?([^\d\s.,]{1,8})")
_MAX_UNIT_CATEGORIES = 20
"""Up to this many distinct values with one unit, like "36 months", count as categories."""
_FEWEST_IDS = 20
"""A column with fewer distinct values is a category code and not an id, whatever its name."""
_LARGEST_ID_STEP = 10
_ID = re.compile(r"(.*[_.])?id|id[_.].*")
_ID_IF_UNIQUE = re.compile(
    r"(.*[_.])?(idx|index|key|no|nr|num|number|row|serial)\.?|.*#|unnamed:_0|.{4,}(?<!pa|ac|_b|ro)id"
)
_TIME = re.compile(r"year|day|date|week|month|hour|time|(^|_)age($|_)")


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{grouping}{_SPACES}]\d{{3}})+|\d+)"
    return re.compile(
        rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("\u2212", "-", "," + _SPACES),
    ",": str.maketrans("\u2212,", "-.", "." + _SPACES),
}


class NumberParser:
    """Reads columns as numbers. `decimal` is `data.decimal`, or `None` to detect the mark."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._no_number = _NO_NUMBER | table.missing

    def is_numeric(self, column: str) -> bool:
        """Whether most non-empty cells look like numbers. `read` then refuses the others."""
        cells = Counter(self._table.column(column))
        filled = {
            cell: count for cell, count in cells.items() if cell.lower() not in self._no_number
        }
        numeric = sum(
            count
            for cell, count in filled.items()
            if _NUMBER["."].fullmatch(cell)
            or _NUMBER[","].fullmatch(cell)
            or (_DECORATED.fullmatch(cell) and cell.count(".") < 2)  # not a date or a version
        )
        if 2 * numeric > sum(filled.values()):
            return True
        units = Counter(found[1] for cell in filled if (found := _WITH_UNIT.fullmatch(cell)))
        return max(units.values(), default=0) > max(_MAX_UNIT_CATEGORIES, len(filled) // 2)

    def read(self, column: str, advice: str) -> NDArray[np.float64]:
        """The column as floats, NaN for empty cells. `advice` ends the error for a bad cell."""
        key = (plain_name(column), self._decimal)
        if key not in self._table.parsed:
            self._table.parsed[key] = self._read(column, advice)
        values: NDArray[np.float64] = self._table.parsed[key]
        return values

    def _read(self, column: str, advice: str) -> NDArray[np.float64]:
        cells = self._table.column(column)
        distinct = dict.fromkeys(cells)
        is_typed = plain_name(column) in self._table.typed
        mark = "." if is_typed else self._decimal or self._mark_of(column, distinct)
        values = {}
        for cell in distinct:
            if cell.lower() in self._no_number or cell.lower() in BOOLEANS:
                values[cell] = BOOLEANS.get(cell.lower(), math.nan)
                continue
            fits = _NUMBER[mark].fullmatch(cell)
            values[cell] = float(cell.translate(_TO_PYTHON[mark])) if fits else math.inf
            if math.isinf(values[cell]):
                problem = f'"{cell:.40}" in column "{column}" is not a number'
                if not fits and _marks_of(cell):
                    problem += f' with the decimal mark "{mark}"'
                raise self._table.error(cells.index(cell), f"{problem}; fix it, or {advice}")
        numbers = np.array([values[cell] for cell in cells], dtype=np.float64)
        gaps = [float(each) for each in self._table.missing if _PLAIN.fullmatch(each)]
        numbers[np.isin(numbers, gaps)] = math.nan  # -999 in data.missing also matches -999.0
        return numbers

    def _mark_of(self, column: str, cells: Iterable[str]) -> str:
        """The column's decimal mark: from its own cells, else from the table's other columns."""
        name, assumed = plain_name(column), self._table.assumed_marks
        if name in assumed:
            return assumed[name]
        if certain := self._table.marks.get(name) or _unambiguous_mark(cells):
            self._table.marks[name] = certain
            return certain
        ambiguous = next(
            (cell for cell in cells if re.search("[.,]", cell) and _marks_of(cell)), ""
        )
        if not ambiguous:
            return "."
        if len(self._marks_in_table) == 1:
            return assumed.setdefault(name, next(iter(self._marks_in_table)))
        # Programs that separate cells by commas write decimal points.
        if not self._marks_in_table and "," not in ambiguous and self._table.sep == ",":
            return assumed.setdefault(name, ".")
        raise self._table.error(
            self._table.column(column).index(ambiguous),
            f'"{ambiguous}" in column "{column}" may have a decimal mark or a thousands mark; '
            'set data.decimal to "." or ","',
        )

    @cached_property
    def _marks_in_table(self) -> set[str]:
        columns = (cells for name, cells in self._table.columns.items() if self.is_numeric(name))
        own = {mark for cells in columns if (mark := _unambiguous_mark(cells))}
        return own | set(self._table.marks.values())


def read_lists(table: Table, column: str, width: int | None) -> NDArray[np.float64]:
    """A list column as a matrix, NaN for empty cells. `width` defaults to the usual length."""
    if column not in table.lists:
        raise table.error(0, f'the column "{column}" must hold lists of numbers, as Parquet can')
    cells = [None if cell is None else _flat(cell) for cell in table.lists[column]]
    sizes = Counter(len(cell) for cell in cells if cell is not None and len(cell))
    width = width or max(sizes, key=sizes.__getitem__, default=0)
    values = np.full((len(cells), width), math.nan)
    for row, cell in enumerate(cells):
        if cell is None or not len(cell):
            continue
        if len(cell) != width or np.isinf(cell).any():
            has = f"{len(cell)} numbers, not {width}" if len(cell) != width else "an infinity"
            problem = f'the list in column "{column}" has {has}'
            raise table.error(row, f"{problem}; fix it, or train with the column in data.ignore")
        values[row] = cell
    return values


def _flat(cell: Any) -> NDArray[np.float64]:
    if len(cell) and isinstance(cell[0], (list, tuple, np.ndarray)):
        return np.concatenate([_flat(each) for each in cell])
    return np.asarray(cell, dtype=np.float64)


def _marks_of(cell: str) -> list[str]:
    """The decimal marks with which `cell` parses as a number."""
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]


def _unambiguous_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that parses with only one of the two marks."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(marks := _marks_of(cell)) == 1:
            return marks[0]
    return None


def is_id(name: str, values: Any, *, is_only_input: bool) -> bool:
    """Whether a numeric column only identifies rows, and so leaks the target of a sorted file.

    An id column is named as one, or counts the rows. `values` are NaN where the cell is empty.
    """
    values = values[~np.isnan(values)]
    distinct = np.unique(values)
    if len(distinct) < _FEWEST_IDS or (distinct % 1).any():
        return False
    is_unique = len(distinct) == len(values)
    if _ID.fullmatch(name) or (is_unique and _ID_IF_UNIQUE.fullmatch(name)):
        return True
    if not is_unique or is_only_input or _TIME.search(name):
        return False
    steps = np.diff(values)
    is_in_order = (steps > 0).all() or (steps < 0).all()
    has_no_gap = np.ptp(values) == len(values) - 1
    return bool(has_no_gap or (is_in_order and np.median(abs(steps)) <= _LARGEST_ID_STEP))
