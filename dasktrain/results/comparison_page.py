"""A comparison as one HTML file that works offline: its tables, and the best trials' curves."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from dasktrain.results.comparing import Comparison, Section
from dasktrain.results.report.page import plotly_js

_HERE = Path(__file__).parent
_MOST_METRICS = 12
_POLICY = "default-src 'unsafe-inline' 'unsafe-eval' data: blob:"
_STYLE = """
.compared { overflow-x: auto; }
.compared table { width: 100%; border-collapse: collapse; }
.compared th, .compared td { text-align: left; padding: 3px 12px 3px 0; position: static; }
.compared tbody th { font-weight: 400; color: var(--quiet); width: 30%; }
.curves { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); }
"""
_SCRIPT = """
const text = getComputedStyle(document.body).color;
const grid = getComputedStyle(document.documentElement).getPropertyValue("--line");
for (const element of document.querySelectorAll("[data-plot]")) {
  const { metric, axis, traces } = JSON.parse(element.dataset.plot);
  const along = (title) => ({ title: { text: title }, gridcolor: grid, automargin: true });
  const layout = {
    height: 300, margin: { t: 10, r: 10, l: 10, b: 10 }, font: { color: text }, showlegend: true,
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    legend: { orientation: "h", y: 1, yanchor: "bottom" }, xaxis: along(axis), yaxis: along(metric),
  };
  Plotly.newPlot(element, traces, layout, { responsive: true, displayModeBar: false });
}
"""
_COLOURS = ("#3b82f6", "#e8780c", "#0f9d6b", "#9333ea", "#dc2626", "#0e9aa7", "#b58a00", "#6b7688")


def page_of(comparison: Comparison) -> bytes:
    title = escape(", ".join(comparison.labels))
    steps = {f"step {step}": step for step in comparison.steps}
    cards = [
        f'<section class="card"><h3>{escape(section.title)}</h3>{_table(section, comparison)}'
        + (_curves(comparison, steps[section.title]) if section.title in steps else "")
        + "</section>"
        for section in comparison.sections()
    ]
    style = (_HERE / "report" / "style.css").read_text("utf-8") + _STYLE
    before = (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<link rel="icon" href="data:,"><title>{title} · dasktrain</title><style>{style}</style>'
        f"</head><body><main><h1>{title}</h1><p class=quiet>Each step shows its best trial. "
        f"The best value of an objective is bold.</p>{''.join(cards)}</main><script>"
    )
    after = f'</script><script type="module">{_SCRIPT}</script></body></html>'
    return before.encode(errors="backslashreplace") + plotly_js() + after.encode()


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
    """One for each metric. Runs that count steps are drawn apart from those that count epochs."""
    plots: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run, trial in enumerate(comparison.best_of(step)):
        if trial is None:
            continue
        plan = comparison.runs[run].run.inputs.plans[step]
        axis = plan.step.progress or trial.axis
        names = dict.fromkeys([*plan.objectives, *(name for row in trial.history for name in row)])
        for metric in (name for name in names if name not in ("epoch", axis)):
            if rows := [row for row in trial.history if metric in row]:
                trace = {
                    # Plotly reads tags in text, and entities too.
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
