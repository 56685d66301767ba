"""Which parameters of a search mattered.

Trials are sorted from best to worst, and scikit-learn's extremely randomized trees learn a trial's
rank from its parameters. A parameter's importance is the error that shuffling it adds, for trials
that the trees have not seen. That counts what parameters do only together, which fANOVA's main
effects and PED-ANOVA leave out. Ranks let pruned and failed trials count, and keep one huge loss
from deciding everything.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.plain import value_key
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.space import Domain

LEAST_TRIALS = 12
_MOST_TRIALS, _MOST_CELLS = 2000, 20_000
"""A search with more trials, or more trials times keys, is judged by a random sample."""
_FOLDS, _TREES, _SHUFFLED_ROWS = 6, 24, 300
_STANDARD_ERRORS = 3
"""An effect is significant (`is_clear`) if it lies this many standard errors above 0."""

Merit = tuple[int, int, float]
"""A trial's sort key, lower being better: (status rank, -epochs if pruned, score to minimize)."""
_FINISHED, _CUT_SHORT, _FAILED = range(3)


class Effect(NamedTuple):
    key: str
    share: float
    """The share of the rank variance that involves the parameter, alone or with others."""
    is_clear: bool


class Importance(NamedTuple):
    """The parameters' effects on one objective, and the trials that the estimate is based on."""

    effects: list[Effect]
    """The effects, largest first. Empty if the trials are too few, or all did equally well."""
    finished: int
    cut_short: int
    failed: int


@dataclass(frozen=True)
class Evidence:
    """The trials' points and merits for one objective. Another thread may make the estimate."""

    domains: Mapping[str, Domain]
    points: list[dict[str, Any]]
    merits: list[Merit]

    def importance(self) -> Importance:
        is_enough = len(self.merits) >= LEAST_TRIALS and len(set(self.merits)) > 1
        counts = Counter(merit[0] for merit in self.merits)
        effects = _effects(self) if is_enough else []
        return Importance(effects, counts[_FINISHED], counts[_CUT_SHORT], counts[_FAILED])


def evidence_of(plan: StepPlan, trials: Sequence[TrialState]) -> list[Evidence]:
    """The evidence for each objective, if the step is a search over several parameters."""
    if plan.step.type != "search" or len(plan.domains) < 2:
        return []
    most = min(_MOST_TRIALS, _MOST_CELLS // len(plan.domains))
    # At random, as every nth trial of a grid would have the same value of its last key.
    trials = random.Random(0).sample(trials, min(most, len(trials)))
    found = []
    for metric in plan.objectives:
        merits = {trial: merit for trial in trials if (merit := _merit(plan, trial, metric))}
        found.append(Evidence(plan.domains, [t.plan.hps for t in merits], list(merits.values())))
    return found


def importances(plan: StepPlan, trials: Sequence[TrialState]) -> list[Importance]:
    return [each.importance() for each in evidence_of(plan, trials)]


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


def _column(key: str, domain: Domain, points: Sequence[Mapping[str, Any]]) -> list[float]:
    """The key's values as ranks. A point that lacks a conditional key gets another's at random.

    A mark for the absence would give the key the credit for the key in its `when`.
    """
    values = [point[key] for point in points if key in point]
    if not all(type(value) in (int, float) for value in values):
        order = {value_key(choice): place for place, choice in enumerate(domain.choice or ())}
        values = [order.get(value_key(value), -1) for value in values]
    ranks, chance = _ranks(values) or [0.0], random.Random(key)
    own = iter(ranks)
    return [next(own) if key in point else chance.choice(ranks) for point in points]


def _effects(evidence: Evidence) -> list[Effect]:
    import numpy as np
    from sklearn.ensemble import ExtraTreesRegressor

    columns = [_column(key, domain, evidence.points) for key, domain in evidence.domains.items()]
    inputs, ranks = np.array(columns).T, np.array(_ranks(evidence.merits))
    added, generator = np.zeros_like(inputs), np.random.default_rng(0)
    for fold in range(_FOLDS):
        unseen = np.arange(len(ranks)) % _FOLDS == fold
        trees = ExtraTreesRegressor(_TREES, random_state=fold).fit(inputs[~unseen], ranks[~unseen])
        rows, times = inputs[unseen], math.ceil(_SHUFFLED_ROWS / unseen.sum())
        plain = (trees.predict(rows) - ranks[unseen]) ** 2
        for key in range(len(columns)):
            shuffled = np.tile(rows, (times, 1))
            shuffled[:, key] = generator.choice(inputs[:, key], len(shuffled))
            errors = (trees.predict(shuffled).reshape(times, -1) - ranks[unseen]) ** 2
            added[unseen, key] = errors.mean(axis=0) - plain
    means, doubts = added.mean(axis=0), added.std(axis=0, ddof=1) / math.sqrt(len(ranks))
    shares = (means / (2 * ranks.var())).clip(0, 1)  # Jansen's estimate of the total effect
    is_clear = means > _STANDARD_ERRORS * doubts + 1e-12
    effects = map(Effect, evidence.domains, shares.tolist(), is_clear.tolist())
    return sorted(effects, key=lambda effect: -effect.share)
