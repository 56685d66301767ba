"""The learning curves of a step, cut down to what a page can hold."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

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
    """The metrics' names, and a curve of each for as many of the first `trials` as fit."""
    found: dict[TrialState, dict[str, Curve]] = {}
    points = 0
    for trial in trials:
        if points >= POINTS_OF_A_STEP:
            break
        if trial.history:
            found[trial] = _curves_by_metric(trial, axis)
            points += sum(len(curve.places) for curve in found[trial].values())
    names = names_in(found.values())
    return names, {trial: [curves.get(name) for name in names] for trial, curves in found.items()}


def _curves_by_metric(trial: TrialState, axis: str) -> dict[str, Curve]:
    places: dict[str, list[float]] = defaultdict(list)
    values: dict[str, list[float]] = defaultdict(list)
    for row in trial.history:
        for name, value in row.items():
            if name not in ("epoch", axis):
                places[name].append(row[axis])
                values[name].append(value)
    return {name: _thinned(places[name], values[name]) for name in places}


def _thinned(places: list[float], values: list[float]) -> Curve:
    kept = range(len(values)) if len(values) <= POINTS_OF_A_CURVE else _extremes(values)
    rounded = [plain_score(float(f"{values[i]:.6g}")) for i in kept]
    return Curve([places[i] for i in kept], rounded, len(values))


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
