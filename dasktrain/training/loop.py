"""The outer loop: stages and epochs, validation, the best weights, and checkpoints."""

from __future__ import annotations

import time
from collections.abc import Callable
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
    copied,
    history_csv,
    weights_of,
)
from dasktrain.training.evaluation import score
from dasktrain.training.forward import Forward
from dasktrain.training.nested import map_tensors
from dasktrain.training.scoring.goals import objective_goals
from dasktrain.training.scoring.metrics import as_number
from dasktrain.training.seeds import derive_seed, seed_all
from dasktrain.training.setup import Setup
from dasktrain.training.stage import Stage
from dasktrain.training.trial import Sink

_NOT_SCORES = ("epoch", "lr")


class Loop:
    """Trains one model. In a parallel trial each process runs one, and the first has a `sink`."""

    _stage: Stage

    def __init__(self, setup: Setup, sink: Sink | None) -> None:
        self._setup, self._sink, self._job = setup, sink, setup.job
        trainer = setup.job.trainer
        self._stages = trainer.by_stage() if trainer.stages else [trainer] * len(setup.data.train)
        self._goal = objective_goals(setup.job.objectives)[0]
        self._training = Training(model=setup.model, rank=setup.place.rank)
        self._callbacks = Callbacks.build(trainer.callbacks)
        self._history: list[Row] = []
        self._best: SavedState | None = None
        self._progress: dict[str, Any] = {
            "stage_epochs": 0,
            "train_seconds": 0.0,
            "val_seconds": 0.0,
            "classes": {},
            "kind": "other",
        }
        self._committed: tuple[Position, dict[str, SavedState | bytes]] = (Position(0), {})
        self._committed_at = time.monotonic()

    def run(self) -> dict[str, float]:
        """Train, or go on from the checkpoint, and return the metrics of the saved weights."""
        training = self._training
        self._begin()
        try:
            while True:
                while not training.stopping:
                    self._epoch()
                if training.stage == len(self._stages) - 1:
                    return self._finish()
                self._setup.model.load_state_dict(self._kept(self._snapshot({})).weights)
                self._stage.close()
                self._open_stage(training.stage + 1)
        except (Pruned, TrialError):
            # The last checkpoint goes again, as this commit may replace one that still waits.
            position, files = self._committed
            if self._sink and self._history:
                self._sink.commit(position, Files({**files, HISTORY: history_csv(self._history)}))
            raise
        finally:
            self._stage.close()

    def _begin(self) -> None:
        setup, training, folder = self._setup, self._training, self._job.folder
        saved = SavedState.read(folder / CHECKPOINT)
        if saved:
            setup.model.load_state_dict(saved.weights)
        self._wrap_model()
        self._open_stage(saved.state["stage"] if saved else 0)
        self._callbacks.call("on_start", training)
        if not saved:
            return
        state = saved.state
        setup.model.load_state_dict(saved.weights)  # again, since on_start may change them
        self._stage.load_state_dict(state["stage_state"])
        self._callbacks.load_state_dict(state["callbacks"])
        self._history, self._progress = saved.history, state["progress"]
        training.epoch, training.step = len(saved.history), state["step"]
        training.stopping = state["stopping"]
        self._best = SavedState.read(folder / BEST) if state["best_epoch"] else None
        if (len(self._best.history) if self._best else 0) != state["best_epoch"]:
            raise TrialError(f"{BEST} is not from the same moment as {CHECKPOINT}")
        self._committed = (Position(training.epoch, training.step), {})
        setup.log(f"continuing after epoch {training.epoch}")

    def _wrap_model(self) -> None:
        setup, trainer = self._setup, self._job.trainer
        wrapper: Any = setup.model
        self._parallel = None
        if setup.place.processes > 1:
            # DDP only ever shares the gradients of what is trainable now, and a callback may thaw.
            floats = (each for each in setup.model.parameters() if each.is_floating_point())
            frozen = [each for each in floats if trainer.callbacks and not each.requires_grad]
            for each in frozen:
                each.requires_grad_(True)
            # Looking for unused parameters also stops DDP from regrouping the gradients after
            # its first step, which would change the order of sums after a restart.
            wrapper = self._parallel = DistributedDataParallel(wrapper, find_unused_parameters=True)
            for each in frozen:
                each.requires_grad_(False)
        if trainer.compile:
            torch.compiler.reset()  # or earlier trials would use up the allowed recompilations
            wrapper = torch.compile(wrapper, **trainer.compile.model_dump())
            if trainer.compile.mode:
                wrapper = _with_own_outputs(wrapper)
        self._forward = Forward(setup.model, trainer.precision, setup.place.device, wrapper)

    def _open_stage(self, number: int) -> None:
        self._stage = Stage(
            number, self._stages[number], self._setup, self._forward, self._parallel
        )
        self._training.stage, self._training.optimizer = number, self._stage.optimizer
        self._training.stopping = False
        self._progress["stage_epochs"] = 0
        self._best = None

    def _epoch(self) -> None:
        setup, stage, training, progress = self._setup, self._stage, self._training, self._progress
        training.epoch += 1
        progress["stage_epochs"] += 1
        started = time.monotonic()
        setup.model.train()
        if hooks := self._callbacks.hooks("on_epoch_start"):
            seed_all(derive_seed(self._job.seed, "hooks", training.epoch), setup.place.device)
            for hook in hooks:
                hook(training)
        row = {"epoch": training.epoch, "lr": float(stage.optimizer.param_groups[0]["lr"])}
        metrics = stage.train_epoch(training, self._callbacks.hooks("on_batch_end"))
        progress["kind"] = stage.task.kind
        progress["train_seconds"] += time.monotonic() - started

        out_of_epochs = self._job.smoke or progress["stage_epochs"] == stage.settings.epochs
        training.stopping = any(setup.place.gather(training.stopping or out_of_epochs))
        validated = (
            training.stopping or not progress["stage_epochs"] % stage.settings.validate_every
        )
        if validated:
            metrics = self._validate(metrics)
        self._history.append(row | metrics)
        stage.end_epoch(metrics if validated else None)
        last = training.stopping and training.stage == len(self._stages) - 1
        if validated:
            best = self._best.history[-1][self._goal.metric] if self._best else None
            if self._goal.improves(self._goal.value_in(metrics), best):
                self._best = self._snapshot({})
            scores = ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())
            setup.log(f"epoch {training.epoch}: {scores}, lr {row['lr']:.3g}")
            if training.stopping and not out_of_epochs:
                setup.log(f"stopped early after epoch {training.epoch}")
            if self._sink:
                self._sink.report_epoch({**metrics, "lr": row["lr"]}, training.epoch, last=last)
        due = time.monotonic() - self._committed_at >= self._job.trainer.checkpoint_seconds
        if due and not last and self._sink:
            self._commit(self._checkpoint(), {})

    def _validate(self, train_metrics: dict[str, float]) -> dict[str, float]:
        setup, stage, training = self._setup, self._stage, self._training
        started = time.monotonic()
        if self._parallel:  # batch statistics differ between processes, and the first's are saved
            for buffer in setup.model.buffers():
                torch.distributed.broadcast(buffer, src=0)
        scores, totals = score(setup, stage.task, stage.validated, setup.metrics.under_attack)
        self._progress["classes"] = {
            split: counts
            for split, each in totals.items()
            if (counts := each.by_class(setup.classes))
        }
        self._progress["val_seconds"] += time.monotonic() - started
        training.metrics = train_metrics | scores
        self._callbacks.call("on_epoch_end", training)
        numbers = {name: as_number(name, value) for name, value in training.metrics.items()}
        training.metrics = setup.place.gather(numbers)[0]
        stage.callbacks.call("on_epoch_end", training)
        training.stopping = any(setup.place.gather(training.stopping))
        return training.metrics

    def _snapshot(self, state: dict[str, Any]) -> SavedState:
        state = {**state, "classes": self._progress["classes"]}
        return SavedState(weights_of(self._setup.model), list(self._history), state)

    def _checkpoint(self) -> SavedState:
        state = {
            "stage": self._training.stage,
            "step": self._training.step,
            "stopping": self._training.stopping,
            "progress": self._progress,
            "stage_state": self._stage.state_dict(),
            "callbacks": self._callbacks.state_dict(),
            "best_epoch": len(self._best.history) if self._best else 0,
        }
        return self._snapshot(copied(state))

    def _kept(self, last: SavedState) -> SavedState:
        return self._best if self._best and self._job.trainer.weights == "best" else last

    def _commit(self, checkpoint: SavedState, more: dict[str, bytes]) -> None:
        assert self._sink is not None
        files: dict[str, SavedState | bytes] = {**self._training.files, **more}
        files |= {BEST: self._best} if self._best else {}
        files |= {HISTORY: history_csv(self._history), CHECKPOINT: checkpoint}
        position = Position(self._training.epoch, self._training.step)
        self._committed, self._committed_at = (position, files), time.monotonic()
        self._sink.commit(position, Files(files))

    def _finish(self) -> dict[str, float]:
        setup, training, progress = self._setup, self._training, self._progress
        checkpoint = self._checkpoint()
        kept = self._kept(checkpoint)
        performance = {k: value for k, value in kept.history[-1].items() if k not in _NOT_SCORES}
        if hooks := self._callbacks.hooks("on_end"):
            setup.model.load_state_dict(kept.weights)
            setup.model.eval()
            training.metrics = dict(performance)
            seed_all(derive_seed(self._job.seed, "end"), setup.place.device)
            for hook in hooks:
                hook(training)
        if self._sink:
            stats = {
                "performance": performance,
                "epochs": training.epoch,
                "saved_epoch": len(kept.history),
                "steps": training.step,
                "processes": setup.place.processes,
                "train_seconds": round(progress["train_seconds"], 3),
                "val_seconds": round(progress["val_seconds"], 3),
                "classes": kept.state["classes"],
            }
            setup.log(f"saving the weights of epoch {len(kept.history)}")
            self._commit(checkpoint, setup.model_files(progress["kind"], stats))
            self._sink.save_model(kept.weights)
        return performance


def _with_own_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    """A CUDA graph overwrites its outputs at the next call, and metrics hold on to them."""
    return lambda *args, **kwargs: map_tensors(torch.clone, model(*args, **kwargs))
