"""A sampler that fits a Gaussian process to the ranks of the trials."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dasktrain.search.ranking import sign_of
from dasktrain.search.samplers import draw, fraction_of, value_at
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.schema.algorithms import GpSettings
from dasktrain.spec.schema.space import Domain, Point

Array = NDArray[np.float64]

_MOST_MODELLED = 96
"""The most trials that the model is fitted on, since its cost is cubic in their number."""
_REFIT_GROWTH = 1.2
_RANK_OFFSET = 0.1
"""Added to ranks before the logarithm, so that proposals do not all cluster at the best trial."""
_OPTIMISM = 2
"""The acquisition function is the predicted mean minus this many standard deviations."""
_RANDOM_CANDIDATES = (16, 512)
"""Bounds for the number of candidates, which is random to explore and avoid a forbidden optimum."""
_REFINED_SHARE = 0.9
_NEARBY_CANDIDATES = 100
_NEARBY_CENTRES = 5
_NEARBY_SPREADS = (0.025, 0.5)
_GUIDED_SHARE = 0.75
"""The other proposals ignore `learn_from`, and so can show that an earlier run misleads."""
_GUIDED_CANDIDATES = 32
_TRUST = 2
"""How many trials' worth of evidence an earlier run's relevance has before any trial has run."""
_UNDER_ONE = math.nextafter(1, 0)
_CHOICE_FEATURE = 0.25
"""Scales one-hot features, so that two choices are as far apart as two random values of a range."""
_LENGTH_PRIOR = (math.log(0.5), 1.0)
_SIGNAL_PRIOR = (0.0, 1.0)
_NOISE_PRIOR = (math.log(0.1), 2.0)
"""Each prior is log-normal, given as the mean and standard deviation of the logarithm."""
_FITTING_STEPS = 10
_FIRST_STEP = 0.4
_LEAST_NOISE = 1e-6


class GpSampler:
    """Draws candidates, and proposes the one with the best confidence bound on its rank.

    Ranks make the sampler blind to the objective's scale, and to how badly a trial has diverged.
    """

    def __init__(self, settings: GpSettings) -> None:
        self._settings = settings
        self._rows: dict[int, list[float]] = {}
        self._fitted: tuple[bytes, Kernel] | None = None
        """The last kernel, with the data that it was fitted to."""
        self._earlier: list[tuple[Kernel, Array, Array]] = []

    def propose(self, search: Search) -> Point:
        judged = [trial for trial in search.trials if _is_judged(trial)]
        cube, rng = UnitCube(search.space), np.random.default_rng(search.seed)
        is_guided = bool(search._earlier) and rng.random() < _GUIDED_SHARE
        if len(judged) < self._settings.startup_trials or not search.space:
            if not is_guided:
                return draw(search.space, search.seed, {})
            candidates = cube.snapped(rng.random((_GUIDED_CANDIDATES, len(search.space))))
            expected = self._expected(search, cube, cube.features(candidates))
            return cube.point_at(candidates[expected.mean(axis=1).argmin()])
        rows = self._rows_of(judged, cube)
        features, ranks = cube.features(rows), _ranks(judged, search.objectives, rng)
        kernel = self._kernel(features, ranks)
        candidates = cube.snapped(self._candidates(rows[np.argsort(ranks, kind="stable")], rng))
        features, targets = _modelled(features, ranks)
        guidance: Array | float = 0
        if is_guided:
            at_both = np.vstack([features, cube.features(candidates)])
            explained = _explained(self._expected(search, cube, at_both), targets)
            targets, guidance = targets - explained[: len(targets)], explained[len(targets) :]
        if pending := [t for t in search.trials if t.status == "running" and not _is_judged(t)]:
            # A trial with no value yet counts as average, which steers proposals away from it.
            guessed = cube.features(self._rows_of(pending[-_MOST_MODELLED:], cube))
            features, targets = np.vstack([features, guessed]), np.pad(targets, (0, len(guessed)))
        means, deviations = predict(kernel, features, targets, cube.features(candidates))
        tried = {row.tobytes() for row in self._rows_of(search.trials, cube)}
        is_tried = [row.tobytes() in tried for row in candidates]
        bounds = np.where(is_tried, np.inf, guidance + means - _OPTIMISM * deviations)
        return cube.point_at(candidates[bounds.argmin()])

    def _expected(self, search: Search, cube: UnitCube, at: Array) -> Array:
        """A column for each source of `learn_from`, with its model's mean at the rows of `at`."""
        for source in search._earlier[len(self._earlier) :]:
            features = cube.features(np.array([cube.row_of(point) for point, _ in source]))
            data = _modelled(features, _shares_ahead(np.array([cost for _, cost in source])))
            self._earlier.append((fit_kernel(*data), *data))
        return np.column_stack([predict(*model, at)[0] for model in self._earlier])

    def _candidates(self, best_first: Array, rng: np.random.Generator) -> Array:
        count = int(_log_uniform(_RANDOM_CANDIDATES, 1, rng)[0])
        anywhere = rng.random((count, best_first.shape[1]))
        if not self._settings.refine or rng.random() >= _REFINED_SHARE:
            return anywhere
        return np.vstack([anywhere, _near(best_first[:_NEARBY_CENTRES], rng)])

    def _rows_of(self, trials: Sequence[SearchTrial], cube: UnitCube) -> Array:
        for trial in trials:
            if trial.number not in self._rows:
                self._rows[trial.number] = cube.row_of(trial.hps)
        return np.array([self._rows[trial.number] for trial in trials])

    def _kernel(self, features: Array, ranks: Array) -> Kernel:
        """The fitted kernel. Fitting is costly, so it waits until there are 20% more trials."""
        count = self._settings.startup_trials
        while (more := math.ceil(count * _REFIT_GROWTH)) <= len(ranks):
            count = more
        features, targets = _modelled(features[:count], _shares_ahead(ranks[:count]))
        data = features.tobytes() + targets.tobytes()
        if self._fitted is None or self._fitted[0] != data:
            self._fitted = data, fit_kernel(features, targets)
        return self._fitted[1]


