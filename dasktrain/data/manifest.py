"""Data with one file for each row: in a folder for each class, or listed in a manifest table."""

from __future__ import annotations

import posixpath
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dasktrain.data.source import DataSource
from dasktrain.data.tables.table import Table, plain_name
from dasktrain.errors import InputError

FILE = "file"


def list_files(source: DataSource[Any], path: str, suffixes: Collection[str]) -> Table:
    """List the files of the manifest or class folders at `path`, in a table's `FILE` column."""
    if source.settings.is_table(path):
        table = source.read_table(path, [FILE, source.settings.target])
        return _with_paths(source, table, path, source.settings.root_of(path))
    folder = source.locate(path)
    if not folder.is_dir():
        raise InputError(f"{path} is neither a folder nor a table such as a .csv or .parquet file")
    visible = _visible_in(folder)
    files = [file for file in visible if len(file.parts) > 1 and file.suffix.lower() in suffixes]
    if not files:
        raise InputError(f"{path} has no class folders with such files; it needs {path}/CLASS/FILE")
    labels = [unicodedata.normalize("NFC", file.parts[0]) for file in files]
    if "train" in labels and {"val", "valid", "test"} & set(labels):
        raise InputError(
            f"{path} holds splits, not classes; set data.path to {path}/train, and name the others "
            "under data.splits"
        )
    skipped = sorted(set(visible) - set(files))
    notes = [
        f"{len(skipped)} other file(s) in {path} are left out, such as {x}" for x in skipped[:1]
    ]
    columns = {
        FILE: [str(folder / file) for file in files],
        plain_name(source.settings.target): labels,
    }
    return Table(path, columns, list(range(1, len(files) + 1)), notes=tuple(notes))


def new_files(
    source: DataSource[Any], path: str, suffixes: Collection[str], size: int, kept: Sequence[str]
) -> Iterator[Table]:
    """List the files to predict on, in chunks. `path` is a manifest, a folder or one file."""
    location = source.locate(path)
    if location.is_file() and location.suffix.lower() not in suffixes:
        for table in source.read_chunks(path, [FILE], size, [FILE, *kept]):
            yield _with_paths(source, table, path, posixpath.dirname(path) or ".")
        return
    folder, found = (
        (location, _visible_in(location))
        if location.is_dir()
        else (location.parent, [Path(location.name)])
    )
    if not (files := [str(file) for file in found if file.suffix.lower() in suffixes]):
        raise InputError(f"{path} has no file that ends in {', '.join(suffixes)}")
    for column in (column for column in kept if plain_name(column) != FILE):
        raise InputError(f'{path} is no table, so it has no column "{column}" to keep')
    for start in range(0, len(files), size):
        names = files[start : start + size]
        columns, lines = {FILE: [str(folder / name) for name in names]}, [0] * len(names)
        yield Table(path, columns, lines, written={FILE: names})


def _visible_in(folder: Path) -> list[Path]:
    return sorted(
        file.relative_to(folder)
        for entry in folder.iterdir()
        for file in (entry.rglob("*") if entry.is_dir() else [entry])
        if file.is_file()
        and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
    )


def _with_paths(source: DataSource[Any], table: Table, path: str, root: str) -> Table:
    """The manifest `table`, with each listed file resolved to its path on this node."""
    folder, manifest_folder = source.locate(root), posixpath.dirname(path)
    files = []
    for row, cell in enumerate(table.column(FILE)):
        written = cell.replace("\\", "/")
        # A listed path is relative to the data's root, or else to the manifest's folder.
        candidates = [
            posixpath.normpath(written),
            posixpath.relpath(posixpath.join(manifest_folder, written) or ".", root),
        ]
        inside = [candidate for candidate in candidates if not candidate.startswith(("../", "/"))]
        found = (
            folder / unicodedata.normalize(form, candidate)
            for candidate in inside
            for form in ("NFC", "NFD")
        )
        file: Path | None = next((each for each in found if each.is_file()), None)
        if file is None:
            raise table.error(
                row, f'there is no file "{cell}" within {root}; check it and data.root'
            )
        files.append(str(file))
    return replace(table, columns={**table.columns, FILE: files})
