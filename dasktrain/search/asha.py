"""Asynchronous successive halving, in the form that stops trials and never pauses them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dasktrain.search.rung_schedule import MeanAtRung, RungSchedule, mean_and_error, schedule_for
from dasktrain.search.standings import Score
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.schema.algorithms import AshaSettings

_FEWEST_REPORTS = 3
"""The fewest reports from which a curve's noise can be estimated."""


class AshaPruner:
    """Stops a trial at a rung unless it is in the best 1/`reduction_factor` of the trials there.

    Rungs are epochs: `first_rung`, then each `reduction_factor` times the one before.
    """

    def __init__(self, settings: AshaSettings, keep: int = 1) -> None:
        self._settings = settings
        self._fewest_places = keep if settings.pause else 1
        """Lets `keep` trials finish in a search that was meant to pause, but had to disable it."""

    def prune(self, trial: SearchTrial, search: Search) -> bool:
        schedule = schedule_for(self._settings, search._ranking, trial.curve)
        if schedule.is_provisional and len(trial.curve) < _FEWEST_REPORTS:
            return False
        epochs = reversed(list(trial.curve))
        epoch, previous_epoch = next(epochs), next(epochs, 0)
        rung = schedule.settings.first_rung
        while rung <= epoch:
            if rung > previous_epoch and self._loses(trial, search, schedule, rung):
                return True
            rung *= self._settings.reduction_factor
        return False

    def _loses(self, trial: SearchTrial, search: Search, schedule: RungSchedule, rung: int) -> bool:
        sign = 1 if next(iter(search.objectives.values())) == "min" else -1
        measure = (MeanAtRung if schedule.is_long else _CostAtRung)(rung, sign)
        if not math.isfinite(cost := sign * trial.curve[max(trial.curve)]):
            return True
        if isinstance(measure, MeanAtRung):
            cost = measure.lower_bound(trial)
        rivals = search._ranking(measure)
        places = max(self._fewest_places, (len(rivals) + 1) // self._settings.reduction_factor)
        if rivals.count_better((cost,)) < places:
            return False
        if not schedule.is_provisional:
            return True
        ahead = (other for other in search.trials if (measure(other) or (math.inf,)) < (cost,))
        return sum(_leads_beyond_noise(other, trial, sign) for other in ahead) >= places


def _leads_beyond_noise(leader: SearchTrial, trial: SearchTrial, sign: int) -> bool:
    """A paired t-test of two curves, with about 1 false positive in 200."""
    pairs = zip(trial.curve.values(), leader.curve.values(), strict=False)
    gaps = [gap for own, other in pairs if math.isfinite(gap := sign * (own - other))]
    if len(gaps) < _FEWEST_REPORTS:
        return False
    critical_value = 3 + 28 / (len(gaps) - 1) ** 2  # close to Student's quantile
    mean, error = mean_and_error(gaps)
    return mean > critical_value * error


@dataclass(frozen=True)
class _CostAtRung:
    """Scores a trial by its first value at or after `rung`, as it may not report every epoch."""

    rung: int
    sign: int

    def __call__(self, trial: SearchTrial) -> Score | None:
        for epoch, value in trial.curve.items():
            if epoch >= self.rung:
                return (self.sign * value if math.isfinite(value) else math.inf,)
        return None
