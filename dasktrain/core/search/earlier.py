"""The earlier trials that a search learns from under `learn_from`. They are never ranked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.ranking import first_sign
from dasktrain.spec.pipeline import SET_ASIDE
from dasktrain.spec.plain import MISSING, look_up
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.space import Point, Space

_BEST_POINTS = 3

Result = tuple[Point, float]
"""An earlier trial's hyperparameters, and a cost that compares only with those of its source."""


def results_of(
    trials: Iterable[TrialState], plan: StepPlan, objectives: Mapping[str, str]
) -> list[Result]:
    """Each trial's values for the keys that `plan` searches, with its result or its best report.

    A key that the trial's own search did not vary has the value that its settings gave it, if any.
    """
    results, metric, sign = [], next(iter(objectives)), first_sign(objectives)
    for trial in trials:
        rows = [trial.performance] if trial.performance else trial.history
        if trial.status != "error" and (values := [row[metric] for row in rows if metric in row]):
            found = {k: trial.plan.hps.get(k, look_up(trial.plan.desc, k)) for k in plan.domains}
            point = {key: value for key, value in found.items() if value is not MISSING}
            finite = (sign * value for value in values if math.isfinite(value))
            results.append((point, min(finite, default=math.inf)))
    return results


def uncopied_runs(step: StepState | None, plan: StepPlan) -> list[str]:
    """The runs in `learn_from` whose results the step's journal does not hold yet."""
    copied = step.earlier if step else {}
    return [name for name in plan.step.learn_from if name != SET_ASIDE and name not in copied]


def earlier_results(step: StepState, plan: StepPlan) -> dict[str, list[Result]]:
    """For each source of `learn_from`, its results that lie in the space, best first."""
    sources = dict(step.earlier)
    if SET_ASIDE in plan.step.learn_from:
        sources[SET_ASIDE] = results_of(step.set_aside.values(), plan, plan.objectives)
    return {name: within(plan.space, sources.get(name, ())) for name in plan.step.learn_from}


def best_points(sources: Iterable[Sequence[Result]]) -> list[Point]:
    """The points to try first: the best few of each source, taken in turn."""
    best = (source[:_BEST_POINTS] for source in sources)
    return [point for point, _ in filter(None, itertools.chain(*itertools.zip_longest(*best)))]


def within(space: Space, results: Iterable[Result]) -> list[Result]:
    """The results that the space allows, best first. A point may lack some of the keys."""
    allowed = []
    for values, cost in results:
        point: Point = {}
        for key, domain in space.domains.items():
            if key in values and domain.applies(point):
                point[key] = values[key]
        fits = all(value in space.domains[key] for key, value in point.items())
        if point and fits and not space.forbids(point):
            allowed.append((point, cost))
    return sorted(allowed, key=lambda result: result[1])
