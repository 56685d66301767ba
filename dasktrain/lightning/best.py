"""Keeping the weights of the best report, by `score: best` or by a `ModelCheckpoint`'s monitor."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.saving.saved_models import save_state_dict


class BestWeights:
    """Saves the weights of each report that is the best so far.

    `cost` is the monitored metric's best value, which Lightning forgets when its folder moves.
    """

    def __init__(self, trial: RunningTrial, trainer: Trainer, cost: float | None) -> None:
        self._trial, self._trainer = trial, trainer
        self.cost = math.inf if cost is None else cost
        self.has_saved = cost is not None and cost < math.inf
        monitoring = (
            (each.monitor, 1 if each.mode == "min" else -1)
            for each in trainer.checkpoint_callbacks
            if isinstance(each, ModelCheckpoint) and each.monitor and each.save_top_k
        )
        self._monitor = next(monitoring, None) if trial.assignment.score == "saved" else None
        self.is_wanted = trial.assignment.score == "best" or self._monitor is not None
        self._validated = trial.folder / OWN_FOLDER / "validated.pt"
        """The weights of the epoch's last validation. The module's own may differ, after further
        steps or because a callback swapped in averaged weights to validate."""

    def note_validated(self, module: LightningModule) -> None:
        if self.is_wanted and not self._trial.rank:
            self._validated.parent.mkdir(exist_ok=True)
            self._validated.unlink(missing_ok=True)  # other ranks have links to it
            save_state_dict(module, self._validated)

    def before_report(self, module: LightningModule, metrics: Mapping[str, float]) -> None:
        if not self.is_wanted or self._trial.rank:
            return
        is_scored = self._validated.exists() or not self._trainer.enable_validation
        if is_scored and self._improves(metrics):
            weights = self._validated if self._validated.exists() else module
            self._trial.save_scored_model(weights, metrics)
            self.has_saved = True
        self._validated.unlink(missing_ok=True)

    def _improves(self, metrics: Mapping[str, float]) -> bool:
        if self._monitor is None:
            return self._trial.wants_model_of(metrics)
        name, sign = self._monitor
        earlier, self.cost = self.cost, min(self.cost, sign * metrics.get(name, math.nan))
        return self.cost < earlier

    def finish(self, module: LightningModule) -> None:
        """Also save the final weights, which count if the function returns metrics of its own."""
        if self.is_wanted:
            self._trial.save_scored_model(module, None, is_spare=True)
