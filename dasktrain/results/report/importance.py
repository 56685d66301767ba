"""Which parameters of a search mattered.

Trials are sorted from best to worst, and a parameter's importance is the share of the variance of
their ranks that it explains. Ranks let pruned and failed trials count, and keep one huge loss
from deciding everything. Optuna's estimators are not used, because importing them takes over a
second where scikit-learn is installed, and the master would pay that at the end of every search.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.plain import value_key
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.space import Domain

LEAST_TRIALS = 12
_MOST_TRIALS = 2000
"""A larger search is judged by an even sample of its trials."""
_MOST_BINS = 10
_STANDARD_ERRORS = 3
"""An effect is significant (`is_clear`) if it lies this many standard errors above chance."""

Merit = tuple[int, int, float]
"""A trial's sort key, lower being better: (status rank, -epochs if pruned, score to minimize)."""
_FINISHED, _CUT_SHORT, _FAILED = range(3)


class Effect(NamedTuple):
    key: str
    share: float
    """The share of rank variance explained, beyond chance and the more important parameters."""
    is_clear: bool


class Importance(NamedTuple):
    """The parameters' effects on one objective, and the trials that the estimate is based on."""

    effects: list[Effect]
    """The effects, largest first. Empty if the trials are too few, or all did equally well."""
    finished: int
    cut_short: int
    failed: int


def importances(plan: StepPlan, trials: Sequence[TrialState]) -> list[Importance]:
    """The importances for each objective, if the step is a search over several parameters."""
    if plan.step.type != "search" or len(plan.domains) < 2:
        return []
    if len(trials) > _MOST_TRIALS:
        trials = [trials[i * len(trials) // _MOST_TRIALS] for i in range(_MOST_TRIALS)]
    return [_importance(plan, trials, metric) for metric in plan.objectives]


def _importance(plan: StepPlan, trials: Sequence[TrialState], metric: str) -> Importance:
    merits = {trial: merit for trial in trials if (merit := _merit(plan, trial, metric))}
    effects = []
    if len(merits) >= LEAST_TRIALS and len(set(merits.values())) > 1:
        bins = {key: _bins(key, domain, merits) for key, domain in plan.domains.items()}
        effects = _effects(bins, _ranks(list(merits.values())))
    counts = Counter(merit[0] for merit in merits.values())
    return Importance(effects, counts[_FINISHED], counts[_CUT_SHORT], counts[_FAILED])


def _merit(plan: StepPlan, trial: TrialState, metric: str) -> Merit | None:
    """A trial's sort key, or `None` if it says nothing about the metric.

    The scores of pruned trials are compared only if they come from the same epoch.
    """
    if trial.status == "error":
        return _FAILED, 0, 0.0
    # How far a pruned trial got reflects only the first objective.
    is_cut_short = trial.status in ("pruned", "paused") and metric == next(iter(plan.objectives))
    score = (trial.performance or trial.last_metrics).get(metric)
    if score is None or not (trial.status == "finished" or is_cut_short):
        return None
    if not math.isfinite(score):
        return _FAILED, 0, 0.0
    cost = score if plan.objectives[metric] == "min" else -score
    return (_CUT_SHORT, -trial.epoch, cost) if is_cut_short else (_FINISHED, 0, cost)


def _ranks(values: Sequence[Any]) -> list[float]:
    """Each value's rank, between 0 and 1. Equal values share their mean rank."""
    ranks, below = {}, 0
    for value, count in sorted(Counter(values).items()):
        ranks[value] = (below + count / 2) / len(values)
        below += count
    return [ranks[value] for value in values]


def _bins(key: str, domain: Domain, trials: Iterable[TrialState]) -> list[Hashable]:
    """Each trial's bin: its choice, or its quantile of a range. `None` if it lacks the key."""
    points = [trial.plan.hps for trial in trials]
    values = [point[key] for point in points if key in point]
    bins: Iterable[Hashable]
    if domain.choice or not all(isinstance(value, int | float) for value in values):
        bins = map(value_key, values)
    else:
        count = min(_MOST_BINS, math.isqrt(len(values)))
        is_few = len(set(values)) <= count
        bins = values if is_few else (int(rank * count) for rank in _ranks(values))
    remaining = iter(bins)
    return [next(remaining) if key in point else None for point in points]


def _effects(bins: dict[str, list[Hashable]], ranks: list[float]) -> list[Effect]:
    """Estimate the effects stepwise: fit the strongest parameter, and repeat on the residuals.

    A sampler narrows all parameters at once, so an irrelevant one correlates with a relevant one.
    Judged alone, it would get credit for the other's effect.
    """
    residuals = [rank - 0.5 for rank in ranks]
    total, remaining, effects = _squares(residuals), dict(bins), []
    while remaining:
        fits = {key: _fit(each, residuals) for key, each in remaining.items()}
        key = max(fits, key=lambda key: (fits[key].is_clear, fits[key].explained))
        if not fits[key].is_clear:
            effects += [Effect(k, fit.explained / total, False) for k, fit in fits.items()]
            break
        effects.append(Effect(key, fits[key].explained / total, True))
        means = fits[key].means
        residuals = [
            r - means.get(each, 0) for r, each in zip(residuals, remaining.pop(key), strict=True)
        ]
    return sorted(effects, key=lambda effect: (not effect.is_clear, -effect.share))


class _Fit(NamedTuple):
    means: dict[Hashable, float]
    explained: float
    """The between-bin sum of squares, minus the amount expected by chance."""
    is_clear: bool


def _fit(bins: list[Hashable], residuals: list[float]) -> _Fit:
    """A one-way analysis of variance, over the trials that have the key.

    The effect of having a conditional key at all is credited to the key in its `when`.
    """
    having = [(b, residual) for b, residual in zip(bins, residuals, strict=True) if b is not None]
    centre = sum(residual for _, residual in having) / (len(having) or 1)
    residuals = [residual - centre for _, residual in having]
    groups: dict[Hashable, list[float]] = defaultdict(list)
    for each, residual in having:
        groups[each].append(residual - centre)
    means = {each: sum(group) / len(group) for each, group in groups.items()}
    freedom, total = len(groups) - 1, _squares(residuals)
    if freedom < 1 or len(groups) == len(residuals) or total < 1e-9:
        return _Fit(means, 0.0, False)
    between = sum(len(groups[each]) * mean**2 for each, mean in means.items())
    noise = (total - between) / (len(residuals) - len(groups))
    # For random bins, `between / variance` is close to chi-squared, whose variance is 2 * freedom.
    variance = total / (len(residuals) - 1)
    is_clear = between / variance > freedom + _STANDARD_ERRORS * math.sqrt(2 * freedom)
    return _Fit(means, max(0.0, between - freedom * noise), is_clear)


def _squares(values: list[float]) -> float:
    return sum(value * value for value in values)
