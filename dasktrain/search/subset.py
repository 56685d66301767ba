"""A subset of a long search's trials, for a sampler whose cost grows with their number."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from dasktrain.search.ranking import Entry, costs, fronts
from dasktrain.search.standings import Score
from dasktrain.search.view import Search, SearchTrial

ALL_UP_TO = 1000
# The three sizes add up to over 250, beyond which Optuna always counts 25 trials as good.
_BEST = 30
_NEWEST = 30
_SAMPLED = 240


def representative_trials(search: Search) -> Sequence[SearchTrial]:
    """All trials, or beyond `ALL_UP_TO` the best, the newest, the running and a seeded sample."""
    trials = search.trials
    if len(trials) <= ALL_UP_TO:
        return trials
    rng = random.Random(search.seed)
    older = len(trials) - _NEWEST
    # Draw one trial per equal interval. `random()` is the same in every version of Python.
    places = {int((interval + rng.random()) * older / _SAMPLED) for interval in range(_SAMPLED)}
    places.update(range(older, len(trials)))
    for number in (*_best(search), *search._ranking(_running)):
        places.add(bisect.bisect_left(trials, number, key=lambda trial: trial.number))
    return [trials[place] for place in sorted(places)]


def _best(search: Search) -> list[int]:
    if len(search.objectives) > 1:
        return _best_fronts(search)
    (objective,) = search.objectives.items()
    return list(itertools.islice(search._ranking(_Merit(*objective)), _BEST))


def _best_fronts(search: Search) -> list[int]:
    """The trials of the best Pareto fronts. One that does not fit is thinned, keeping its ends."""
    finished = (trial for trial in search.trials if trial.status == "finished")
    scored = ((costs(trial.performance, search.objectives), trial.number) for trial in finished)
    best: list[int] = []
    for front in fronts([Entry(each, number, "") for each, number in scored if each]):
        count = min(_BEST - len(best), len(front))
        best += [front[i * (len(front) - 1) // max(1, count - 1)].number for i in range(count)]
        if len(best) == _BEST:
            break
    return best


def _running(trial: SearchTrial) -> Score | None:
    return () if trial.status == "running" else None


@dataclass(frozen=True)
class _Merit:
    """Ranks finished trials first, and then paused and pruned ones by their last epoch."""

    metric: str
    direction: str

    def __call__(self, trial: SearchTrial) -> Score | None:
        if trial.status == "finished":
            epoch, value = math.inf, trial.performance.get(self.metric, math.nan)
        elif trial.status in ("paused", "pruned") and trial.curve:
            epoch, value = max(trial.curve.items())
        else:
            return None
        cost = value if self.direction == "min" else -value
        return (-epoch, cost) if math.isfinite(cost) else None