class UnitCube:
    """A search space as rows: a fraction from 0 to 1 per key, or NaN where `when` excludes it."""

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self._domains = domains

    def row_of(self, point: Mapping[str, Any]) -> list[float]:
        domains = self._domains.items()
        return [fraction_of(d, point[key]) if key in point else math.nan for key, d in domains]

    def point_at(self, row: Array) -> Point:
        fractions = zip(self._domains.items(), row.tolist(), strict=True)
        return {key: value_at(d, at) for (key, d), at in fractions if not math.isnan(at)}

    def snapped(self, fractions: Array) -> Array:
        """Turn rows of any fractions into valid points, by applying discrete keys and `when`."""
        rows = np.clip(fractions, 0, _UNDER_ONE)
        points: list[Point] = [{} for _ in rows]  # without continuous keys, which no `when` names
        for column, (key, domain) in zip(rows.T, self._domains.items(), strict=True):
            if domain.when:
                column[[not domain.applies(point) for point in points]] = math.nan
            if not domain.is_continuous:
                for index in np.flatnonzero(~np.isnan(column)):
                    points[index][key] = value = value_at(domain, float(column[index]))
                    column[index] = fraction_of(domain, value)
        return rows

    def features(self, rows: Array) -> Array:
        """The model's inputs: one feature for each range, and a one-hot encoding of each choice."""
        features = []
        for column, domain in zip(rows.T[:, :, None], self._domains.values(), strict=True):
            if domain.choice is None:
                features.append(np.where(np.isnan(column), 0.5, column))
            else:
                count = len(domain.choice)
                features.append(_CHOICE_FEATURE * (np.floor(column * count) == np.arange(count)))
        return np.hstack(features)


def _is_judged(trial: SearchTrial) -> bool:
    return bool(trial.curve) or trial.status in ("finished", "error")


def _ranks(
    trials: Sequence[SearchTrial], objectives: Mapping[str, str], rng: np.random.Generator
) -> Array:
    """Each trial's rank, from 0 for the best to 1. Several objectives get random weights."""
    ranks: list[Array] = []
    finished = [trial.status == "finished" for trial in trials]
    for metric, direction in objectives.items():
        sign = sign_of(direction)
        rank = _shares_ahead(np.array([_cost(trial, metric, sign, not ranks) for trial in trials]))
        # A curve shows only the first objective, so an unfinished trial has that rank in all.
        ranks.append(np.where(finished, rank, ranks[0]) if ranks else rank)
    if len(ranks) == 1:
        return ranks[0]
    weighted = np.array(ranks).T * rng.dirichlet(np.ones(len(ranks)))
    return _shares_ahead(weighted.max(axis=1) + 0.05 * weighted.sum(axis=1))


def _cost(trial: SearchTrial, metric: str, sign: int, has_curve: bool) -> float:
    """A finished trial's result, or the best value so far of another. A failure is the worst."""
    if trial.status == "finished":
        values = [trial.performance.get(metric, math.nan)]
    else:
        values = list(trial.curve.values()) if has_curve and trial.status != "error" else []
    return min((sign * value for value in values if math.isfinite(value)), default=math.inf)


def _shares_ahead(costs: Array) -> Array:
    """For each cost, the share of the costs that are lower. An equal one counts as half."""
    ordered = np.sort(costs)
    twice = np.searchsorted(ordered, costs, "left") + np.searchsorted(ordered, costs, "right")
    return twice / (2 * len(costs))


def _modelled(features: Array, ranks: Array) -> tuple[Array, Array]:
    """The GP's training data. Beyond `_MOST_MODELLED`: the best trials, and a sample of others."""
    if len(ranks) > _MOST_MODELLED:
        best = _MOST_MODELLED // 2
        places = np.append(range(best), np.linspace(best, len(ranks) - 1, best).astype(int))
        chosen = np.argsort(ranks, kind="stable")[places]
        features, ranks = features[chosen], ranks[chosen]
    # The logarithm spreads the best ranks out, since those are the ones to tell apart.
    targets = np.log(ranks + _RANK_OFFSET)
    return features, (targets - targets.mean()) / max(targets.std(), 1e-6)


