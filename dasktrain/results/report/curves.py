"""Learning curves for the report, thinned to what a page can draw."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from dasktrain.core.state.events import Metrics
from dasktrain.core.state.trial_state import TrialState
from dasktrain.results.report.values import plain_score
from dasktrain.views.records import names_in

POINTS_OF_A_CURVE = 250
"""A curve with more points is thinned to about this many."""
POINTS_OF_A_STEP = 150_000


class Curve(NamedTuple):
    """One metric of one trial. Each point is a report, and `places` has its epoch or step."""

    places: list[float]
    values: list[float | str | None]
    reported: int
    """How many points the curve had before it was thinned."""


def curves_of(
    trials: Iterable[TrialState], axis: str
) -> tuple[list[str], dict[TrialState, list[Curve | None]]]:
    """The metrics' names, and each trial's curves, until they total `POINTS_OF_A_STEP` points."""
    found: dict[TrialState, dict[str, Curve]] = {}
    points = 0
    for trial in trials:
        if points >= POINTS_OF_A_STEP:
            break
        if trial.history:
            metrics = (name for name in names_in(trial.history) if name not in ("epoch", axis))
            found[trial] = {metric: _curve(trial.history, metric, axis) for metric in metrics}
            points += sum(len(curve.places) for curve in found[trial].values())
    names = names_in(found.values())
    return names, {trial: [curves.get(name) for name in names] for trial, curves in found.items()}


def _curve(history: list[Metrics], metric: str, axis: str) -> Curve:
    rows = [row for row in history if metric in row]
    values = [row[metric] for row in rows]
    kept = range(len(values)) if len(values) <= POINTS_OF_A_CURVE else _extremes(values)
    rounded = [plain_score(float(f"{values[i]:.7g}")) for i in kept]
    return Curve([rows[i].get(axis, rows[i]["epoch"]) for i in kept], rounded, len(values))


def _extremes(values: list[float]) -> list[int]:
    """The indexes of both ends, and of each interval's min, max and first non-finite value.

    Taking every nth value instead would hide a spike, or the epochs in which a trial diverged.
    """
    kept = {0, len(values) - 1}
    length = math.ceil(2 * len(values) / POINTS_OF_A_CURVE)
    for start in range(0, len(values), length):
        interval = range(start, min(start + length, len(values)))
        finite = [i for i in interval if math.isfinite(values[i])]
        if finite:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(interval):
            kept.add(next(i for i in interval if not math.isfinite(values[i])))
    return sorted(kept)
