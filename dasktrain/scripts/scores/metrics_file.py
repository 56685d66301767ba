"""Following the JSON Lines, CSV or TSV file to which a script adds its metrics."""

from __future__ import annotations

import csv
import json
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path

from dasktrain.scripts.scores.values import Values, values_of_row

_COMPARED_BYTES = 256
_SHOWN_LINES = 8


class MetricsFile:
    """Reads a file's new rows, even if the script rewrites it with more rows or columns."""

    def __init__(self, objectives: Collection[str]) -> None:
        self._objectives = objectives
        self._given: list[int] = []
        """A hash of each row that has been returned."""
        self.last_lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._rewind()

    def _rewind(self) -> None:
        self._offset, self._row = 0, 0
        self._head = self._tail = b""
        """The first and the last bytes that were read, by which an appended file is recognised."""
        self._columns: list[str] | None = None
        self._delimiter = ","

    def new_rows(self, path: Path, *, is_over: bool) -> Iterator[Values]:
        for line in self._new_lines(path, is_over):
            self.last_lines.append(line[:300])
            if (values := self._values_in(line)) is None:
                continue
            mark = hash((values.epoch, *sorted(map(str, values.metrics.items()))))
            self._row += 1
            if self._given[self._row - 1 : self._row] != [mark]:
                self._given[self._row - 1 :] = [mark]
                yield values

    def _new_lines(self, path: Path, is_over: bool) -> list[str]:
        try:
            file = path.open("rb")
        except FileNotFoundError:  # the script is replacing the file
            return []
        with file:
            head = file.read(len(self._head))
            file.seek(self._offset - len(self._tail))
            if (head, file.read(len(self._tail))) != (self._head, self._tail):
                self._rewind()
            file.seek(self._offset)
            data = file.read()
        data = data if is_over else data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        self._head = (self._head + data[:_COMPARED_BYTES])[:_COMPARED_BYTES]
        self._tail = (self._tail + data[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
        return [line for line in data.decode("utf-8-sig", "replace").splitlines() if line.strip()]

    def _values_in(self, line: str) -> Values | None:
        """The values in a line, or `None` for a header or a line that a kill has truncated."""
        if line.lstrip().startswith("{"):
            try:
                return values_of_row(json.loads(line), self._objectives, "file")
            except (ValueError, RecursionError):
                return None
        if self._columns is None:
            self._delimiter = max(",\t;", key=line.count)
        row = next(csv.reader([line[: csv.field_size_limit()]], delimiter=self._delimiter))
        cells = [cell.strip() for cell in row]
        if self._columns and self._delimiter != ",":  # as written where a comma marks decimals
            cells = [cell if "." in cell else cell.replace(",", ".") for cell in cells]
        self._columns = self._columns or cells
        if cells == self._columns:
            return None
        return values_of_row(
            dict(zip(self._columns, cells, strict=False)), self._objectives, "file"
        )
