"""Comparing runs: their best trials' scores and differing settings, as tables or an HTML page."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.results.report.page import fill_template
from dasktrain.results.run import describe
from dasktrain.spec.plain import digest
from dasktrain.spec.planning.changes import result_settings
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader
from dasktrain.views.figures import figure, with_deviation
from dasktrain.views.records import Describer, names_in
from dasktrain.views.repeats import Setting, has_repeats, leading

ABSENT = "-"
_MOST_FILES = _MOST_SETTINGS = 20
_DIGITS = 5


class Row(NamedTuple):
    name: str
    cells: list[str]
    """The row's text for each run."""
    best: frozenset[int] = frozenset()
    """The indexes of the runs with the best value, if the row's metric is their objective."""


class Section(NamedTuple):
    title: str
    rows: list[Row]
    if_empty: str = ""


@dataclass(frozen=True)
class Comparison:
    runs: list[Describer]

    @classmethod
    def of(cls, paths: Sequence[Path]) -> Comparison:
        folders = [RunFolder.find(path) for path in paths]
        if len(set(folders)) < max(2, len(folders)):
            raise InputError("name two or more runs, each once")
        return cls([describe(RunReader(folder)) for folder in folders])

    @property
    def labels(self) -> list[str]:
        roots = [each.folder.root for each in self.runs]
        shared = os.path.commonpath([root.parent for root in roots])
        return [os.path.relpath(root, shared) for root in roots]

    @property
    def steps(self) -> list[str]:
        """The names of the steps of all runs. Steps of different runs are matched by name."""
        return names_in([each.run.inputs.plans for each in self.runs])

    def leading(self, step: str) -> list[list[Setting]]:
        return [leading(e.run, step) if step in e.run.inputs.plans else [] for e in self.runs]

    def sections(self) -> Iterator[Section]:
        yield Section("runs", [Row("status", [each.status for each in self.runs])])
        for step in self.steps:
            yield Section(f"step {step}", list(self._step_rows(step)))
        inputs = [each.run.inputs for each in self.runs]
        settings = _differing([dict(_leaves(result_settings(each.plans), "")) for each in inputs])
        settings = list(filter(self._differs_where_set, settings))
        yield Section("settings that differ", settings, "none")
        files = [
            run.inputs.stored.sources
            | {name: stamp[2] for name, stamp in (run.files_read | run.inputs.stored.files).items()}
            for run in (each.run for each in self.runs)
        ]
        hashes = [{name: sha256[:8] for name, sha256 in each.items()} for each in files]
        rows = sorted(_differing(hashes), key=lambda row: not row.name.endswith(".py"))
        if more := rows[_MOST_FILES:]:
            rows[_MOST_FILES:] = [Row(f"and {len(more):,} more", [""] * len(self.runs))]
        yield Section("code and data that differ", rows, "none")
        versions = [
            {name: pin[0] for pins in each.run.libraries.values() for name, pin in pins.items()}
            for each in self.runs
        ]
        if rows := [row for row in _differing(versions) if ABSENT not in row.cells]:
            yield Section("libraries that differ", rows)

    def _differs_where_set(self, row: Row) -> bool:
        """Whether a setting still differs when the runs that lack its step are ignored."""
        steps = (step for step in self.steps if f"{row.name}.".startswith(f"steps.{step}."))
        if (step := max(steps, key=len, default=None)) is None or row.name == f"steps.{step}":
            return True
        having = (step in each.run.inputs.plans for each in self.runs)
        return len({cell for cell, has in zip(row.cells, having, strict=True) if has}) > 1

    def _rows_of(self, run: int, trial: TrialState) -> str:
        """A hash of the data, split and folds that a trial is scored on."""
        desc, state = trial.plan.desc, self.runs[run].run
        shared = set(state.files_read).intersection(*(each.run.files_read for each in self.runs))
        files = {name: state.files_read[name] for name in shared} | state.inputs.stored.files
        # The user's own code may take its rows from any file that it reads.
        named = tuple(path for _, path in trial.work.data_paths()) or ("",)
        hashes = sorted(stamp[2] for name, stamp in files.items() if name.startswith(named))
        return digest(desc.get("data"), desc["data_seed"], trial.plan.folds, hashes)

    def _step_rows(self, step: str) -> Iterator[Row]:
        plans = [each.run.inputs.plans.get(step) for each in self.runs]
        summaries = [each.step(step) if step in each.run.inputs.plans else {} for each in self.runs]
        for name, key in (("status", "status"), ("trials", "num_models"), ("epochs", "num_epochs")):
            yield Row(name, [str(each.get(key, ABSENT)) for each in summaries])
        trials = (
            each.run.steps[step].trials if plan else {}
            for each, plan in zip(self.runs, plans, strict=True)
        )
        if any(failed := [sum(t.status == "error" for t in each.values()) for each in trials]):
            yield Row("failed", list(map(str, failed)))
        ranked = self.leading(step)
        bests = [next(iter(settings), None) for settings in ranked]
        # A step without objectives ranks nothing, so its first trial is no better than the others.
        are_ranked = (bool(plan and plan.objectives) for plan in plans)
        yield Row("best", list(map(_title, self.runs, bests, are_ranked)))
        goals = [plan.objectives for plan in plans if plan]
        scores = [best.scores if best else {} for best in bests]
        metrics = names_in([*goals, *scores])
        spreads = {f"{metric}_std" for metric in metrics}.difference(*goals)
        for metric in (metric for metric in metrics if metric not in spreads):
            directions = {each[metric] for each in goals if metric in each}
            values = [each.get(metric) for each in scores]
            cells = [_with_spread(each, metric) for each in scores]
            yield Row(metric, cells, _best_among(values, directions))
        if any(best and best.size for best in bests):
            yield Row("mean of", [best.size or "n=1" if best else ABSENT for best in bests])
        if len({self._rows_of(run, best.trials[0]) for run, best in enumerate(bests) if best}) > 1:
            yield Row("data or split", ["differs" if best else ABSENT for best in bests])
        hps = [best.trials[0].plan.hps if best else {} for best in bests]
        for key in names_in(hps):
            yield Row(key, [_shown(each[key], "null") if key in each else ABSENT for each in hps])
        yield from self._other_settings(plans, ranked)

    def _other_settings(
        self, plans: list[StepPlan | None], ranked: list[list[Setting]]
    ) -> Iterator[Row]:
        """In a step of repeats, the settings after each run's best."""
        columns = [
            [f"{each.name(run)}: {each.text(plan.objectives)}" for each in settings[1:]]
            if plan and has_repeats(plan)
            else []
            for run, plan, settings in zip(self.runs, plans, ranked, strict=True)
        ]
        rows = itertools.zip_longest(*columns, fillvalue=ABSENT)
        for place, cells in enumerate(itertools.islice(rows, _MOST_SETTINGS), 2):
            yield Row(f"setting {place}", list(cells))


