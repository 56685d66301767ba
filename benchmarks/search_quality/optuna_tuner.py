"""Optuna's samplers and pruners, on a table of curves."""

import math
from collections.abc import Callable

import optuna
from optuna import pruners, samplers
from optuna.trial import TrialState

from benchmarks.search_quality.clock import Training
from benchmarks.search_quality.curves import CurveTable, Lookup

SAMPLERS: dict[str, Callable[[int], samplers.BaseSampler]] = {
    "TPE": lambda seed: samplers.TPESampler(seed=seed),
    "random": lambda seed: samplers.RandomSampler(seed=seed),
}
PRUNERS: dict[str, Callable[[int, int], pruners.BasePruner]] = {
    "halving": lambda first, last: pruners.SuccessiveHalvingPruner(first, reduction_factor=3),
    "Hyperband": lambda first, last: pruners.HyperbandPruner(first, last, reduction_factor=3),
    "median": lambda first, last: pruners.MedianPruner(interval_steps=first),
}


class OptunaTuner:
    def __init__(self, sampler: str, pruner: str, table: CurveTable, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study(
            sampler=SAMPLERS[sampler](seed),
            pruner=PRUNERS[pruner](table.reports_per_epoch, table.reports),
            study_name=f"seed{seed}",  # Hyperband draws a trial's bracket from the study's name
        )
        self._keys = [f"x{index}" for index in range(table.dimensions)]
        self._lookup = Lookup(table)
        self._trials: dict[int, optuna.Trial] = {}

    def start(self, slot: int, tick: int) -> Training:
        trial = self._study.ask()
        self._trials[trial.number] = trial
        point = [trial.suggest_float(key, 0, 1) for key in self._keys]
        return Training(trial.number, self._lookup.row(point))

    def report(self, training: Training, tick: int) -> bool:
        trial = self._trials[training.number]
        trial.report(training.loss, training.epoch)
        if training.is_complete:
            self._study.tell(trial, training.row.score)
        elif trial.should_prune():
            self._study.tell(trial, state=TrialState.PRUNED)
        else:
            return True
        return False

    def demand(self, tick: int) -> float:
        return math.inf
