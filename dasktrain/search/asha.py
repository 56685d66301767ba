"""Asynchronous successive halving, in the form that stops trials and never pauses them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dasktrain.search.standings import Score
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.algorithms import AshaSettings


class AshaPruner:
    """Stops a trial at a rung unless it is in the best 1/`reduction_factor` of the trials there.

    Rungs are epochs: `first_rung`, then each `reduction_factor` times the one before.
    """

    def __init__(self, settings: AshaSettings) -> None:
        self._settings = settings

    def prune(self, trial: SearchTrial, search: Search) -> bool:
        epochs = reversed(list(trial.curve))
        epoch, previous_epoch = next(epochs), next(epochs, 0)
        sign = 1 if next(iter(search.objectives.values())) == "min" else -1
        value, factor = sign * trial.curve[epoch], self._settings.reduction_factor
        rung = self._settings.first_rung
        while rung <= epoch:
            if rung > previous_epoch:
                if not math.isfinite(value):
                    return True
                rivals = search._ranking(_CostAtRung(rung, sign))
                if rivals.count_better((value,)) >= max(1, (len(rivals) + 1) // factor):
                    return True
            rung *= factor
        return False


@dataclass(frozen=True)
class _CostAtRung:
    """Goes by the first value at or after the epoch `rung`; a trial may not report every epoch."""

    rung: int
    sign: int

    def __call__(self, trial: SearchTrial) -> Score | None:
        for epoch, value in trial.curve.items():
            if epoch >= self.rung:
                return (self.sign * value if math.isfinite(value) else math.inf,)
        return None
