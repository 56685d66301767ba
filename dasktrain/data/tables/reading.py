"""Reading a table from a file or a folder of part files: its separator, header and rows.

Anything ambiguous is an error that names the key which settles it, never a guess.
"""

from __future__ import annotations

import csv
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from dasktrain.data.tables.files import opened, read_lines
from dasktrain.data.tables.parquet import read_parquet
from dasktrain.data.tables.table import NoRows, Table, missing_of, plain_name, tidy
from dasktrain.disk import natural_order
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import BuiltinData
from dasktrain.spec.schema.settings import suggest

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_ROWS = 100
_COUNTER = re.compile(r"[0-9a-f-]{32,}|\d+")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_NO_QUOTING = "if quotes are plain characters in this file, set data.quoting to false"
_UNNAMED = "to leave out cells under no name, set data.drop_unnamed to true"


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: str
    """The row's raw text, including line ends."""


def read_chunks(
    path: Path,
    name: str,
    wanted: Sequence[str],
    settings: BuiltinData,
    size: int | None = None,
    kept: Sequence[str] = (),
) -> Iterator[Table]:
    """Read a table, whole or in chunks of `size` rows. It must have the `wanted` columns.

    The `kept` columns are also returned verbatim. `name` is the table's name in errors.
    """

    def read_file(file: Path, its_name: str, given: dict[str, str]) -> Iterator[Table]:
        if file.exists() and not file.is_file():
            problem = "is no plain file, and a table is read more than once; save it"
            raise InputError(f"{its_name} {problem}")
        with opened(file, its_name) as stream:
            is_parquet = stream.read(5) == b"PAR1\x15"  # Parquet's magic, then a non-text byte
        if is_parquet:
            chunks = read_parquet(file, its_name, settings, size, kept)
        else:
            own = [each for each in wanted if plain_name(each) not in map(plain_name, given)]
            chunks = _Reader(file, its_name, own, settings).chunks(size, kept)
        return (_with_columns(chunk, given, [*map(plain_name, kept)]) for chunk in chunks)

    chunks = _read_parts(path, name, read_file) if path.is_dir() else read_file(path, name, {})
    if path.is_dir() and size is None:
        chunks = iter([_joined(name, list(chunks))])
    marks: dict[str, str] = {}
    assumed: dict[str, str] = {}
    for chunk in chunks:
        for column in (*wanted, *kept):
            chunk.column(column)
        yield replace(
            chunk, missing=missing_of(settings.missing), marks=marks, assumed_marks=assumed
        )


def _read_parts(
    folder: Path, name: str, read: Callable[[Path, str, dict[str, str]], Iterator[Table]]
) -> Iterator[Table]:
    """Yield the chunks of each part file in `folder`, as Dask or Spark writes it, in numeric order.

    `read` gets a file, its name, and the partition columns of its path, as in `year=2024/`.
    """
    first: Table | None = None
    for part in _parts_in(folder, name):
        pairs = (each.partition("=") for each in part.parent.parts if "=" in each)
        given = {
            key: "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, _, value in pairs
        }
        try:
            for chunk in read(folder / part, f"{name.rstrip('/')}/{part}", given):
                first = first or replace(chunk, columns={key: [] for key in chunk.columns})
                for column in sorted(chunk.columns.keys() ^ first.columns.keys()):
                    raise InputError(f'only one of {first.name} and {chunk.name} has "{column}"')
                yield chunk
        except NoRows:
            continue
    if first is None:
        raise InputError(f"{name} has no rows")


def _with_columns(chunk: Table, given: dict[str, str], kept: list[str]) -> Table:
    """`chunk` plus a constant column for each name and value in `given` that it lacks."""
    new = {
        k: [cell] * len(chunk) for k, cell in given.items() if plain_name(k) not in chunk.columns
    }
    return replace(
        chunk,
        columns=chunk.columns | {plain_name(key): cells for key, cells in new.items()},
        written=chunk.written | {k: cells for k, cells in new.items() if plain_name(k) in kept},
    )