def _title(run: Describer, best: Setting | None, is_ranked: bool) -> str:
    return ABSENT if best is None else best.name(run) + ("" if is_ranked else " (unranked)")


def _with_spread(scores: Mapping[str, float], metric: str) -> str:
    if metric not in scores:
        return ABSENT
    return with_deviation(scores[metric], scores.get(f"{metric}_std"), _DIGITS)


def _best_among(values: Sequence[float | None], directions: set[str]) -> frozenset[int]:
    finite = {run: x for run, x in enumerate(values) if x is not None and math.isfinite(x)}
    if len(directions) != 1 or len(set(finite.values())) < 2:
        return frozenset()
    best = (min if directions == {"min"} else max)(finite.values())
    return frozenset(run for run, value in finite.items() if value == best)


def _shown(value: Any, none: str = ABSENT) -> str:
    if isinstance(value, float):
        return figure(value, _DIGITS)
    return none if value is None else _exactly(value)


def _exactly(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isprintable() and value not in ("", ABSENT)
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            # `{type: adam}` and `adam` are one setting.
            yield from _leaves(item, key if name == "type" else f"{key}.{name}".lstrip("."))
    elif value is not None:
        yield key, _exactly(value)


def _differing(of_runs: Sequence[Mapping[str, str]]) -> list[Row]:
    rows = (Row(key, [each.get(key, ABSENT) for each in of_runs]) for key in names_in(of_runs))
    return [row for row in rows if len(set(row.cells)) > 1]


_MOST_METRICS = 12
_COLOURS = ("#3b82f6", "#e8780c", "#0f9d6b", "#9333ea", "#dc2626", "#0e9aa7", "#b58a00", "#6b7688")


def page_of(comparison: Comparison) -> bytes:
    title = escape(", ".join(comparison.labels))
    steps = {f"step {step}": step for step in comparison.steps}
    sections = [
        f'<section class="card"><h3>{escape(section.title)}</h3>{_table(section, comparison)}'
        + (_curves(comparison, steps[section.title]) if section.title in steps else "")
        + "</section>"
        for section in comparison.sections()
    ]
    return fill_template("comparison.html", title=title, sections="".join(sections))


def _table(section: Section, comparison: Comparison) -> str:
    if not section.rows:
        return f"<p class=quiet>{section.if_empty}</p>"
    head = "".join(f"<th>{escape(label)}</th>" for label in ("", *comparison.labels))
    body = "".join(
        f"<tr><th>{escape(row.name)}</th>"
        + "".join(
            f"<td><b>{escape(cell)}</b></td>" if run in row.best else f"<td>{escape(cell)}</td>"
            for run, cell in enumerate(row.cells)
        )
        + "</tr>"
        for row in section.rows
    )
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f"<div class=compared>{table}</div>"


def _curves(comparison: Comparison, step: str) -> str:
    plots = list(_plots(comparison, step))
    shown = "".join(
        f'<div data-plot="{escape(json.dumps(p))}"></div>' for p in plots[:_MOST_METRICS]
    )
    more = len(plots) - _MOST_METRICS
    note = f"<p class=quiet>{more} more metrics are not drawn.</p>" if more > 0 else ""
    return f"<div class=curves>{shown}</div>{note}"


def _plots(comparison: Comparison, step: str) -> Iterator[dict[str, Any]]:
    """A plot for each metric. Runs that count steps and runs that count epochs get one each."""
    plots: dict[tuple[str, str], list[dict[str, Any]]] = {}
    ranked = enumerate(comparison.leading(step))
    for run, trial in ((run, t) for run, each in ranked if each for t in each[0].finished):
        plan = comparison.runs[run].run.inputs.plans[step]
        axis = plan.step.progress or trial.axis
        names = names_in([plan.objectives, *trial.history])
        for metric in (name for name in names if name not in ("epoch", axis)):
            if rows := [row for row in trial.history if metric in row]:
                trace = {
                    # Plotly interprets HTML tags and entities in labels.
                    "name": escape(f"{comparison.labels[run]} #{trial.number}", quote=False),
                    "x": [row[trial.axis] for row in rows],
                    "y": [row[metric] if math.isfinite(row[metric]) else None for row in rows],
                    "mode": "lines+markers" if len(rows) <= 100 else "lines",
                    "line": {"color": _COLOURS[run % len(_COLOURS)]},
                    "marker": {"size": 4},
                }
                plots.setdefault((metric, axis), []).append(trace)
    for (metric, axis), traces in plots.items():
        yield {
            "metric": escape(metric, quote=False),
            "axis": escape(axis, quote=False),
            "traces": traces,
        }
