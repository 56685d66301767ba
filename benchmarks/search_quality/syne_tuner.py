"""Syne Tune's ASHA with conformal quantile regression (CQR), on a table of curves."""

import datetime
import importlib.util
import logging
import math
from typing import Any

import numpy as np

from benchmarks.search_quality.clock import Training
from benchmarks.search_quality.curves import CurveTable, Lookup


def is_installed() -> bool:
    return importlib.util.find_spec("syne_tune") is not None


class SyneTuner:
    def __init__(self, table: CurveTable, seed: int) -> None:
        from syne_tune.config_space import uniform
        from syne_tune.optimizer.baselines import ASHACQR

        logging.getLogger("syne_tune").setLevel(logging.ERROR)
        np.random.seed(seed)  # parts of Syne Tune draw from NumPy's global generator
        self._space = {f"x{index}": uniform(0, 1) for index in range(table.dimensions)}
        self._scheduler = ASHACQR(self._space, "loss", "epoch", table.epochs, random_seed=seed)
        self._lookup = Lookup(table)
        self._trials: list[Any] = []
        # CQR refuses a value that is not finite, so a diverged trial reports a poor one.
        finite = table.losses[np.isfinite(table.losses)]
        self._poor_loss = float(np.quantile(finite, 0.9))

    def start(self) -> Training:
        from syne_tune.backend.trial_status import Trial

        config = self._scheduler.suggest().config
        trial = Trial(len(self._trials), config, datetime.datetime.now())
        self._trials.append(trial)
        self._scheduler.on_trial_add(trial)
        return Training(trial.trial_id, self._lookup.curve([config[key] for key in self._space]))

    def report(self, training: Training) -> bool:
        loss = training.loss if math.isfinite(training.loss) else self._poor_loss
        result = {"loss": loss, "epoch": training.epoch}
        decision = self._scheduler.on_trial_result(self._trials[training.number], result)
        return bool(decision == "CONTINUE")
