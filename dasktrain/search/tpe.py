"""Optuna's TPE, made stateless: each proposal replays the search so far."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import random
import warnings
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages import InMemoryStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from dasktrain.search.ranking import Entry, costs, fronts
from dasktrain.search.view import Score, Search, SearchTrial
from dasktrain.spec.plain import same
from dasktrain.spec.schema.algorithms import TpeSettings
from dasktrain.spec.schema.space import Domain, Point

_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}
ALL_UP_TO = 1000
# The three sizes add up to over 250, beyond which Optuna always counts 25 trials as good.
_BEST = 30
_NEWEST = 30
_SAMPLED = 240


class TpeSampler:
    def __init__(self, settings: TpeSettings) -> None:
        self._settings = settings
        self._converted: dict[int, tuple[SearchTrial, FrozenTrial | None]] = {}
        """A cache of conversions to Optuna's trials: by number, the input and its result."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)

    def propose(self, search: Search) -> Point:
        distributions = {key: _distribution(domain) for key, domain in search.space.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(
                seed=search.seed,
                n_startup_trials=self._settings.startup_trials,
                multivariate=self._settings.multivariate,
                constant_liar=True,
            )
        directions = [_DIRECTIONS[direction] for direction in search.objectives.values()]
        replayed = (self._replay(t, search, distributions) for t in representative_trials(search))
        storage = _Replaying([trial for trial in replayed if trial is not None])
        study = optuna.create_study(
            storage=storage, sampler=sampler, directions=directions, study_name="search"
        )
        asked = study.ask()
        point: Point = {}
        for key, domain in search.space.items():
            if not domain.applies(point):
                continue
            if domain.choice is not None:
                point[key] = domain.choice[asked.suggest_categorical(key, _indices(domain))]
            elif domain.steps:
                point[key] = domain.steps[asked.suggest_int(key, 0, len(domain.steps) - 1)]
            else:
                suggest = asked.suggest_float if domain.is_continuous else asked.suggest_int
                point[key] = suggest(key, domain.low, domain.high, log=domain.is_log)
        return point

    def _replay(
        self, trial: SearchTrial, search: Search, distributions: dict[str, BaseDistribution]
    ) -> FrozenTrial | None:
        known = self._converted.get(trial.number)
        if known is None or (known[0] is not trial and known[0] != trial):
            known = self._converted[trial.number] = trial, _as_optuna(trial, search, distributions)
        return known[1]


class _Replaying(InMemoryStorage):
    """An Optuna storage that serves past trials without the deep copies of `add_trials`.

    Those copies cost more than TPE does. Only the new trial is stored, and so has the number 0.
    """

    def __init__(self, past: list[FrozenTrial]) -> None:
        super().__init__()
        self._past = past

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        past = self._past if states is None else [t for t in self._past if t.state in states]
        stored = super().get_all_trials(study_id, deepcopy, states)
        return stored + (copy.deepcopy(past) if deepcopy else past)


def _as_optuna(
    trial: SearchTrial, search: Search, distributions: dict[str, BaseDistribution]
) -> FrozenTrial | None:
    values = [trial.performance.get(metric, math.nan) for metric in search.objectives]
    outcome: dict[str, Any]
    if trial.status in ("unstarted", "running"):
        outcome = {"state": TrialState.RUNNING}
    elif trial.status == "finished" and all(map(math.isfinite, values)):
        outcome = {"state": TrialState.COMPLETE, "values": values}
    elif trial.status == "stopped":
        return None
    else:
        # Optuna ranks a pruned trial that has no values as the worst. A failed trial is given that
        # form, so that TPE avoids its region.
        use_curve = trial.status in ("paused", "pruned") and len(values) == 1
        outcome = {
            "state": TrialState.PRUNED,
            "intermediate_values": dict(trial.curve) if use_curve else {},
        }
    params = {key: _for_optuna(search.space[key], value) for key, value in trial.hps.items()}
    used = {key: distributions[key] for key in params}
    converted = optuna.trial.create_trial(params=params, distributions=used, **outcome)
    converted.number = trial.number + 1  # TPE weighs trials by this order
    return converted


def _for_optuna(domain: Domain, value: Any) -> Any:
    if domain.choice is not None:
        return [same(value, choice) for choice in domain.choice].index(True)
    return domain.steps.nearest(value) if domain.steps else value


def _indices(domain: Domain) -> list[int]:
    """The indices of a choice's values, which Optuna gets in place of the values.

    Optuna would confuse `True` with 1, and refuses a list as a value.
    """
    return list(range(len(domain.values)))


def _distribution(domain: Domain) -> BaseDistribution:
    if domain.choice is not None:
        return CategoricalDistribution(_indices(domain))
    if domain.steps:  # by index, since Optuna's own steps have rounding errors
        return IntDistribution(0, len(domain.steps) - 1)
    kind = FloatDistribution if domain.is_continuous else IntDistribution
    return kind(domain.low, domain.high, log=domain.is_log)


# TPE's cost grows with the number of trials, so a long search replays only a subset.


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
    """The trial numbers of the best Pareto fronts. The last is subsampled, keeping its ends."""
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
