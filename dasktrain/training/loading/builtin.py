"""Built-in data, from files to splits: read, hold rows out, fit the preprocessing, encode."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dasktrain.data.holdout import UNUSED_VAL, Rows, divide
from dasktrain.data.manifest import FILE
from dasktrain.data.source import DataSource, UnknownCells
from dasktrain.data.splits import Arrays, Data, Split
from dasktrain.data.tables.table import Table, plain_name
from dasktrain.data.tabular import Tabular
from dasktrain.data.targets import COUNTS_AS_EMPTY, encode_target, labelled, learn_target
from dasktrain.data.text import Text, read_vectors
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import BuiltinData, CsvData, ImagesData, Stratify, TextData
from dasktrain.training.components import blaming
from dasktrain.training.job import Job
from dasktrain.training.scoring.goals import is_validated

_MAX_BYTES_CHECKED = 8 << 20
_checked: dict[tuple[Any, ...], Preview] = {}


def load_builtin(
    job: Job,
    settings: BuiltinData,
    val_split: float | None,
    task: str | None,
    learned: Mapping[str, Any] | None,
    *,
    stratify: Stratify,
    evaluate: bool,
) -> Data:
    """Read, split and encode built-in data.

    `learned` is the parent's preprocessing, if any, which is then used instead of fitting anew.
    """
    source = _source(settings, job.paths.__getitem__)
    table = labelled(source.read(settings.path), settings)
    notes = list(table.notes)
    val_split = None if "val" in settings.splits else val_split
    fold, labels = job.fold, None
    if stratify or settings.stratify or fold:
        every_row = list(range(len(table)))
        target = learned["target"] if learned else learn_target(table, every_row, settings, task)
        labels = _labels(table, settings, target)
    every = Rows(len(table), labels, _groups(table, settings))
    rows = divide(every, settings, fold or val_split, job.data_seed, stratify_val=stratify)

    # The vectors' length sets the model's `embedding_dim`. So even an evaluate step reads them,
    # unless the parent's `model.json` is there to rebuild the model from.
    needs_vectors = not (evaluate and learned)
    if learned:
        _check_unchanged(source, learned)
    else:
        learned = {
            "settings": _preprocessing_settings(source),
            "target": learn_target(table, rows["train"], settings, task),
            "inputs": source.learn(table, rows["train"]),
            **({"header": list(table.columns)} if settings.header is False else {}),
        }

    def encoded(subset: Table) -> Split:
        inputs = source.encode(subset, learned["inputs"])
        targets = encode_target(subset, settings, learned["target"])
        return Split(Arrays(inputs, targets, pixels=source.pixels))

    def encoded_file(path: str) -> Split:
        subset = labelled(source.read(path), settings)
        notes.extend(subset.notes)
        split, counts = encoded(subset), dict[str, UnknownCells]()
        source.count_unknown(subset, learned["inputs"], counts)
        notes.extend(f"{path}: {line}" for each in counts.values() for line in each.lines())
        return split

    all_rows = encoded(table)
    needed = [name for name in {**rows, **settings.splits} if evaluate or is_validated(name)]
    others = {
        name: all_rows.select(rows[name]) if name in rows else encoded_file(settings.splits[name])
        for name in needed
        if name != "train"
    }
    target = learned["target"]
    facts = {
        "classes": target.get("classes"),
        "target_mean": target.get("mean"),
        "target_std": target.get("std"),
        "vocabulary": learned["inputs"].get("vocabulary"),
    }
    notes += [UNUSED_VAL] if fold and "val" in settings.splits else []
    sizes: dict[str, Sized] = {"train": rows["train"], **others}
    notes += [
        "rows: " + ", ".join(f"{name} {len(each)}" for name, each in sizes.items()),
        f"classes: {facts['classes']!s:.500}" if facts["classes"] else "the target is a number",
        *source.describe(learned["inputs"]),
    ]
    if facts["classes"]:
        counts = torch.bincount(all_rows.source.targets).tolist()
        if singletons := [
            name for name, n in zip(facts["classes"], counts, strict=False) if n == 1
        ]:
            notes.append(f"classes with a single row, which may be misspelt: {singletons!s:.500}")
    vectors = None
    if isinstance(settings, TextData) and settings.vectors and needs_vectors:
        vectors = read_vectors(job.paths[settings.vectors], settings.vectors, facts["vocabulary"])
        facts["embedding_dim"] = vectors[1].shape[1]
        notes.append(f"{settings.vectors} has vectors for {len(vectors[0])} of the words")
    return Data(
        train=[all_rows.select(rows["train"])],
        others=others,
        val_split=val_split,
        stratified=stratify,
        declared_splits=(*rows, *settings.splits),
        preprocessing=dict(learned),
        facts=facts,
        vectors=vectors,
        notes=tuple(notes),
    )


def held_out_of(
    settings: BuiltinData, about: Mapping[str, Any], locate: Callable[[str], Path]
) -> dict[str, list[Any]]:
    """The rows that a model with this `model.json` was not trained on: positions, or files."""
    whole = _source(settings, locate).read(settings.path)
    table, target = labelled(whole, settings), about["preprocessing"]["target"]
    stratify = about.get("stratify", False)
    labels = _labels(table, settings, target) if stratify or settings.stratify else None
    every = Rows(len(table), labels, _groups(table, settings))
    rows = divide(every, settings, about["val_split"], about["data_seed"], stratify_val=stratify)
    cells = whole.column(settings.target)
    names: list[Any] = [row for row, cell in enumerate(cells) if not whole.is_missing(cell)]
    if isinstance(settings, ImagesData | TextData) and not settings.is_table(settings.path):
        names = [os.path.relpath(file, locate(settings.path)) for file in table.column(FILE)]
    return {split: [names[row] for row in rows[split]] for split in rows if split != "train"}


def encode_new_rows(
    settings: BuiltinData, learned: Mapping[str, Any], rows: Any, unknown: dict[str, UnknownCells]
) -> Arrays:
    source = source_of_new_rows(settings, learned)
    table = rows if isinstance(rows, Table) else source.new_rows(rows, learned["inputs"])
    inputs = torch.zeros(0)
    if len(table):
        inputs = source.encode(table, learned["inputs"])
        source.count_unknown(table, learned["inputs"], unknown)
    return Arrays(inputs, torch.zeros(len(table)), pixels=source.pixels)


def source_of_new_rows(settings: BuiltinData, learned: Mapping[str, Any]) -> DataSource[Any]:
    """A source for predicting. Columns without names keep their numbers from training."""
    if settings.header is False and "header" in learned:
        settings = settings.model_copy(update={"header": learned["header"]})
    return _source(settings, Path)


def _labels(table: Table, settings: BuiltinData, target: Mapping[str, Any]) -> list[Any] | None:
    if "classes" not in target:
        return None
    return [target["classes"][each] for each in encode_target(table, settings, target).tolist()]


def _groups(table: Table, settings: BuiltinData) -> list[str] | None:
    if settings.group is None:
        return None
    with blaming("data.group", InputError):
        cells = table.column(settings.group)
        for row in (row for row, cell in enumerate(cells) if not cell):
            raise table.error(row, f'the group "{settings.group}" is empty; fill it in')
    return cells


@dataclass(frozen=True)
class Preview:
    """A summary of `data.path` before the run: its rows, and its target's classes or std."""

    rows: Rows
    classes: list[Any] | None
    spread: float | None
    warnings: list[str]


