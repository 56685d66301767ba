"""The JSON and CSV files of a run. They are made from its state, and never read back."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.core.cause import cause
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.load.yaml_file import to_yaml
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import Describer, finite, to_json

_KEPT_RECORD_FILE = re.compile(r"(desc|hps|performance)_\d+\.json")
_LEADING_COLUMNS = ("worker_id", "status", "unit", "repeat", "current_epoch")
_TRAILING_COLUMNS = ("parent", "attempts", "host", "start_time", "end_time", "message")
_SIGNED_NUMBER = re.compile(r" *[-+][\d.,]+([eE][-+]?\d+)? *")


@dataclass
class _Rendered:
    """A trial's cached JSON and CSV row. Of thousands of trials, few change between two writes."""

    key: object
    """The state that the trial was rendered from. A change makes the cache entry stale."""
    json: str
    cells: dict[tuple[int, str], str]
    """The CSV cells, by column group (0 leading, 1 metrics, 2 hps, 3 trailing) and name."""
    columns: object = None
    """The metric and hp columns that `row` was made for."""
    row: str = ""


@dataclass
class Changes:
    """The files that `Views.render` wants written or removed.

    `write` touches none of the run's state, so it can run in another thread.
    """

    files: dict[Path, Sequence[str]] = field(default_factory=dict)
    current: dict[Path, set[str]] = field(default_factory=dict)
    """For each step folder, the record files to keep. Any other record files there are deleted."""

    def write(self) -> None:
        for path, parts in self.files.items():
            with (
                disk.replacing(path) as partial,
                partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                file.writelines(parts)
        for folder, names in self.current.items():
            for path in folder.iterdir():
                if _KEPT_RECORD_FILE.fullmatch(path.name) and path.name not in names:
                    disk.remove(path)


class Views:
    def __init__(self, folder: RunFolder, run: RunState) -> None:
        self._folder = folder
        self._run = run
        self._inputs: Inputs | None = None
        self._versions: dict[str, object] = {}
        self._trials: dict[TrialState, _Rendered] = {}
        self._steps: dict[str, tuple[str, list[str]]] = {}
        self._published: dict[Path, dict[TrialState, int]] = {}

    def render(self) -> Changes:
        changes, describer = Changes(), Describer(self._folder, self._run, alive=True)
        names = list(self._run.inputs.plans)
        if self._inputs is not self._run.inputs:  # at first, and after `dasktrain set`
            self._inputs, self._versions, self._trials = self._run.inputs, {}, {}
            changes.files[self._folder.pipeline] = [to_yaml(self._run.inputs.stored.pipeline)]
        for name in names:
            if self._versions.get(name) != self._run.steps[name].version:
                self._versions[name] = self._run.steps[name].version
                self._render_step(name, describer, changes)
        if changes.files:
            changes.files[self._folder.output / "reports.json"] = self._reports(names)
        return changes

    def _render_step(self, name: str, describer: Describer, changes: Changes) -> None:
        step, output = self._run.steps[name], self._folder.step_output(name)
        summary, record = describer.step(name), describer.recorder(name)
        kept = [step.trials[number] for number in summary["best_models"]]
        published = set(kept) if summary["status"] == "finished" else set()
        rendered = []
        for trial in step.trials.values():
            # An unfinished trial is shown as stopped once its step is, with no event of its own.
            key = (trial.version, trial in published, trial.has_ended or summary["status"])
            if trial not in self._trials or self._trials[trial].key != key:
                described = record(trial)
                self._trials[trial] = _Rendered(key, to_json(described), _cells(described))
            rendered.append(self._trials[trial])
        self._steps[name] = (to_json(summary), [trial.json for trial in rendered])
        if not step.revision:
            return
        changes.files[output / "reports.json"] = self._reports([name])
        changes.files[output / "trials.csv"] = _trials_csv(rendered)
        if aside := [*step.archived, *step.set_aside.values()]:
            changes.files[output / "set_aside.json"] = [to_json(list(map(record, aside)), indent=1)]
        elif (output / "set_aside.json").exists():
            changes.files[output / "set_aside.json"] = ["[]\n"]
        self._render_kept(output, kept, changes)

    def _render_kept(self, output: Path, kept: list[TrialState], changes: Changes) -> None:
        written = self._published.get(output, {})
        self._published[output] = {trial: trial.version for trial in kept}
        changes.current[output] = set()
        rows = [_csv_row(("worker_id", "performance", "desc"))]
        changes.files[output / "output.csv"] = rows
        for trial in kept:
            performance, desc = finite(trial.performance), trial.plan.desc
            cells = (to_json(value, sort_keys=True) for value in (performance, desc))
            rows.append(_csv_row((str(trial.number), *cells)))
            parts = {"desc": desc, "hps": trial.plan.hps, "performance": performance}
            for part, value in parts.items():
                path = output / f"{part}_{trial.number}.json"
                changes.current[output].add(path.name)
                if written.get(trial) != trial.version:
                    changes.files[path] = [to_json(value, indent=2, sort_keys=True), "\n"]

    def _reports(self, names: list[str]) -> list[str]:
        lists = {"_steps_": [self._steps[name][0] for name in names]}
        lists |= {name: self._steps[name][1] for name in names}
        parts: list[str] = []
        for name, items in lists.items():
            parts += [",\n " if parts else "{\n ", to_json(name), ": ["]
            for position, item in enumerate(items):
                parts += [",\n  " if position else "\n  ", item]
            parts.append("\n ]")
        return [*parts, "\n}\n"]


def publish_models(folder: RunFolder, name: str, kept: Iterable[TrialState]) -> None:
    """Link each kept trial's weights as `model_N.pt` in the step's folder, and remove old links."""
    models = {folder.kept_model(name, trial): folder.weights(name, trial) for trial in kept}
    for path in folder.step_output(name).glob("model_*"):
        if path not in models and re.fullmatch(r"model_\d+(\..*)?", path.name):
            disk.remove(path)
    for model, weights in models.items():
        if weights and model and not (model.exists() and model.samefile(weights)):
            disk.link_or_copy(weights, model)


def _cells(record: dict[str, Any]) -> dict[tuple[int, str], str]:
    parent, message = record["parent"], record["message"]
    record = record | {
        "parent": parent and f"{parent['step_name']}/{parent['worker_id']}",
        "message": message and cause(message),
    }
    groups = [
        {name: record[name] for name in _LEADING_COLUMNS},
        record["performance"],
        record["hps"],
        {name: record[name] for name in _TRAILING_COLUMNS},
    ]
    if record["outdated"]:  # only a step that has such trials gets the column
        groups[-1]["outdated"] = record["outdated"]
    return {
        (group, name): as_cell(value)
        for group, values in enumerate(groups)
        for name, value in values.items()
    }


def _trials_csv(trials: list[_Rendered]) -> list[str]:
    fixed = [(0, name) for name in _LEADING_COLUMNS], [(3, name) for name in _TRAILING_COLUMNS]
    varying = sorted(set().union(*(trial.cells for trial in trials)) - {*fixed[0], *fixed[1]})
    columns = [*fixed[0], *varying, *fixed[1]]
    for trial in trials:
        if trial.columns != varying:
            trial.row = _csv_row([trial.cells.get(column, "") for column in columns])
        trial.columns = varying
    taken = {*_LEADING_COLUMNS, *_TRAILING_COLUMNS}
    header = [f"performance.{n}" if group == 1 and n in taken else n for group, n in columns]
    return [_csv_row(map(as_cell, header)), *(trial.row for trial in trials)]


def _csv_row(cells: Iterable[str]) -> str:
    text = io.StringIO()
    # The writer quotes a cell for a CR or LF only if its line terminator has that character. The
    # row is therefore written with the default CRLF, which is then replaced.
    csv.writer(text).writerow(cells)
    return text.getvalue()[:-2] + "\n"


def as_cell(value: Any) -> str:
    if type(value) in (int, float):
        return repr(value)
    if not isinstance(value, str):
        return "" if value is None else to_json(value)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value


def as_copied_cell(text: str) -> str:
    """A cell copied from another table as text, with formulas escaped but signed numbers intact."""
    return text if _SIGNED_NUMBER.fullmatch(text) else as_cell(text)
