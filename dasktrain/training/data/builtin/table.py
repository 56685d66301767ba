"""Reading CSV-like files, detecting their encoding, separator and header row.

Anything ambiguous is an error, never a guess.
"""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from charset_normalizer import from_bytes

from dasktrain.errors import InputError
from dasktrain.spec.settings import suggest

_SEPARATORS = (",", ";", "\t", "|")
_HEAD_ROWS = 100
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WITHOUT_BOM = ["utf_16_le", "utf_16_be"]
"""UTF-16 without a byte order mark.

Almost any bytes decode as these, so they are tried only for a file with NUL bytes.
"""
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or zip",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "gzip",
}
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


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

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> list[str]:
        if (cells := self.columns.get(plain_name(name))) is None:
            advice = suggest(plain_name(name), self.columns)
            raise InputError(f'{self.name} has no column "{name}"; {advice}')
        return cells

    def select(self, rows: Sequence[int]) -> Table:
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.name}:{self.lines[row]}: {problem}")


def read_text(path: Path, name: str, encoding: str | None) -> tuple[str, list[str]]:
    """The text of a file, with a note for the log if its encoding is in doubt."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None
    for start, what in _NOT_TEXT.items():
        if raw.startswith(start):
            raise InputError(f"{name} is {what} file, not text; save it as CSV or plain text")
    text, used = _decode_as(raw, name, encoding) if encoding else _detect_and_decode(raw, name)
    notes = [f"{name} is not UTF-8, and is read as {used}"] if used == "cp1252" != encoding else []
    return unicodedata.normalize("NFC", text.lstrip("\ufeff").rstrip("\x1a")), notes


def _decode_as(raw: bytes, name: str, encoding: str) -> tuple[str, str]:
    try:
        return raw.decode(encoding), encoding
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}:{line}: this is not {encoding} text; check data.encoding"
        ) from None


def _detect_and_decode(raw: bytes, name: str) -> tuple[str, str]:
    # Data need not look like prose, so the threshold is infinite: no decoding is rejected for
    # looking messy. UTF-8 is preferred, because charset_normalizer's own ranking takes some valid
    # UTF-8 for Windows-1252.
    has_nul = b"\0" in raw
    offered = _ENCODINGS + (_WITHOUT_BOM if has_nul else [])
    decodings = from_bytes(
        raw, cp_isolation=offered, threshold=math.inf, preemptive_behaviour=False
    )
    utf_8 = (each for each in decodings if each.encoding == "utf_8" and not has_nul)
    if (best := next(utf_8, decodings.best())) is None:
        raise InputError(f"{name} is neither Unicode nor Windows-1252 text; set data.encoding")
    return str(best), best.encoding


def read_table(
    path: Path, name: str, wanted: Sequence[str], sep: str | None, encoding: str | None
) -> Table:
    """The table whose header is the row that has the `wanted` columns. `name` is for messages."""
    text, notes = read_text(path, name, encoding)
    if not text.strip():
        raise InputError(f"{name} is empty")
    if hint := re.match(r'"?sep=(.)"?[\r\n]', text):  # a first line that Excel understands
        sep = sep or hint[1]
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    sep, header_line = _find_header(text, name, wanted, sep)
    records = itertools.dropwhile(lambda row: row[0] < header_line, _records(text, name, sep))
    _, header = next(records)
    names = [plain_name(cell) for cell in header]
    width = max(index for index, each in enumerate(names) if each) + 1
    for each in filter(None, names):
        if names.count(each) > 1:
            raise InputError(f'{name}:{header_line}: two columns are named "{each}"; rename one')

    lines, rows = [], []
    # Files that were concatenated repeat their header, so drop those rows.
    body = [(line, cells) for line, cells in records if cells[:width] != header[:width]]
    # An unquoted separator in a cell shifts the rest of the row, and the cell pushed past the last
    # column may be empty. So a row longer than both the header and the shortest row is refused.
    max_cells = max(len(header), min((len(cells) for _, cells in body), default=0))
    for line, cells in body:
        if not width <= len(cells) <= max_cells or any(cells[width:]):
            count = len(_trimmed(cells)) if any(cells[width:]) else len(cells)
            hint_text = f', or put quotes around cells with a "{sep}"' if count > width else ""
            raise InputError(
                f"{name}:{line}: the row has {count} cell(s), but the header on line {header_line} "
                f"has {width}; mend or remove the row{hint_text}"
            )
        lines.append(line)
        rows.append(cells[:width])
    if not rows:
        raise InputError(f"{name} has a header on line {header_line}, but no rows")
    columns = {}
    for number, (each, column) in enumerate(zip(names, zip(*rows, strict=True), strict=False)):
        if each:
            columns[each] = list(column)
        elif any(column):
            if number or not all(cell.isdecimal() for cell in column):
                raise InputError(f"{name}:{header_line}: column {number + 1} has no name; add one")
            notes.append(f"the first column of {name} has no name, and is left out as row numbers")
    first = [next(filter(None, row)) for row in rows[-2:]]
    if _SUMMARY.fullmatch(first[-1]) and not any(first[-1] in row for row in rows[:-1]):
        raise InputError(f'{name}:{lines[-1]}: "{first[-1]}" looks like a summary row; remove it')
    return Table(name, columns, lines, sep, tuple(notes))


def _records(text: str, name: str, sep: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=sep, skipinitialspace=True)
    lines = io.StringIO(text, newline=None).readlines() if '"' in text else []
    line = 1
    for cells in reader:
        # A quote that is never closed swallows the rows after it, and csv raises no error.
        if reader.line_num > line or reader.line_num == len(lines):
            _check_quotes(lines[line - 1 : reader.line_num], name, line, sep)
        if any(stripped := [cell.strip() for cell in cells]):
            yield line, stripped
        line = reader.line_num + 1


def _check_quotes(lines: list[str], name: str, line: int, sep: str) -> None:
    tidied = re.sub(rf'" +(?={re.escape(sep)}|$)', '"', "".join(lines), flags=re.MULTILINE)
    try:
        list(csv.reader(io.StringIO(tidied), delimiter=sep, skipinitialspace=True, strict=True))
    except csv.Error:
        problem = 'a quote in this row is not closed where its cell ends; write a quote as ""'
        raise InputError(f"{name}:{line}: {problem}") from None


def _find_header(text: str, name: str, wanted: Sequence[str], sep: str | None) -> tuple[str, int]:
    """The separator, and the header's line."""
    keys = {plain_name(each) for each in wanted}
    head = "".join(itertools.islice(io.StringIO(text, newline=None), _HEAD_ROWS))
    found: dict[str, tuple[int, int]] = {}
    nearest: tuple[tuple[int, int], list[str]] = ((0, 0), [])
    for candidate in [sep] if sep else _SEPARATORS:
        reader = csv.reader(io.StringIO(head), delimiter=candidate, skipinitialspace=True)
        line = 1
        for cells in reader:
            names = [each for cell in cells if (each := plain_name(cell))]
            # A title line or a class label may equal a wanted column's name. So the header is the
            # widest row that has the wanted names, or the first of several as wide.
            width = len(_trimmed([cell.strip() for cell in cells])) if len(names) > 1 else 1
            if keys <= set(names) and width > found.get(candidate, (0, 0))[0]:
                found[candidate] = (width, line)
            if (closeness := (len(keys & set(names)), len(names))) > nearest[0]:
                nearest = (closeness, names)
            line = reader.line_num + 1
    if not found:
        missing = next(each for each in wanted if plain_name(each) not in nearest[1])
        advice = suggest(plain_name(missing), nearest[1][:30])
        if len(nearest[1]) == 1:
            advice += "; if that is several columns, set data.sep"
        raise InputError(f'{name} has no column "{missing}"; {advice}')
    several = [each for each in found if found[each][0] > 1]
    if len(several) > 1:
        options = " or ".join(map(repr, several))
        raise InputError(f"{name}: the cells may be separated by {options}; set data.sep")
    sep = several[0] if several else next(iter(found))
    return sep, found[sep][1]


def _trimmed(cells: list[str]) -> list[str]:
    """`cells` without the empty ones at the end."""
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
