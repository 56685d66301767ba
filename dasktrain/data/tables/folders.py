"""Reading a table that is stored as a folder of part files, as Dask, Spark and pandas write it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from dasktrain.data.tables.table import NoRows, Table, plain_name
from dasktrain.errors import InputError

_COUNTER = re.compile(r"[0-9a-f-]{32,}|\d+")


def read_parts(
    folder: Path, name: str, read: Callable[[Path, str, dict[str, str]], Iterator[Table]]
) -> Iterator[Table]:
    """Yield the chunks of each part file in `folder`, in numeric order.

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


def with_columns(chunk: Table, given: dict[str, str], kept: list[str]) -> Table:
    """`chunk` with a constant column for each of `given` that it lacks."""
    new = {
        k: [cell] * len(chunk) for k, cell in given.items() if plain_name(k) not in chunk.columns
    }
    return replace(
        chunk,
        columns=chunk.columns | {plain_name(key): cells for key, cells in new.items()},
        written=chunk.written | {k: cells for k, cells in new.items() if plain_name(k) in kept},
    )


def joined(name: str, chunks: list[Table]) -> Table:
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
    parts.sort(key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))
    patterns = {_COUNTER.sub("", re.sub("=[^/]*", "", str(part))): part for part in parts}
    if len(patterns) > 1:
        one, other, *_ = patterns.values()
        raise InputError(
            f"{name} is a folder, but {one} and {other} are not parts of one table, whose names "
            "differ only in their numbers; name one file"
        )
    return parts