def check_files(settings: BuiltinData, task: str | None, *, any_size: bool) -> Preview | None:
    """Parse the data files before any trial runs, to report mistakes early.

    Unless `any_size` is set, that is done only if all are small.
    """
    source = _source(settings, lambda path: Path(path).expanduser())
    paths = {"path": settings.path, **{f"splits.{k}": path for k, path in settings.splits.items()}}
    files = [source.locate(path) for path in paths.values()]
    are_small = all(file.is_file() and file.stat().st_size <= _MAX_BYTES_CHECKED for file in files)
    if not (are_small or (any_size and all(file.exists() for file in files))):
        return None
    stamp = (
        settings.model_dump_json(),
        task,
        *((f.resolve(), f.stat().st_mtime_ns) for f in files),
    )
    if stamp in _checked:
        return _checked[stamp]
    for key, path in paths.items():
        with blaming(f"data.{key}", InputError):
            table = labelled(source.read(path), settings)
            if key == "path":
                every_row = list(range(len(table)))
                target = learn_target(table, every_row, settings, task)
                inputs = source.learn(table, every_row) if isinstance(source, Tabular) else None
                rows = Rows(len(table), _labels(table, settings, target), _groups(table, settings))
                lost = [x for x in table.notes if COUNTS_AS_EMPTY in x and "classes" in target]
                preview = Preview(rows, target.get("classes"), target.get("std"), lost)
            elif inputs:
                source.encode(table, inputs)
            encode_target(table, settings, target)
    _checked[stamp] = preview
    return preview


def _source(settings: BuiltinData, locate: Callable[[str], Path]) -> DataSource[Any]:
    if isinstance(settings, CsvData):
        return Tabular(settings, locate)
    if isinstance(settings, TextData):
        return Text(settings, locate)
    from dasktrain.data.images import Images  # lazily, as it imports Pillow

    assert isinstance(settings, ImagesData)
    return Images(settings, locate)


def _preprocessing_settings(source: DataSource[Any]) -> dict[str, Any]:
    """The settings that preprocessing depends on, which are saved with what it learned."""
    settings = source.settings
    values = {"type": type(source).__name__, "task": settings.task}
    if isinstance(source, Tabular):
        values["target"] = plain_name(settings.target)
    return values | {key: getattr(settings, key) for key in source.preprocessing_keys}


def _check_unchanged(source: DataSource[Any], learned: Mapping[str, Any]) -> None:
    """Refuse a non-default setting that differs from what the parent's preprocessing used."""
    for key, value in _preprocessing_settings(source).items():
        before = learned["settings"].get(key)
        field = type(source.settings).model_fields.get(key)
        if value != before and not (
            field and value == field.get_default(call_default_factory=True)
        ):
            raise InputError(
                f"data.{key} differs from the parent's, whose weights only fit the parent's "
                f"preprocessing: {before!r} then, {value!r} now"
            )
