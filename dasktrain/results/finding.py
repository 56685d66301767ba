"""A folder of runs: listing them, and looking records up by their settings."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from dasktrain.core.state.events import Status
from dasktrain.errors import InputError
from dasktrain.project.markers import REPORTS
from dasktrain.record import Record
from dasktrain.results.run import open_run
from dasktrain.spec.plain import MISSING, look_up, same
from dasktrain.spec.schema.settings import is_reference, suggest
from dasktrain.spec.work import work_of
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import runs_in
from dasktrain.views.records import Describer
from dasktrain.views.repeats import leading


def run_folders(folder: str | os.PathLike[str]) -> list[RunFolder]:
    """`folder` itself if it is a run folder, or else the runs in `folder` and in `folder/runs`."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder")
    if (root / REPORTS).exists():
        return [RunFolder.find(root)]
    return [*runs_in(root), *runs_in(root / "runs")]


class Overview(NamedTuple):
    """A run's row in a list of runs."""

    status: str
    start: float
    steps: str
    trials: int
    best: str


def overview(describer: Describer) -> Overview:
    run, plans = describer.run, describer.run.inputs.plans
    best = ""
    for name, plan in plans.items():
        for setting in leading(run, name)[:1] if plan.objectives else ():
            mark = next(filter(None, map(run.outdated, setting.trials)), None)
            best = f"{name}: {setting.text(plan.objectives)}" + (f" ({mark})" if mark else "")
    return Overview(
        "crashed" if describer.has_crashed else describer.status,
        run.start_time or 0,
        f"{sum(map(run.is_finished, plans))}/{len(plans)}",
        sum(len(run.steps[name].trials) for name in plans),
        best,
    )


def find(
    settings: Mapping[str, Any] | None = None,
    folder: str | os.PathLike[str] = ".",
    *,
    step: str | None = None,
    unit: str | None = None,
    status: str | None = "finished",
) -> list[Record]:
    """The records, of all runs in `folder`, whose desc has these settings.

    Keys are dotted or nested. A value may be a lambda, which gets the setting and returns whether
    it matches. The trainer's defaults count as set. `unit` matches any part of a unit's name.

    Example:
        dasktrain.find({"model.width": 64, "trainer.optimizer.lr": lambda lr: lr < 0.01}, "runs")
    """
    wanted = list(_dotted(settings or {}, ""))
    if status not in (None, *get_args(Status)):
        raise InputError(f'there is no status "{status}"; {suggest(status, get_args(Status))}')
    candidates = []
    for run_folder in run_folders(folder):
        try:
            run = open_run(run_folder.root)
        except InputError as error:
            warnings.warn(f"a run was skipped: {error}", stacklevel=2)
            continue
        for name in run if step is None else run.keys() & {step}:
            candidates += [
                record
                for record in run[name].records
                if status in (None, record.status) and (unit is None or unit in (record.unit or ""))
            ]
    found = candidates
    for key, value in wanted:
        found = [record for record in found if _fits(_setting(record.desc, key), value)]
        if candidates and all(_setting(record.desc, key) is MISSING for record in candidates):
            warnings.warn(f'no record has the setting "{key}"; is it misspelt?', stacklevel=2)
    return found


def _dotted(settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value


def _setting(desc: dict[str, Any], key: str) -> Any:
    value = look_up(desc, key)
    if value is MISSING and key.startswith(f"{(work := work_of(desc)).settings_key}."):
        value = look_up(work.with_defaults(), key)
    return value


def _fits(value: Any, wanted: Any) -> bool:
    if value is MISSING:
        return False
    kind = value.get("type") if isinstance(value, dict) else value
    if not callable(wanted):
        return same(kind if isinstance(wanted, str) else value, wanted)
    name = getattr(wanted, "__name__", "<lambda>")
    names_code = isinstance(kind, str) and is_reference(kind)
    # A class, or a named function where the setting names code, is not a predicate: it is the code
    # that is looked for, such as the model class, and is matched by its name.
    if isinstance(wanted, type) or (names_code and name != "<lambda>"):
        return names_code and re.split(r"[:.]", str(kind).partition("@")[0])[-1] == name
    return bool(wanted(value))
