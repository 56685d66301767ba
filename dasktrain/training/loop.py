"""The outer loop: stages and epochs, validation, the best weights, and checkpoints."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.distributed
from torch.nn.parallel import DistributedDataParallel

from dasktrain.errors import Pruned, TrialError
from dasktrain.protocol.wire import Position
from dasktrain.training.callbacks import Callbacks, Training
from dasktrain.training.checkpoint import (
    BEST,
    CHECKPOINT,
    HISTORY,
    Files,
    Row,
    SavedState,
    cpu_copy,
    history_csv,
    weights_of,
)
from dasktrain.training.evaluation import score
from dasktrain.training.forward import Forward
from dasktrain.training.modes import FrozenParts
from dasktrain.training.nested import map_tensors
from dasktrain.training.scoring.goals import objective_goals
from dasktrain.training.scoring.metrics import as_number
from dasktrain.training.seeds import derive_seed, seed_all
from dasktrain.training.setup import Setup
from dasktrain.training.stage import Stage
from dasktrain.training.trial import Sink

_NON_METRIC_COLUMNS = ("epoch", "lr")


@dataclass
class _Progress:
    """What the loop has counted so far. Checkpoints store these fields by name."""

    stage_epochs: int = 0
    """The epochs of the current stage."""
    train_seconds: float = 0.0
    val_seconds: float = 0.0
    classes: dict[str, Any] = field(default_factory=dict)
    """For each split, the counts by class of the last validation."""
    kind: str = "other"
    """The kind of task, which is known once a batch has been seen."""


class Loop:
    """Trains one model. In a parallel trial each rank runs a loop; only rank 0 has a `sink`."""

    _stage: Stage

    def __init__(self, setup: Setup, sink: Sink | None) -> None:
        self._setup, self._sink, self._job = setup, sink, setup.job
        trainer = setup.job.trainer
        self._stages = trainer.by_stage() if trainer.stages else [trainer] * len(setup.data.train)
        self._goal = objective_goals(setup.job.objectives)[0]
        self._training = Training(model=setup.model, rank=setup.replica.rank)
        self._callbacks = Callbacks.build(trainer.callbacks)
        self._history: list[Row] = []
        self._best: SavedState | None = None
        self._progress = _Progress()
        self._last_commit: tuple[Position, dict[str, SavedState | bytes]] = (Position(0), {})
        self._last_commit_time = time.monotonic()

    def run(self) -> dict[str, float]:
        """Train, or go on from the checkpoint, and return the metrics of the saved weights."""
        training = self._training
        self._begin()
        try:
            while True:
                while not training.stopping:
                    self._run_epoch()
                if training.stage == len(self._stages) - 1:
                    return self._finish()
                self._setup.model.load_state_dict(self._state_to_keep(self._copy_state({})).weights)
                self._stage.close()
                self._open_stage(training.stage + 1)
        except (Pruned, TrialError):
            # Save the history up to this epoch. The previous commit's files are included, because
            # this commit replaces that one if it is still waiting to be written.
            position, files = self._last_commit
            if self._sink and self._history:
                self._sink.commit(Files(position, {**files, HISTORY: history_csv(self._history)}))
            raise
        finally:
            self._stage.close()

    def _begin(self) -> None:
        """Open a stage, call the `on_start` hooks, and restore the checkpoint if there is one."""
        setup, training, folder = self._setup, self._training, self._job.folder
        saved = SavedState.read(folder / CHECKPOINT)
        if saved:
            setup.model.load_state_dict(saved.weights)
        self._wrap_model()
        self._open_stage(saved.state["stage"] if saved else 0)
        self._callbacks.call("on_start", training)
        self._frozen_parts = FrozenParts(setup.model, is_kept=not self._job.has_first_rules)
        if not saved:
            return
        state = saved.state
        setup.model.load_state_dict(saved.weights)  # again: on_start may have changed the weights
        self._stage.load_state_dict(state["stage_state"])
        self._callbacks.load_state_dict(state["callbacks"])
        self._history, self._progress = saved.history, _Progress(**state["progress"])
        training.epoch, training.step = len(saved.history), state["step"]
        training.stopping = state["stopping"]
        self._best = SavedState.read(folder / BEST) if state["best_epoch"] else None
        if (len(self._best.history) if self._best else 0) != state["best_epoch"]:
            raise TrialError(f"{BEST} is not from the same moment as {CHECKPOINT}")
        self._last_commit = (Position(training.epoch, training.step), {})
        setup.log(f"continuing after epoch {training.epoch}")

    def _wrap_model(self) -> None:
        setup, trainer = self._setup, self._job.trainer
        wrapper: Any = setup.model
        self._ddp = None
        if setup.replica.processes > 1:
            # DDP only synchronises the parameters that are trainable when it is built. A callback
            # may unfreeze others later, so those are unfrozen while DDP is built.
            floats = (each for each in setup.model.parameters() if each.is_floating_point())
            frozen = [each for each in floats if trainer.callbacks and not each.requires_grad]
            for each in frozen:
                each.requires_grad_(True)
            # find_unused_parameters also stops DDP from rebuilding its gradient buckets after the
            # first step, which would change the order of summation after a restart.
            wrapper = self._ddp = DistributedDataParallel(wrapper, find_unused_parameters=True)
            for each in frozen:
                each.requires_grad_(False)
        if trainer.compile:
            # Otherwise the runner's earlier trials would use up torch's recompilation limit.
            torch.compiler.reset()
            wrapper = torch.compile(wrapper, **trainer.compile.model_dump())
            if trainer.compile.mode:
                wrapper = _with_cloned_outputs(wrapper)
        device, batch_axis = setup.replica.device, setup.forward.batch_axis
        self._forward = Forward(setup.model, trainer.precision, device, batch_axis, wrapper)

    def _open_stage(self, number: int) -> None:
        self._stage = Stage(number, self._stages[number], self._setup, self._forward, self._ddp)
        self._training.stage, self._training.optimizer = number, self._stage.optimizer
        self._training.stopping = False
        self._progress.stage_epochs = 0
        self._best = None

    def _run_epoch(self) -> None:
        setup, stage, training, progress = self._setup, self._stage, self._training, self._progress
        training.epoch += 1
        progress.stage_epochs += 1
        started = time.monotonic()
        self._frozen_parts.begin_epoch(self._call_epoch_start_hooks)
        row = {"epoch": training.epoch, "lr": float(stage.optimizer.param_groups[0]["lr"])}
        metrics = stage.train_epoch(training, self._callbacks.hooks("on_batch_end"))
        progress.kind = stage.task.kind
        progress.train_seconds += time.monotonic() - started

        out_of_epochs = self._job.smoke or progress.stage_epochs == stage.settings.epochs
        training.stopping = any(setup.replica.gather(training.stopping or out_of_epochs))
        validated = training.stopping or not progress.stage_epochs % stage.settings.validate_every
        if validated:
            metrics = self._validate(metrics)
        self._history.append(row | metrics)
        stage.end_epoch(metrics if validated else None)
        last = training.stopping and training.stage == len(self._stages) - 1
        if validated:
            best = self._best.history[-1][self._goal.metric] if self._best else None
            if self._goal.improves(self._goal.value_in(metrics), best):
                self._best = self._copy_state({})
            scores = ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())
            setup.log(f"epoch {training.epoch}: {scores}, lr {row['lr']:.3g}")
            if training.stopping and not out_of_epochs:
                setup.log(f"stopped early after epoch {training.epoch}")
            if self._sink:
                self._sink.report_epoch({**metrics, "lr": row["lr"]}, training.epoch, last=last)
        checkpoint_due = (
            time.monotonic() - self._last_commit_time >= self._job.trainer.checkpoint_seconds
        )
        if checkpoint_due and not last and self._sink:
            self._commit(self._checkpoint(), {})

    def _call_epoch_start_hooks(self) -> None:
        if hooks := self._callbacks.hooks("on_epoch_start"):
            seed = derive_seed(self._job.seed, "hooks", self._training.epoch)
            seed_all(seed, self._setup.replica.device)
            for hook in hooks:
                hook(self._training)

    def _validate(self, train_metrics: dict[str, float]) -> dict[str, float]:
        setup, stage, training = self._setup, self._stage, self._training
        started = time.monotonic()
        # Batch norm statistics differ between ranks. Score with rank 0's, which are saved.
        if self._ddp:
            for buffer in setup.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        scores, totals = score(
            setup, stage.task, stage.val_batches, setup.metrics.adversarial_names
        )
        self._progress.classes = {
            split: counts
            for split, each in totals.items()
            if (counts := each.by_class(setup.classes))
        }
        self._progress.val_seconds += time.monotonic() - started
        training.metrics = train_metrics | scores
        self._callbacks.call("on_epoch_end", training)
        numbers = {name: as_number(name, value) for name, value in training.metrics.items()}
        training.metrics = setup.replica.gather(numbers)[0]
        stage.callbacks.call("on_epoch_end", training)
        training.stopping = any(setup.replica.gather(training.stopping))
        return training.metrics

    def _copy_state(self, state: dict[str, Any]) -> SavedState:
        state = {**state, "classes": self._progress.classes}
        return SavedState(weights_of(self._setup.model), list(self._history), state)

    def _checkpoint(self) -> SavedState:
        state = {
            "stage": self._training.stage,
            "step": self._training.step,
            "stopping": self._training.stopping,
            "progress": asdict(self._progress),
            "stage_state": self._stage.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "best_epoch": len(self._best.history) if self._best else 0,
        }
        return self._copy_state(cpu_copy(state))

    def _state_to_keep(self, last: SavedState) -> SavedState:
        """The stage's best epoch under `weights: best`, if there is one; otherwise `last`."""
        return self._best if self._best and self._job.trainer.weights == "best" else last

    def _commit(self, checkpoint: SavedState, extra_files: dict[str, bytes]) -> None:
        assert self._sink is not None
        files: dict[str, SavedState | bytes] = {**self._training.files, **extra_files}
        files |= {BEST: self._best} if self._best else {}
        files |= {HISTORY: history_csv(self._history), CHECKPOINT: checkpoint}
        position = Position(self._training.epoch, self._training.step)
        self._last_commit, self._last_commit_time = (position, files), time.monotonic()
        self._sink.commit(Files(position, files))

    def _finish(self) -> dict[str, float]:
        setup, training, progress = self._setup, self._training, self._progress
        checkpoint = self._checkpoint()
        kept = self._state_to_keep(checkpoint)
        performance = {
            k: value for k, value in kept.history[-1].items() if k not in _NON_METRIC_COLUMNS
        }
        if hooks := self._callbacks.hooks("on_end"):
            setup.model.load_state_dict(kept.weights)
            setup.model.eval()
            training.metrics = dict(performance)
            seed_all(derive_seed(self._job.seed, "end"), setup.replica.device)
            for hook in hooks:
                hook(training)
        if self._sink:
            stats = {
                "performance": performance,
                "epochs": training.epoch,
                "saved_epoch": len(kept.history),
                "steps": training.step,
                "processes": setup.replica.processes,
                "train_seconds": round(progress.train_seconds, 3),
                "val_seconds": round(progress.val_seconds, 3),
                "classes": kept.state["classes"],
            }
            setup.log(f"saving the weights of epoch {len(kept.history)}")
            self._commit(
                checkpoint, setup.model_files(progress.kind, self._stage.task.class_axis, stats)
            )
            self._sink.save_model(kept.weights)
        return performance


def _with_cloned_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    """Clone `model`'s outputs: a CUDA graph overwrites them while the metrics still hold them."""
    return lambda *args, **kwargs: map_tensors(torch.clone, model(*args, **kwargs))
