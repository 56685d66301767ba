"""A table's cells, as text by column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.schema.settings import suggest

MISSING = frozenset({"", "na", "n/a", "nan", "null", "#n/a", "<na>", "?"})


class NoRows(InputError):
    """A file has no rows. This is tolerated for a part file of a folder."""


def plain_name(name: str) -> str:
    """A column's name, normalised: case and the choice of space, `-` or `_` are ignored."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


@dataclass(frozen=True)
class Table:
    """A table's cells as strings, by column. The keys of `columns` are each a `plain_name`."""

    name: str
    columns: dict[str, list[str]]
    lines: list[int]
    """The line of the file on which each row starts."""
    sep: str = ","
    notes: tuple[str, ...] = ()
    missing: frozenset[str] = MISSING
    """The cells that count as empty, in lower case."""
    written: dict[str, list[str]] = field(default_factory=dict)
    """The verbatim cells of the columns that `predict` keeps, by their original names."""
    marks: dict[str, str] = field(default_factory=dict)
    """The decimal mark of each column where a cell is unambiguous. A file's chunks share it."""
    assumed_marks: dict[str, str] = field(default_factory=dict)
    """The decimal mark assumed for each other column, so that all chunks are parsed alike."""
    typed: frozenset[str] = frozenset()
    """The columns that the file stores as numbers, whatever `data.decimal` says."""
    lists: dict[str, list[Any]] = field(default_factory=dict)
    """The columns whose cells are lists of numbers. `columns` has only placeholders for them."""
    files: Sequence[str] = ()
    """The file of each row, if the table was joined from part files."""
    parsed: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    """A cache of parsed columns, for the next model that reads this table."""

    def __len__(self) -> int:
        return len(self.lines)

    def is_missing(self, cell: str) -> bool:
        return cell.lower() in self.missing

    def column(self, name: str) -> list[str]:
        if (cells := self.columns.get(plain_name(name))) is None:
            advice = suggest(plain_name(name), self.columns)
            raise InputError(f'{self.name} has no column "{name}"; {advice}')
        return cells

    def select(self, rows: Sequence[int]) -> Table:
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        lists = {name: [cells[row] for row in rows] for name, cells in self.lists.items()}
        lines = [self.lines[row] for row in rows]
        files = self.files and [self.files[row] for row in rows]
        return replace(self, columns=columns, lists=lists, lines=lines, files=files)

    def error(self, row: int, problem: str) -> InputError:
        return InputError(
            f"{self.files[row] if self.files else self.name}:{self.lines[row]}: {problem}"
        )


def tidy(cell: str) -> str:
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).strip()


def missing_of(listed: Sequence[str] | None) -> frozenset[str]:
    """The cell values that count as empty, given the setting `data.missing`."""
    return MISSING if listed is None else frozenset({"", *(tidy(x).lower() for x in listed)})
