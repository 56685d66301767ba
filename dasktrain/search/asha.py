"""Asynchronous successive halving: where its rungs are, what they compare, and its pruner.

The rungs adapt to how long the trials prove to be. `promotion.py` has the form that pauses trials.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from dasktrain.search.ranking import first_sign
from dasktrain.search.view import Measure, Ranking, Score, Search, SearchTrial
from dasktrain.spec.schema.algorithms import MOST_EPOCHS_OF_A_SHORT_TRIAL, AshaSettings

_LEAST_SHARE = 1 / 10
"""A long trial is not judged before this share of its epochs is done."""
_LEAST_SHARE_IF_OPEN_ENDED = 1 / 40
"""Where only time limits the trials, a good one that is dropped early is cheap to replace."""
_STANDARD_ERRORS = 1.5
"""A long trial passes a rung if its mean is within this many standard errors of passing."""
_FEWEST_REPORTS = 3
"""The fewest reports from which a curve's noise can be estimated."""


class AshaPruner:
    """Stops a trial at a rung unless it is in the best 1/`reduction_factor` of the trials there.

    Rungs are epochs: `first_rung`, then each `reduction_factor` times the one before.
    """

    def __init__(self, settings: AshaSettings, keep: int = 1) -> None:
        self._settings = settings
        self._fewest_places = keep if settings.pause else 1
        """The fewest trials that pass a rung: `keep` if `pause` was set but has been disabled."""

    def prune(self, trial: SearchTrial, search: Search) -> bool:
        schedule = schedule_for(self._settings, search._ranking, trial.curve)
        if schedule.is_provisional and len(trial.curve) < _FEWEST_REPORTS:
            return False
        epochs = reversed(list(trial.curve))
        epoch, previous_epoch = next(epochs), next(epochs, 0)
        rung = rung_after(previous_epoch, schedule.settings)
        while rung <= epoch:
            if self._loses(trial, search, schedule, rung):
                return True
            rung *= self._settings.reduction_factor
        return False

    def _loses(self, trial: SearchTrial, search: Search, schedule: RungSchedule, rung: int) -> bool:
        sign = first_sign(search.objectives)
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


@dataclass(frozen=True)
class RungSchedule:
    """The rungs that apply to one decision. Adapting only ever removes the lowest rungs."""

    settings: AshaSettings
    """The step's settings, with the `first_rung` that applies now."""
    is_long: bool = False
    """Whether trials make so many reports that rungs compare means of them."""
    is_provisional: bool = False
    """Whether no trial has finished, so that the first rung may yet prove far too early."""
    furthest: int = 0
    """The highest epoch that a long trial has reached."""


def schedule_for(
    settings: AshaSettings,
    ranking: Callable[[Measure], Ranking],
    judged: Mapping[int, float] | None = None,
    *,
    is_open_ended: bool = False,
) -> RungSchedule:
    """The rungs for the trials in `ranking`, plus the curve of the trial being `judged`."""
    if not settings.adaptive:
        return RungSchedule(settings)
    judged = judged or {}
    is_provisional = not ranking(_finished)
    if max(_most(ranking(_reports)), len(judged)) <= MOST_EPOCHS_OF_A_SHORT_TRIAL:
        return RungSchedule(settings, is_provisional=is_provisional)
    furthest = max(_most(ranking(by_epoch)), max(judged, default=0))
    share = _LEAST_SHARE_IF_OPEN_ENDED if is_open_ended else _LEAST_SHARE
    first_rung = rung_after(math.ceil(furthest * share) - 1, settings)
    placed = settings.model_copy(update={"first_rung": first_rung})
    return RungSchedule(placed, is_long=True, is_provisional=is_provisional, furthest=furthest)


def rung_after(epoch: int, settings: AshaSettings) -> int:
    rung = settings.first_rung
    while rung <= epoch:
        rung *= settings.reduction_factor
    return rung


def epoch_of(trial: SearchTrial) -> int:
    return max(trial.curve) if trial.curve else 0


def _recent_costs(trial: SearchTrial, rung: int, sign: int) -> list[float]:
    """The costs from epoch `rung` / 2 to `rung`. A trial's last epoch stands in for a later `rung`.

    The list ends with the first report at or after the rung, and is empty if that is not finite.
    """
    rung, costs = min(rung, epoch_of(trial)), []
    for epoch, value in trial.curve.items():
        if math.isfinite(value) and 2 * epoch >= rung:
            costs.append(sign * value)
        if epoch >= rung:
            return costs if math.isfinite(value) else []
    return []


@dataclass(frozen=True)
class MeanAtRung:
    """Scores a long trial by its mean before a rung. A finished trial counts at all later rungs."""

    rung: int
    sign: int

    def __call__(self, trial: SearchTrial) -> Score | None:
        if not trial.curve or (epoch_of(trial) < self.rung and trial.status != "finished"):
            return None
        costs = _recent_costs(trial, self.rung, self.sign)
        return (mean_and_error(costs)[0] if costs else math.inf,)

    def lower_bound(self, trial: SearchTrial) -> float:
        """The lowest cost that `trial` may plausibly have, given its noise."""
        costs = _recent_costs(trial, self.rung, self.sign)
        mean, error = mean_and_error(costs) if costs else (math.inf, 0)
        return mean - _STANDARD_ERRORS * error


def mean_and_error(values: list[float]) -> tuple[float, float]:
    """The mean and its standard error. Values near the largest float raise no `OverflowError`."""
    count = len(values)
    mean = sum(value / count for value in values)
    scale = math.sqrt(max(count * (count - 1), 1))
    return mean, math.dist(values, [mean] * count) / scale


def by_epoch(trial: SearchTrial) -> Score:
    return (-epoch_of(trial),)


def _reports(trial: SearchTrial) -> Score:
    return (-len(trial.curve),)


def _finished(trial: SearchTrial) -> Score | None:
    return () if trial.status == "finished" and trial.curve else None


def _most(ranking: Ranking) -> int:
    return -int(best[0]) if (best := ranking.best_score) else 0
