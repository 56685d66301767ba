"""Reading Parquet files, which needs `pip install 'dasktrain[parquet]'`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dasktrain.data.tables.table import NoRows, Table, plain_name, tidy
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import BuiltinData, CsvData


def read_parquet(
    path: Path, name: str, settings: BuiltinData, size: int | None, kept: Sequence[str]
) -> Iterator[Table]:
    """Read a Parquet file whole, or in chunks of `size` rows. Errors cite rows as lines."""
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
                raise NoRows(f"{name} has no rows")
            done = 0
            for chunk in file.iter_batches(size) if size else [file.read()]:
                yield _as_table(chunk, name, done, kept, settings)
                done += chunk.num_rows
    except (pyarrow.ArrowException, OSError, OverflowError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error}") from None


def _as_table(
    chunk: Any, name: str, done: int, kept: Sequence[str], settings: BuiltinData
) -> Table:
    from pyarrow import types

    columns: dict[str, list[str]] = {}
    written: dict[str, list[str]] = {}
    typed: set[str] = set()
    lists: dict[str, list[Any]] = {}
    for title, column in zip(chunk.column_names, chunk.columns, strict=True):
        if title.startswith(("__index_level_", "__null_dask_index__")):  # a saved index
            continue
        if (key := plain_name(title)) in columns:
            raise InputError(f'{name}: two columns are named "{key}"; rename one')
        if _holds_lists_of_numbers(column.type) and _is_expanded(key, settings):
            lists[key] = list(column.to_numpy(zero_copy_only=False))
            if key not in map(plain_name, kept):
                columns[key] = [""] * chunk.num_rows
                continue
        # Let Arrow format the numbers: Python would print a float32 with a float64's digits.
        is_number = types.is_floating(column.type) or types.is_decimal(column.type)
        is_cast = is_number or types.is_date(column.type)
        values = (column.cast("string") if is_cast else column).to_pylist()
        cells = ["" if value is None else str(value) for value in values]
        columns[key] = list(map(tidy, cells))
        typed |= {key} if is_number else set()
        written |= {title: cells} if key in map(plain_name, kept) else {}
    lines = list(range(done + 1, done + chunk.num_rows + 1))
    return Table(name, columns, lines, written=written, typed=frozenset(typed), lists=lists)


def _holds_lists_of_numbers(kind: Any) -> bool:
    from pyarrow import types

    if not (types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)):
        return False
    tests = (types.is_integer, types.is_floating, types.is_boolean, _holds_lists_of_numbers)
    return any(test(kind.value_type) for test in tests)


def _is_expanded(column: str, settings: BuiltinData) -> bool:
    if not (isinstance(settings, CsvData) and settings.expand_lists):
        return False
    words = (settings.target, settings.group or "", *settings.categorical)
    return column not in map(plain_name, words)
