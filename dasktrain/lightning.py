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

_DEVICES_MESSAGE = (
    "Lightning must start no processes of its own; set the step's processes, and give the Trainer "
    "devices=trial.processes and num_nodes=trial.nodes"
)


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
        self._unreported_epoch: int | None = None
        self._loop_state_at_epoch_end: dict[str, Any] = {}
        self._metrics: dict[str, float] = {}
        self._restored_step: int | None = None
        self._original_sigterm_handler = signal.getsignal(signal.SIGTERM)
        # The Slurm job belongs to the worker, not to this trial, but Lightning would take its rank
        # from the job and requeue it. The job name "interactive" is the documented way to turn that
        # off. Setting it here is early enough: the `Trainer` is made after its callbacks.
        if "SLURM_NTASKS" in os.environ:
            os.environ["SLURM_JOB_NAME"] = "interactive"
        rank_zero_only.rank = trial.rank  # type: ignore[attr-defined]

    def __getstate__(self) -> Any:
        raise TrialError(_DEVICES_MESSAGE)  # only a strategy that spawns pickles callbacks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size != self._trial.world_size:
            raise TrialError(_DEVICES_MESSAGE)
        if stage == "fit" and (saved := self._trial.restore()) is not None:
            checkpoint = torch.load(io.BytesIO(saved["file"]), "cpu", weights_only=False)
            # The file was saved at the start of an epoch, which Lightning would count as done on
            # resuming. So use the loop's state from the end of the epoch before.
            checkpoint["loops"]["fit_loop"] = saved["loop"]
            self._restored_step, self._metrics = checkpoint["global_step"], saved["metrics"]
            # Lightning reads `ckpt_path` before any hook runs, so a callback cannot set it. Put the
            # checkpoint where Lightning stores the one that it loaded.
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
        """Put back the SIGTERM handler that Lightning replaced.

        Lightning's handler leads to an exception, which would fail a trial that could be resumed.
        """
        signal.signal(signal.SIGTERM, self._original_sigterm_handler)

    # An epoch is reported only when the next one starts. By then the module's hooks, early stopping
    # and plateau schedulers have all run, so the metrics and the checkpoint are complete.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unreported_epoch = trainer.current_epoch + 1
        self._loop_state_at_epoch_end = trainer.fit_loop.state_dict()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unreported_epoch is not None:
            # The report may end a smoke trial before `on_train_end`, and later steps need weights.
            if self._trial.smoke:
                self._trial.save_model(pl_module)
            self._report(trainer, with_checkpoint=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trial.save_model(pl_module)
        if self._unreported_epoch is not None:
            self._report(trainer, with_checkpoint=False)

    def _report(self, trainer: Trainer, *, with_checkpoint: bool) -> None:
        epoch, self._unreported_epoch = self._unreported_epoch, None
        # Lightning keeps a metric's value until it is logged again, but forgets it on a restart. So
        # the values are kept here too, and saved with the checkpoint.
        self._metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        saved = None
        if with_checkpoint:
            saved = {"file": _checkpoint(trainer), "loop": self._loop_state_at_epoch_end}
            saved["metrics"] = self._metrics
        self._trial.report(self._metrics, checkpoint=saved, epoch=epoch, last=not with_checkpoint)


def _checkpoint(trainer: Trainer) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.ckpt")
        trainer.save_checkpoint(path, weights_only=False)
        return path.read_bytes() if trainer.is_global_zero else b""