def _explained(expected: Array, targets: Array) -> Array:
    """The earlier runs' predictions, each weighted by how well it has foretold `targets`.

    The first rows of `expected` belong to `targets`. A run that has misled gets no weight.
    """
    centred, count = expected - expected[: len(targets)].mean(axis=0), expected.shape[1]
    seen = centred[: len(targets)]
    normal = seen.T @ seen + _TRUST * np.eye(count)
    weights = np.linalg.solve(normal, seen.T @ targets + _TRUST / count)
    return np.asarray(centred @ np.maximum(weights, 0))


def _near(rows: Array, rng: np.random.Generator) -> Array:
    centres = rng.choice(rows, _NEARBY_CANDIDATES)
    spreads = _log_uniform(_NEARBY_SPREADS, len(centres), rng)[:, None]
    nearby = centres + spreads * rng.normal(size=centres.shape)
    nearby = 1 - abs(1 - abs(nearby))  # what lies outside 0..1 is mirrored back
    return np.asarray(np.where(np.isnan(nearby), rng.random(nearby.shape), nearby))


def _log_uniform(ends: tuple[float, float], count: int, rng: np.random.Generator) -> Array:
    return np.exp(rng.uniform(math.log(ends[0]), math.log(ends[1]), count))


# Gaussian process regression in NumPy. Optuna's needs torch, which the master must not import.


@dataclass(frozen=True)
class Kernel:
    """A Matérn 5/2 kernel, for features from 0 to 1 and targets of mean 0 and variance 1."""

    lengths: Array
    """The length scale of each feature."""
    signal: float
    noise: float

    def between(self, some: Array, others: Array) -> Array:
        distances = self.distances(some, others)
        return self.signal * (1 + distances + distances**2 / 3) * np.exp(-distances)

    def distances(self, some: Array, others: Array) -> Array:
        some, others = some / self.lengths, others / self.lengths
        squares = (some**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * some @ others.T
        return np.asarray(np.sqrt(5 * np.maximum(squares, 0)))

    def precision(self, covariance: Array) -> Array:
        noise = (self.noise + _LEAST_NOISE) * np.eye(len(covariance))
        return np.asarray(np.linalg.inv(covariance + noise))


def fit_kernel(features: Array, targets: Array) -> Kernel:
    """Fit the kernel's hyperparameters (maximum a posteriori) by a few steps of Rprop.

    Rprop uses only the gradient's signs, so rounding errors do not reach the result.
    """
    priors = [_LENGTH_PRIOR] * features.shape[1] + [_SIGNAL_PRIOR, _NOISE_PRIOR]
    means, deviations = np.array(priors).T
    logarithms, steps, last_signs = means, np.full(len(means), _FIRST_STEP), np.zeros(len(means))
    for _ in range(_FITTING_STEPS):
        gradient = _likelihood_gradient(_kernel_of(logarithms), features, targets)
        signs = np.sign(np.round(gradient - (logarithms - means) / deviations**2, 9))
        steps = steps * np.select([signs * last_signs > 0, signs * last_signs < 0], [1.2, 0.5], 1)
        logarithms, last_signs = logarithms + signs * steps, signs
    return _kernel_of(logarithms)


def predict(kernel: Kernel, features: Array, targets: Array, at: Array) -> tuple[Array, Array]:
    """The posterior mean and standard deviation of the target at each row of `at`."""
    cross = kernel.between(at, features)
    weights = cross @ kernel.precision(kernel.between(features, features))
    variances = kernel.signal - (weights * cross).sum(axis=1)
    return weights @ targets, np.sqrt(np.maximum(variances, 0))


def _kernel_of(logarithms: Array) -> Kernel:
    values = np.exp(logarithms)
    return Kernel(lengths=values[:-2], signal=float(values[-2]), noise=float(values[-1]))


def _likelihood_gradient(kernel: Kernel, features: Array, targets: Array) -> Array:
    """The log likelihood's gradient in the log hyperparameters (Rasmussen and Williams, 5.9)."""
    covariance = kernel.between(features, features)
    precision = kernel.precision(covariance)
    weights = precision @ targets
    misfit = np.outer(weights, weights) - precision
    distances, scaled = kernel.distances(features, features), features / kernel.lengths
    pull = misfit * covariance * 5 * (1 + distances) / (3 + 3 * distances + distances**2)
    # `by_lengths` is half the sum over all pairs of pull[i, j] * (scaled[i] - scaled[j]) ** 2.
    by_lengths = pull.sum(axis=1) @ scaled**2 - (pull @ scaled * scaled).sum(axis=0)
    by_signal, by_noise = (misfit * covariance).sum() / 2, kernel.noise * np.trace(misfit) / 2
    return np.append(by_lengths, [by_signal, by_noise])
