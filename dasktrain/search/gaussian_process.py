"""Gaussian process regression in NumPy. Optuna's needs torch, which the master must not import."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LENGTH_PRIOR = (math.log(0.5), 1.0)
_SIGNAL_PRIOR = (0.0, 1.0)
_NOISE_PRIOR = (math.log(0.1), 2.0)
"""Each prior is log-normal, given as the mean and standard deviation of the logarithm."""
_FITTING_STEPS = 10
_FIRST_STEP = 0.4
_LEAST_NOISE = 1e-6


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
