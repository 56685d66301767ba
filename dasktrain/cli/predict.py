"""The implementation of `dasktrain predict`, which writes a model's predictions as CSV."""

from __future__ import annotations

import csv
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, TrialError
from dasktrain.record import Record
from dasktrain.results.run import Run, open_run
from dasktrain.spec.load.yaml_file import read_text
from dasktrain.spec.schema.data import READING_KEYS
from dasktrain.spec.schema.settings import suggest
from dasktrain.spec.work import work_of
from dasktrain.store.layout import refuse_as_output
from dasktrain.views.plans import count
from dasktrain.views.result_files import as_cell, as_copied_cell

PREDICTION = "prediction"
_INPUT_KEYS = (*READING_KEYS, "dates")


def write_predictions(
    run_folder: Path,
    rows: Path,
    output: Path,
    *,
    step: str | None,
    number: int | None,
    kept: Sequence[str],
    probabilities: bool,
    overrides: Sequence[str],
) -> None:
    if not rows.exists():
        raise InputError(f"{rows} does not exist")
    if output.exists() and (not output.is_file() or output.samefile(rows)):
        raise InputError(f"{output} is the input, or is not a regular file; give -o another path")
    if output.suffix.lower() in (".parquet", ".xlsx", ".json", ".gz", ".bz2", ".xz", ".zip"):
        raise InputError(f"{output}: the output is plain CSV; give -o a name that ends in .csv")
    run = open_run(run_folder)
    record, reading = _chosen(run, step, number), _reading_keys(overrides)
    stored = run[record.step_name]._describer.run.inputs.stored
    is_data = any(output.resolve() == Path(stored.project, name).resolve() for name in stored.files)
    if is_data:
        raise InputError(f"{output} is a data file of the run; give -o another path")
    refuse_as_output(output, "-o")
    name, total = f"{record.step_name} #{record.worker_id}", -1
    try:
        with (
            disk.replacing(output.resolve()) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            record._predictor(probabilities=probabilities) as predictor,
        ):
            writer = csv.writer(file)
            for line in _lines(predictor, os.fspath(rows), kept, reading):
                writer.writerow(line)
                total += 1
            notes = predictor.about_unknown_cells()
    except OSError as error:
        raise InputError(f"{error.filename or output}: {error.strerror}") from None
    except TrialError as error:
        raise InputError(f"{name}: {error}") from None
    except InputError as error:
        raise InputError(_with_flag(str(error))) from None
    for note in notes:
        write_line(f"{rows}: {note}")
    write_line(f"{output}: {count(total, 'prediction')} by {name}")


def _with_flag(message: str) -> str:
    """Extend an error message that recommends a `data` key with the matching `--set` flag."""
    if found := re.search(r"data\.dates: \{.*\}$", message):
        return message.replace(found[0], f"--set {shlex.quote(found[0].replace(': ', '=', 1))}")
    found = re.search(rf"\bdata\.({'|'.join(READING_KEYS)})\b", message)
    return f"{message} (for this input: --set {found[0]}=VALUE)" if found else message


def _chosen(run: Run, step: str | None, number: int | None) -> Record:
    def can_predict(name: str) -> bool:
        best = run[name].best
        return bool(best and best.weights_path and work_of(best.desc).rebuilds_model)

    step = step or next(filter(can_predict, reversed(list(run))), None)
    if step is None:
        raise InputError(f"{run.folder} has no model of the built-in trainer to predict with")
    if step not in run:
        raise InputError(f'there is no step "{step}"; {suggest(step, run)}')
    if number is None:
        record = run[step].best
    else:
        record = next((each for each in run[step].records if each.worker_id == number), None)
    if record is None:
        raise InputError(
            f"{step} has no " + ("kept trial" if number is None else f"trial {number}")
        )
    return record


def _reading_keys(overrides: Sequence[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for override in overrides:
        key, _, value = override.removeprefix("data.").partition("=")
        if key.startswith("dates."):
            keys.setdefault("dates", {})[key.removeprefix("dates.")] = value
            continue
        if key not in _INPUT_KEYS:
            known = suggest(f"data.{key}", [f"data.{each}" for each in _INPUT_KEYS])
            raise InputError(f"--set {override}: it takes only how the input is written; {known}")
        keys[key] = value if len(value) == 1 else read_text(value, f"--set {key}").data
    return keys


def _lines(
    predictor: Any, path: str, kept: Sequence[str], reading: dict[str, Any]
) -> Iterator[list[str]]:
    """Yield the CSV header, then one row per input row."""
    for number, chunk in enumerate(predictor.chunks_of(path, kept, reading)):
        answers, class_probs = predictor.predict(chunk)
        if class_probs and not isinstance(class_probs[0], dict):
            raise InputError("the model gives a sequence for each row; leave --probabilities out")
        if not number:
            own = [PREDICTION, *(f"probability_{name}" for name in next(iter(class_probs), ()))]
            for name in chunk.written.keys() & own:
                raise InputError(f'--keep: the output has a column "{name}" of its own')
            yield list(map(as_cell, [*chunk.written, *own]))
        for row, answer in enumerate(answers):
            yield [
                *(as_copied_cell(cells[row]) for cells in chunk.written.values()),
                json.dumps(answer) if isinstance(answer, list) else as_cell(answer),
                *map(repr, class_probs[row].values() if class_probs else ()),
            ]
