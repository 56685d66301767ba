"""A comparison as one HTML file that works offline: its tables, and the best trials' curves."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from html import escape
from typing import Any

from dasktrain.results.comparing import Comparison, Section
from dasktrain.results.report.page import fill_template
from dasktrain.views.records import names_in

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
    for run, trial in enumerate(comparison.best_of(step)):
        if trial is None:
            continue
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