def _joined(name: str, chunks: list[Table]) -> Table:
    def chained(field: str) -> dict[str, list[str]]:
        keys = dict.fromkeys(key for chunk in chunks for key in getattr(chunk, field))
        return {
            key: [x for p in chunks for x in getattr(p, field).get(key) or [None] * len(p)]
            for key in keys
        }

    return replace(
        chunks[0],
        name=name,
        columns=chained("columns"),
        written=chained("written"),
        lists=chained("lists"),
        lines=[line for chunk in chunks for line in chunk.lines],
        files=[chunk.name for chunk in chunks for _ in chunk.lines],
    )


def _parts_in(folder: Path, name: str) -> list[Path]:
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    parts = [file for file in files if not any(x.startswith((".", "_")) for x in file.parts)]
    parts.sort(key=lambda part: natural_order(str(part)))
    patterns = {_COUNTER.sub("", re.sub("=[^/]*", "", str(part))): part for part in parts}
    if len(patterns) > 1:
        one, other, *_ = patterns.values()
        raise InputError(
            f"{name} is a folder, but {one} and {other} are not parts of one table, whose names "
            "differ only in their numbers; name one file"
        )
    return parts


class _Reader:
    def __init__(self, path: Path, name: str, wanted: Sequence[str], settings: BuiltinData) -> None:
        self._name, self._settings, self._notes = name, settings, list[str]()
        lines = read_lines(path, name, settings.encoding, self._notes)
        head = list(itertools.islice(lines, _HEAD_ROWS))
        if not "".join(head).strip():
            raise NoRows(f"{name} is empty")
        if head[0].count("\0") > 1:
            raise InputError(f"{name} has NUL bytes; if it is UTF-16, set data.encoding: utf-16-le")
        hint = re.fullmatch(r'"?sep=(.)"?\n', head[0])  # Excel's separator hint
        sep = settings.sep or (hint[1] if hint else None)
        csv.field_size_limit(2**31 - 1)
        if settings.header is True:
            self._sep, self._header_line = self._find_header(head, wanted, sep)
        else:
            self._sep, self._header_line = sep or self._only_separator(head), 2 if hint else 1
        self._first_merged: int | None = None
        self._shortest, self._earlier_sums = sys.maxsize, set[str]()
        self._is_a_table_without_quotes = True
        rows = self._rows(itertools.chain(head, lines))
        self._body: Iterator[_Row] = itertools.dropwhile(lambda r: r.line < self._header_line, rows)
        if (first := next(self._body, None)) is None:
            raise InputError(f"{name} is empty")
        if settings.header is True:
            self._header = first.cells
        else:
            self._header = self._given_header(first, wanted, head)
            is_there = list(map(plain_name, first.cells)) == list(map(plain_name, self._header))
            if is_there and self._header[0] != "1":  # numbered names are made up
                self._header = first.cells
            else:
                self._body = itertools.chain([first], self._body)
        self._names = list(map(plain_name, _trimmed(self._header)))
        for each in filter(None, self._names):
            if self._names.count(each) > 1:
                raise self._error(self._header_line, f'two columns are named "{each}"; rename one')

    def chunks(self, size: int | None, kept: Sequence[str]) -> Iterator[Table]:
        width = len(self._names)
        # Files that were concatenated repeat their header, so drop those rows.
        is_numbered = self._settings.header is not True and self._names[0] == "1"
        header = None if is_numbered else self._header[:width]
        body = (row for row in self._body if row.cells[:width] != header)
        if not (rows := list(itertools.islice(body, size))):
            raise NoRows(f"{self._name} has a header on line {self._header_line}, but no rows")
        while rows:
            following = list(itertools.islice(body, 1))
            table = self._table(rows, kept)
            if following:  # a word such as "total" is an ordinary value before the last row
                cells = (cell for column in table.columns.values() for cell in column[-100:])
                self._earlier_sums |= set(filter(_SUMMARY.fullmatch, cells))
            else:
                self._check_the_end(rows)
            del rows
            yield table
            rows = following + list(itertools.islice(body, size - 1 if size else 0))

    def _table(self, rows: list[_Row], kept: Sequence[str]) -> Table:
        self._check_widths(rows)
        columns, written = {}, {}
        for number, each in enumerate(self._names):
            cells = [row.cells[number] for row in rows]
            if each:
                columns[each] = cells
            elif any(cells) and not self._settings.drop_unnamed:
                if number or not all(cell.isdecimal() for cell in cells):
                    problem = f"column {number + 1} has no name; add one, or, {_UNNAMED}"
                    raise self._error(self._header_line, problem)
                note = (
                    f"the first column of {self._name} has no name, and is left out as row numbers"
                )
                self._notes += [] if note in self._notes else [note]
            if each in map(plain_name, kept):
                written[self._header[number]] = [self._as_written(row)[number] for row in rows]
        lines = [row.line for row in rows]
        return Table(self._name, columns, lines, self._sep, tuple(self._notes), written=written)

    def _check_widths(self, rows: list[_Row]) -> None:
        width = len(self._names)
        named = len(self._header) if self._settings.drop_unnamed else width
        # An unquoted separator in a cell shifts the rest of the row, and the cell pushed past the
        # last column may be empty. So a row longer than the header and the shortest row is refused.
        self._shortest = min(self._shortest, *(len(row.cells) for row in rows))
        most = max(len(self._header), self._shortest)
        for line, cells, text in rows:
            if width <= len(cells) <= most and not any(cells[named:]):
                continue
            count = len(_trimmed(cells)) if any(cells[width:]) else len(cells)
            fixes = f', or put quotes around cells with a "{self._sep}"' if count > width else ""
            fixes += f"; {_UNNAMED}" if width < count <= len(self._header) else ""
            if '"' in text and text.count(self._sep) == width - 1:
                fixes = f"; {_NO_QUOTING}"
            has = (
                f"the header on line {self._header_line}"
                if self._settings.header is True
                else "the table"
            )
            problem = f"the row has {count} cell(s), but {has} has {width}; fix or remove the row"
            raise self._error(line, problem + fixes)

    def _check_the_end(self, rows: list[_Row]) -> None:
        if (
            self._first_merged
            and self._is_a_table_without_quotes
            and self._settings.quoting is None
        ):
            problem = "a quote joins this line to the next ones, which each look like a row"
            raise self._error(self._first_merged, f"{problem}; {_NO_QUOTING}, and else to true")
        first = next(filter(None, rows[-1].cells))
        is_ordinary = first in self._earlier_sums or any(first in row.cells for row in rows[:-1])
        if _SUMMARY.fullmatch(first) and not is_ordinary:
            raise self._error(rows[-1].line, f'"{first}" looks like a summary row; remove it')

    def _parsed(
        self, lines: Iterable[str], sep: str, *, strict: bool = False, skips_spaces: bool = True
    ) -> Any:
        quoting: Any = csv.QUOTE_NONE if self._settings.quoting is False else csv.QUOTE_MINIMAL
        return csv.reader(
            lines, delimiter=sep, quoting=quoting, strict=strict, skipinitialspace=skips_spaces
        )

    def _rows(self, lines: Iterable[str]) -> Iterator[_Row]:
        """Parse `lines`, and yield each non-empty row with the number of its first line."""
        taken: list[str] = []

        def take() -> Iterator[str]:
            for line in lines:
                taken.append(line)
                yield line
            taken.append("")  # makes a row that the end of the file cuts off look multi-line

        line, widths = 1, set()
        for cells in self._parsed(take(), self._sep):
            text = "".join(taken)
            if len(taken) > 1:  # an open quote swallows the rows after it, and csv raises no error
                self._check_quotes(text, line)
                self._first_merged = self._first_merged or (
                    line if line >= self._header_line else None
                )
            if self._is_a_table_without_quotes and line >= self._header_line:
                widths |= {each.count(self._sep) for each in taken if each.strip()}
                self._is_a_table_without_quotes = len(widths) < 2 and (
                    0 not in widths or self._sep == "\t"
                )
            if any(cells := list(map(str.strip if text.isascii() else tidy, cells))):
                yield _Row(line, cells, text)
            line += len(taken)
            taken.clear()

    def _check_quotes(self, text: str, line: int) -> None:
        tidied = re.sub(rf'" +(?={re.escape(self._sep)}|$)', '"', text, flags=re.MULTILINE)
        try:
            list(self._parsed(re.split(r"(?<=\n)", tidied), self._sep, strict=True))
        except csv.Error:
            problem = 'a quote in this row is not closed where its cell ends; write a quote as ""'
            raise self._error(line, f"{problem}, or, {_NO_QUOTING}") from None

    def _as_written(self, row: _Row) -> list[str]:
        """The row's cells with their surrounding spaces, unless those change how it parses."""
        cells = next(self._parsed(re.split(r"(?<=\n)", row.text), self._sep, skips_spaces=False))
        return cells if list(map(tidy, cells)) == row.cells else row.cells

    def _find_header(
        self, head: list[str], wanted: Sequence[str], sep: str | None
    ) -> tuple[str, int]:
        """Find the separator and the line number of the header that has the `wanted` names."""
        keys = {plain_name(each) for each in wanted}
        found: dict[str, tuple[int, int]] = {}
        nearest: tuple[tuple[int, int], list[str]] = ((0, 0), [])
        for candidate in [sep] if sep else _SEPARATORS:
            reader, line = self._parsed(head, candidate), 1
            for cells in reader:
                names = [each for cell in cells if (each := plain_name(cell))]
                # A title line or a class label may equal a wanted column's name. So the header is
                # the widest row that has the wanted names, or the first of several as wide.
                width = len(_trimmed([cell.strip() for cell in cells])) if len(names) > 1 else 1
                if keys <= set(names) and width > found.get(candidate, (0, 0))[0]:
                    found[candidate] = (width, line)
                if (closeness := (len(keys & set(names)), len(names))) > nearest[0]:
                    nearest = (closeness, names)
                line = reader.line_num + 1
        if not found:
            missing = next(each for each in wanted if plain_name(each) not in nearest[1])
            advice = suggest(plain_name(missing), set(nearest[1][:30]))
            if len(nearest[1]) == 1:
                advice += "; if that is several columns, set data.sep"
            if not nearest[0][0]:
                advice += (
                    "; if it has no header row, set data.header to a list of names, or to false"
                )
            raise InputError(f'{self._name} has no column "{missing}"; {advice}')
        sep = self._one_of([each for each in found if found[each][0] > 1]) or next(iter(found))
        if found[sep][0] == 1 and ".tsv" in self._name.lower() and "\t" in found:
            sep = "\t"  # a single column shows no separator
        return sep, found[sep][1]

    def _only_separator(self, head: list[str]) -> str:
        """Detect a headerless file's separator: the one that gives most rows equal widths."""
        scores = {}
        for sep in _SEPARATORS:
            widths = [len(cells) for cells in self._parsed(head, sep) if len(cells) > 1]
            scores[sep] = max(map(widths.count, widths), default=0)
        return self._one_of([s for s in scores if scores[s] == max(scores.values()) > 0]) or ","

    def _one_of(self, separators: list[str]) -> str | None:
        if len(separators) > 1:
            options = " or ".join(map(repr, separators))
            raise InputError(f"{self._name}: the cells may be separated by {options}; set data.sep")
        return next(iter(separators), None)

    def _given_header(self, first: _Row, wanted: Sequence[str], head: list[str]) -> list[str]:
        listed, target = self._settings.header, plain_name(self._settings.target)
        lacks_target = target not in map(plain_name, wanted)
        if not isinstance(listed, list):
            listed = [str(number + 1) for number in range(len(first.cells))]
        if lacks_target and len(listed) == len(first.cells) + 1:  # new rows may omit the target
            return [each for each in listed if plain_name(each) != target]
        ends_empty = all(line.rstrip().endswith(self._sep) for line in head if line.strip())
        if (
            lacks_target
            and ends_empty
            and len(listed) == len(first.cells)
            and plain_name(listed[-1]) in map(plain_name, wanted)
        ):
            problem = "every row ends in an empty cell, so the target may be there or not"
            raise self._error(first.line, f"{problem}; list the names in data.header")
        has_more = any(first.cells[len(listed) :])
        if has_more or len(first.cells) < len(listed):
            counts = f"{len(first.cells)} cell(s), but data.header has {len(listed)} names"
            raise self._error(first.line, f"the row has {counts}")
        return list(listed)

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._name}:{line}: {problem}")


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
