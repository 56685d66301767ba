"""A Lightning `Trainer` as a trial. Install with `pip install 'dasktrain[lightning]'`."""

from __future__ import annotations

import functools
import math
import signal
import time
from collections.abc import Mapping
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities import rank_zero_only
from torch.nn.parameter import is_lazy

from dasktrain import heartbeat
from dasktrain.errors import Stopped, TrialError
from dasktrain.lightning.private_names import check_trainer
from dasktrain.lightning.resuming import Finders, ResumableFit
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.ranks import on_any_rank
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.saving.saved_models import save_state_dict
from dasktrain.runner.trial import Trial

__all__ = ["TrialCallback"]

_DEVICES_MESSAGE = (
    "Lightning must start no processes of its own; set the step's processes, and give the Trainer "
    "devices=trial.processes and num_nodes=trial.nodes"
)
_LONG_VALIDATION_SECONDS = 1
"""A validation that takes longer may outlast the `grace` period, so a checkpoint precedes it."""


class TrialCallback(Callback):
    """A Lightning callback that reports the logged metrics of each epoch to a dasktrain trial.

    The callback ends `fit` when the trial is pruned, and resumes it from the trial's checkpoint.
    Checkpoints are taken after each epoch, every `checkpoint_seconds` within one, and when the
    trial is asked to stop. The trial's model is the weights of the last validation, or of the best
    under `score: best` or a `ModelCheckpoint` with a `monitor`.

    Example:
        def train(trial):
            trainer = L.Trainer(max_epochs=10, callbacks=[TrialCallback(trial)])
            trainer.fit(Classifier(**trial.params), datamodule=Digits())
    """

    _fit: ResumableFit
    _trainer: Trainer
    _best: _BestWeights

    def __init__(self, trial: Trial, checkpoint_seconds: float = 30) -> None:
        if not isinstance(checkpoint_seconds, int | float) or not checkpoint_seconds >= 0:
            raise TrialError(
                f"checkpoint_seconds is a number from 0 up, not {checkpoint_seconds!r}"
            )
        self._trial, self._checkpoint_seconds = cast(RunningTrial, trial), checkpoint_seconds
        self._unreported_epoch: int | None = None
        self._metrics: dict[str, float] = {}
        self._saved_at = self._validating_since = time.monotonic()
        self._validation_seconds = math.inf
        self._is_saved_for_validation = False
        self._finders = Finders()
        self._validated: str | None = None
        """A checksum of the weights that the last validation saw."""
        self._is_first_batch = self._saves_what_is_validated = False
        _ = trial.stopping  # the first read installs the trial's SIGTERM handler
        self._original_sigterm_handler = signal.getsignal(signal.SIGTERM)
        rank_zero_only.rank = trial.rank  # type: ignore[attr-defined]

    def __getstate__(self) -> Any:
        raise TrialError(_DEVICES_MESSAGE)  # only a strategy that spawns pickles callbacks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size != self._trial.world_size:
            raise TrialError(_DEVICES_MESSAGE)
        if stage != "fit":
            return
        if (strategy := type(trainer.strategy)).load_checkpoint is not Strategy.load_checkpoint:
            raise TrialError(
                f"the TrialCallback cannot save or resume the shards of {strategy.__name__}; give "
                'the Trainer strategy="ddp", or run the script as a command with its own checkpoint'
            )
        check_trainer(trainer)
        self._trainer = trainer
        saved = None if self._finders.note(trainer) else self._trial.restore()
        if saved is not None:
            self._metrics, self._validated = saved["metrics"], saved.get("validated")
            self._finders.restore(trainer, saved.get("found", {}))
        self._best = _BestWeights(self._trial, trainer, (saved or {}).get("best"))
        hooks = (functools.partial(each, trainer) for each in (self._after_step, self._finish))
        self._fit = ResumableFit(trainer, self, saved, *hooks)

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo_sigterm_handler()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._undo_sigterm_handler()
        self._saved_at = time.monotonic()

    def _undo_sigterm_handler(self) -> None:
        """Put back the SIGTERM handler that Lightning replaced.

        Lightning's handler leads to an exception, which would fail a trial that could be resumed.
        """
        signal.signal(signal.SIGTERM, self._original_sigterm_handler)

    # An epoch is reported only when the next one starts. By then the module's hooks, early stopping
    # and plateau schedulers have all run, so the metrics and the checkpoint are complete.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unreported_epoch = trainer.current_epoch + 1

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._unreported_epoch is not None:
            # The report may end a smoke trial before `_finish`, and later steps need weights.
            if self._trial.smoke and not self._best.has_saved:
                self._trial.save_model(pl_module)
            self._report(trainer, with_checkpoint=True)
        if _on_any_rank(trainer, self._trial.stopping)[0]:
            raise Stopped  # nothing was trained since the last checkpoint
        self._fit.begin_epoch()

    def _finish(self, trainer: Trainer) -> None:
        """Validate once more if the weights are not those that were scored.

        Steps may have followed the last validation, or a callback may swap in averaged weights.
        """
        module = trainer.lightning_module
        is_scored = not trainer.enable_validation or self._validated == _checksum(module)
        if not self._best.is_wanted:
            self._trial.save_scored_model(module, {})
        if self._unreported_epoch is not None and _on_any_rank(trainer, not is_scored)[0]:
            self._saves_what_is_validated, trainer.validating = not self._best.is_wanted, True
            trainer.fit_loop.epoch_loop.val_loop.run()
            self._saves_what_is_validated, trainer.training = False, True
        if self._unreported_epoch is not None:
            self._report(trainer, with_checkpoint=False)
        if self._best.is_wanted:  # these weights count if the function returns metrics of its own
            self._trial.save_scored_model(module, None, is_spare=True)

    def _report(self, trainer: Trainer, *, with_checkpoint: bool) -> None:
        epoch, self._unreported_epoch = self._unreported_epoch, None
        # Lightning keeps a metric's value until it is logged again, but forgets it on a resume, so
        # the values are kept here too, and saved with the checkpoint.
        self._metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}
        counter = self._trial.assignment.progress
        if counter in ("global_step", "step") and counter not in trainer.callback_metrics:
            self._metrics[counter] = trainer.global_step
        self._best.before_report(trainer.lightning_module, self._metrics)
        saved = self._state(within_epoch=False) if with_checkpoint else None
        self._trial.report(self._metrics, checkpoint=saved, epoch=epoch, last=not with_checkpoint)
        self._saved_at = time.monotonic()

    def _state(self, *, within_epoch: bool) -> dict[str, Any]:
        own = {"metrics": self._metrics, "validated": self._validated, "best": self._best.cost}
        found = {"found": self._finders.state(self._trainer)}
        state = self._fit.state(within_epoch=within_epoch)
        self._trial.flaw = next((each["flaw"] for each in state["ranks"] if each["flaw"]), None)
        return state | own | found

    def _after_step(self, trainer: Trainer, validates_next: bool) -> None:
        heartbeat.beat()
        is_due = time.monotonic() - self._saved_at >= self._checkpoint_seconds or (
            validates_next and self._validation_seconds > _LONG_VALIDATION_SECONDS
        )
        is_stopping, is_due = _on_any_rank(trainer, self._trial.stopping, is_due)
        if is_stopping or is_due:
            self._trial.save_checkpoint(self._state(within_epoch=True), trainer.global_step)
            self._saved_at = time.monotonic()
        if is_stopping:
            raise Stopped
        self._is_saved_for_validation = is_due and validates_next

    # No checkpoint is taken during a validation, since callbacks may swap the weights for it.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validating_since, self._is_first_batch = time.monotonic(), True

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        heartbeat.beat()
        if self._is_first_batch and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated, self._is_first_batch = _checksum(trainer.lightning_module), False
            self._best.note_validated(trainer.lightning_module)
            if self._saves_what_is_validated:
                self._trial.save_scored_model(trainer.lightning_module, {})
        # Several ranks cannot agree to stop during validation, as their batch counts may differ.
        if self._is_saved_for_validation and trainer.world_size == 1 and self._trial.stopping:
            raise Stopped

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_saved_for_validation = False
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validation_seconds = time.monotonic() - self._validating_since


def _checksum(module: LightningModule) -> str:
    tensors = (*module.parameters(), *module.buffers())
    floats = (each for each in tensors if each.is_floating_point() and not is_lazy(each))
    return repr([x.detach().sum(dtype=torch.float64).item() for x in floats])


def _on_any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    return on_any_rank(*flags, world_size=trainer.world_size, device=trainer.strategy.root_device)


class _BestWeights:
    """Saves the weights of each report that is the best so far, by `score: best` or a monitor.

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
