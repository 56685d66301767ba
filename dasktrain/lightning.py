"""A Lightning `Trainer` as a trial. It needs `pip install 'dasktrain[lightning]'`."""

from __future__ import annotations

import io
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from dasktrain.errors import TrialError
from dasktrain.runner.trial import Trial

__all__ = ["TrialCallback"]

_ONE_DEVICE = "a trial is one process; give the Lightning Trainer devices=1"


class TrialCallback(Callback):
    """Reports what the module logs at each epoch, stops when pruned, continues `fit` from the
    trial's checkpoint, and saves the final weights as the trial's model.

    Example:
        def train(trial):
            trainer = L.Trainer(max_epochs=10, callbacks=[TrialCallback(trial)])
            trainer.fit(Classifier(**trial.params), datamodule=Digits())
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._ended_epoch: int | None = None
        self._loop_at_end: dict[str, Any] = {}
        self._metrics: dict[str, float] = {}
        self._restored_step: int | None = None
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        # The Slurm job is the worker's. Lightning would take its rank from it, and requeue it;
        # this job name is its documented way to be told not to. The `Trainer` is made after us.
        if "SLURM_NTASKS" in os.environ:
            os.environ["SLURM_JOB_NAME"] = "interactive"
        rank_zero_only.rank = 0  # type: ignore[attr-defined]

    def __getstate__(self) -> Any:
        raise TrialError(_ONE_DEVICE)  # only a strategy that spawns processes pickles callbacks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            raise TrialError(_ONE_DEVICE)
        if stage == "fit" and (saved := self._trial.restore()) is not None:
            checkpoint = torch.load(io.BytesIO(saved["file"]), "cpu", weights_only=False)
            # From the start of an epoch, Lightning would take that epoch for done.
            checkpoint["loops"]["fit_loop"] = saved["loop"]
            self._restored_step, self._metrics = checkpoint["global_step"], saved["metrics"]
            # `ckpt_path` is settled before any hook, but this is where it is loaded to.
            trainer._checkpoint_connector._loaded_checkpoint = checkpoint

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo_sigterm_handler()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo_sigterm_handler()
        if self._restored_step not in (None, trainer.global_step):
            raise TrialError(
                "Lightning did not take up the trial's checkpoint; "
                "give fit a ckpt_path only if trial.restore() is None"
            )
        loop = trainer.fit_loop
        if self._restored_step is not None and loop.restarting:
            # With `max_steps`, Lightning would end the saved epoch again, without its metrics.
            loop.epoch_progress.increment_completed()
            loop.epoch_loop.restarting = False
            loop.epoch_loop.on_iteration_done()
            loop.on_iteration_done()

    def _undo_sigterm_handler(self) -> None:
        """Lightning turns SIGTERM into an exception, which fails a trial that could go on."""
        signal.signal(signal.SIGTERM, self._on_sigterm)

    # An epoch is reported only as the next begins. By then the module, early stopping and
    # plateau schedulers have all had their turn, so its metrics and its checkpoint are whole.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ended_epoch = trainer.current_epoch + 1
        self._loop_at_end = trainer.fit_loop.state_dict()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ended_epoch is not None:
            if self._trial.smoke:  # the report may cut it short, and a later step needs weights
                self._trial.save_model(pl_module)
            self._report(trainer, with_checkpoint=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trial.save_model(pl_module)
        if self._ended_epoch is not None:
            self._report(trainer, with_checkpoint=False)

    def _report(self, trainer: Trainer, *, with_checkpoint: bool) -> None:
        epoch, self._ended_epoch = self._ended_epoch, None
        # In Lightning a metric stands until it is logged again, though not across a restart.
        self._metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        saved = None
        if with_checkpoint:
            saved = {"file": _checkpoint(trainer), "loop": self._loop_at_end}
            saved["metrics"] = self._metrics
        self._trial.report(self._metrics, checkpoint=saved, epoch=epoch)


def _checkpoint(trainer: Trainer) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        return path.read_bytes()
