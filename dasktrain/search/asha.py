"""Asynchronous successive halving, in the form that stops trials and never pauses them."""

from __future__ import annotations

import math
from collections.abc import Mapping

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
                values_at_rung = (_at_rung(other.curve, rung) for other in search.trials)
                rivals = [sign * rival for rival in values_at_rung if rival is not None]
                better = sum(math.isfinite(rival) and rival < value for rival in rivals)
                if better >= max(1, (len(rivals) + 1) // factor):
                    return True
            rung *= factor
        return False


def _at_rung(curve: Mapping[int, float], rung: int) -> float | None:
    """The first value reported at or after the epoch `rung`; a trial may not report every epoch."""
    return next((value for epoch, value in curve.items() if epoch >= rung), None)
