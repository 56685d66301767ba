"""Reading Parquet files. It needs `pip install 'dasktrain[parquet]'`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dasktrain.errors import InputError
from dasktrain.training.data.builtin.table import Table, plain_name, tidy


def read_parquet(path: Path, name: str, size: int | None, kept: Sequence[str]) -> Iterator[Table]:
    """In pieces of `size` rows, or whole. A row's number stands for its line."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{name} is a Parquet file; run `pip install 'dasktrain[parquet]'`"
        ) from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if not file.metadata.num_rows:
                raise InputError(f"{name} has no rows")
            done = 0
            for piece in file.iter_batches(size) if size else [file.read()]:
                yield _as_table(piece, name, done, kept)
                done += piece.num_rows
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None


def _as_table(piece: Any, name: str, done: int, kept: Sequence[str]) -> Table:
    from pyarrow import types

    columns: dict[str, list[str]] = {}
    written: dict[str, list[str]] = {}
    typed: set[str] = set()
    for title, column in zip(piece.column_names, piece.columns, strict=True):
        if title.startswith("__index_level_"):  # pandas's row numbers
            continue
        if (key := plain_name(title)) in columns:
            raise InputError(f'{name}: two columns are named "{key}"; rename one')
        # Arrow writes a float32 with its own digits, where Python would add a float64's.
        is_number = types.is_floating(column.type) or types.is_decimal(column.type)
        is_cast = is_number or types.is_date(column.type)
        values = (column.cast("string") if is_cast else column).to_pylist()
        cells = ["" if value is None else str(value) for value in values]
        columns[key] = list(map(tidy, cells))
        typed |= {key} if is_number else set()
        written |= {title: cells} if key in map(plain_name, kept) else {}
    lines = list(range(done + 1, done + piece.num_rows + 1))
    return Table(name, columns, lines, written=written, typed=frozenset(typed))
