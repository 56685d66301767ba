"""The state that changes while a trial trains, which a checkpoint saves and restores."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from dasktrain.data.nested import map_tensors
from dasktrain.errors import TrialError
from dasktrain.seeds import (
    derive_seed,
    generator_states,
    generators_kept,
    seed_all,
    set_generator_states,
)
from dasktrain.training.callbacks import Callbacks, ExitHooks, Training
from dasktrain.training.checkpoint.attributes import Attributes
from dasktrain.training.checkpoint.built_objects import BuiltObjects
from dasktrain.training.checkpoint.files import Frozen, Row, SavedState, freeze, thaw
from dasktrain.training.forward import Forward
from dasktrain.training.loop.stage import Stage
from dasktrain.training.loop.stepper import Counts, Stepper
from dasktrain.training.modes import FrozenParts, Modes, modes_of, set_modes, weights_in
from dasktrain.training.setup import Setup


@dataclass
class Totals:
    """Running totals of the training. Checkpoints store these fields by name."""

    stage_epochs: int = 0
    """The intervals that the current stage has begun."""
    train_seconds: float = 0.0
    val_seconds: float = 0.0
    classes: dict[str, Any] = field(default_factory=dict)
    """For each split, the counts by class of the last validation."""
    kind: str = "other"
    """The kind of task, which is known once a batch has been seen."""


class State:
    """One rank's training state: the current stage, the callbacks and the history."""

    stage: Stage
    stepper: Stepper

    def __init__(self, setup: Setup, saved: SavedState | None) -> None:
        """Open a stage, call the `on_start` hooks, and restore `saved` if it is given."""
        self._setup, trainer = setup, setup.job.trainer
        self.stages = trainer.by_stage() if trainer.stages else [trainer] * len(setup.data.train)
        info = deepcopy(setup.job.assignment.info)  # or a callback could change what is trained
        self.training = Training(model=setup.model, rank=setup.replica.rank, trial=info)
        self.callbacks = Callbacks.build(trainer.callbacks)
        self._modes_as_built = modes_of(setup.model)
        self.history: list[Row] = []
        self.totals = Totals()
        self.best_epoch = 0
        """Which row of the history is the stage's best, counted from 1."""
        self._interval_start: Frozen | None = None
        """The state before this interval's `on_epoch_start` hooks, which a resume calls again."""
        self.exit_hooks = ExitHooks(
            self.callbacks.hooks("on_exit"), self.training, setup.replica.processes
        )
        with self.exit_hooks.on_exceptions():
            self._start(saved)

    def _start(self, saved: SavedState | None) -> None:
        setup = self._setup
        if saved:
            self.load_weights(saved)
            set_modes(setup.model, self._modes_as_built)
        self._forward, self._ddp = _wrap_model(setup)
        self._open_stage(saved.state["stage"] if saved else 0, trial_epochs=0)
        self.callbacks.call("on_start", self.training)
        self._frozen_parts = FrozenParts(setup.model)
        layers = dict(setup.model.named_modules())
        callbacks = {f"callback {name}": each for name, each in self.callbacks.by_name.items()}
        self._attributes = Attributes(layers)
        self._objects = BuiltObjects(layers, callbacks | {"the training": self.training})
        for key, each in callbacks.items():
            if not hasattr(each, "state_dict"):
                self._objects.reachable.add_callback(key, each)
        self._track_loss()
        if saved:
            self._restore(saved)

    @property
    def is_in_interval(self) -> bool:
        return self._interval_start is not None

    @property
    def epoch(self) -> int:
        """The number of the current interval, from 1. Reports, logs and callbacks all use it."""
        return len(self.history) + self.is_in_interval

    def begin_interval(self) -> None:
        self.totals.stage_epochs += 1
        # Before the first epoch, a callback is as a new one would be, and may have no state yet.
        callbacks = self.callbacks.state_dict(having="on_epoch_start") if self.history else {}
        self._interval_start = freeze((self.training.step, self.training.metrics, callbacks))
        self.training.epoch = self.epoch
        self._call_start_hooks()

    def end_interval(self, row: Row, metrics: Row | None) -> None:
        """Add `row` to the history. `metrics` is `None` for an epoch that was not validated."""
        self.history.append(row)
        self._interval_start = None
        self.stepper.end_interval(metrics)

    def open_next_stage(self) -> None:
        self.close()
        self._open_stage(self.training.stage + 1, self.stepper.counts.trial_epochs)
        self._track_loss()

    def close(self) -> None:
        self.stepper.close()
        self.stage.close()

    def obstacle(self) -> str | None:
        """Why a checkpoint that is taken now would not resume exactly, if there is a reason."""
        if not self.is_in_interval:
            return None
        if any(map(_has_cudnn_dropout, self._setup.model.modules())):
            return "cuDNN keeps the random state of a recurrent layer's dropout to itself"
        return self.callbacks.why_unsaved()

    def copy_weights(self) -> SavedState:
        """A copy of the weights, in the form that a newly built model can load."""
        return self._copy_in(self._modes_as_built)

    def _copy_in(self, modes: Modes, **state: Any) -> SavedState:
        state |= {"classes": self.totals.classes, "training": dict(modes)}

        def copy_attributes() -> None:
            if "shared" in state:  # only a checkpoint needs them
                state["attributes"] = freeze(self._attributes.state_dict())

        weights = weights_in(self._setup.model, modes, copy_attributes)
        return SavedState(weights, list(self.history), state, dict(self._setup.data.measured))

    def load_weights(self, saved: SavedState) -> None:
        """Restore the submodules' train or eval modes from `saved`, then load its weights."""
        modes = saved.state.get("training")
        if modes is None and "shared" in saved.state:  # a checkpoint of format 2
            modes = thaw(saved.state["shared"]).get("modes", {}).get("training")
        if modes is None:  # best weights of format 2, saved in eval mode
            modes = dict.fromkeys(self._modes_as_built, False)
        set_modes(self._setup.model, modes)
        try:
            self._setup.model.load_state_dict(saved.weights)
        except RuntimeError as error:
            raise TrialError(
                "the checkpoint does not fit the model as it is built now, as after an upgrade; "
                f"run it again with --redo {self._setup.job.assignment.info.step_name}: {error}"
            ) from None

    def gather_own_states(self) -> tuple[list[Frozen], str | None]:
        """Each rank's own state, such as its RNGs and data position, and any `Position.flaw`.

        All ranks must call this.
        """
        training, replica = self.training, self._setup.replica
        objects, flaw = self._objects.state()
        own = {
            "objects": objects,
            "stepper": self.stepper.state_dict(),
            "generators": generator_states(replica.device),
            "stopping": training.stopping,
            "loss": training.loss,
        }
        states, flaws = zip(*replica.gather((freeze(own), flaw)), strict=True)
        return list(states), next(filter(None, flaws), None)

    def copy(self, own_states: list[Frozen], *, is_finished: bool = False) -> SavedState:
        training, model = self.training, self._setup.model
        shared = {
            "step": training.step,
            "metrics": training.metrics,
            "progress": asdict(self.totals),
            "stage_state": self.stage.state_dict(with_optimizer=not is_finished),
            "callbacks": self.callbacks.state_dict(),
            "modes": {"requires_grad": {n: x.requires_grad for n, x in model.named_parameters()}},
            "output_ndims": self._forward.batch_axis.ndims,
        }
        # With no further step, on_epoch_end would not see the last gradients.
        may_be_over = self.is_in_interval and self.stepper.may_be_over
        if may_be_over and self.callbacks.hooks("on_epoch_end"):
            shared["gradients"] = [each.grad for each in model.parameters()]
        return self._copy_in(
            modes_of(model) if self.is_in_interval else {},  # the modes of the next step
            stage=training.stage,
            best_epoch=self.best_epoch,
            stretch_start=self._interval_start,
            shared=freeze(shared),
            own=own_states,
        )

    def _open_stage(self, number: int, trial_epochs: int) -> None:
        setup, training = self._setup, self.training
        self.stage = Stage(number, self.stages[number], setup, self._forward, self._ddp)
        self.stepper = Stepper(self.stage, setup, training, Counts(trial_epochs))
        training.stage, training.optimizer, training.stopping = number, self.stage.optimizer, False
        self.totals.stage_epochs = self.best_epoch = 0

    def _track_loss(self) -> None:
        key = f"the loss of stage {self.training.stage}"
        self._objects.reachable.add(key, self.stage.task.criterion)

    def _call_start_hooks(self) -> None:
        training, device = self.training, self._setup.replica.device

        def call() -> None:
            if self.callbacks.hooks("on_epoch_start"):
                with generators_kept(device):
                    seed_all(derive_seed(self._setup.job.seed, "hooks", training.epoch), device)
                    self.callbacks.call("on_epoch_start", training)

        self._frozen_parts.begin_epoch(call)
        self.callbacks.note_epoch_start()

    def _restore(self, saved: SavedState) -> None:
        training, model, device = self.training, self._setup.model, self._setup.replica.device
        self.history, self.best_epoch = saved.history, saved.state["best_epoch"]
        self._interval_start = saved.state.get("stretch_start")
        training.epoch = self.epoch
        self.load_weights(saved)  # again: on_start may have changed the weights
        if self._interval_start:
            # The hooks may set what no checkpoint holds, such as a dropout rate. Whatever else
            # they change is overwritten below.
            training.step, training.metrics, callbacks = thaw(
                deepcopy(self._interval_start), device
            )
            self.callbacks.load_state_dict(callbacks)
            self._call_start_hooks()
            self.load_weights(saved)
        if "attributes" in saved.state:
            self._attributes.load_state_dict(thaw(saved.state["attributes"], device))
        if "shared" in saved.state:
            shared, own = thaw(saved.state["shared"], device), self._own_state(saved.state["own"])
        else:
            shared, own = saved.state, _own_state_of_format_1(saved)
        self._objects.restore(own.get("objects"), device)
        training.step, training.metrics = shared["step"], shared.get("metrics", {})
        training.stopping, training.loss = own["stopping"], own["loss"]
        self.totals = Totals(**shared["progress"])
        self.stage.load_state_dict(shared["stage_state"])
        self.callbacks.load_state_dict(shared["callbacks"])
        self._forward.batch_axis.ndims = shared.get("output_ndims")
        learns = shared.get("modes", {}).get("requires_grad", {})
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(learns.get(name, parameter.requires_grad))
        gradients = shared.get("gradients", ())
        for parameter, gradient in zip(model.parameters(), gradients, strict=False):
            parameter.grad = gradient
        self.stepper.load_state_dict(own["stepper"])
        if own["generators"]:
            set_generator_states(own["generators"], device)

    def _own_state(self, own_states: list[Frozen]) -> dict[str, Any]:
        replica = self._setup.replica
        if len(own_states) != replica.processes and self.is_in_interval:
            self._setup.log(
                f"the checkpoint is of {len(own_states)} process(es), not {replica.processes}, so "
                "this epoch's random numbers and train metrics differ from an unbroken run's"
            )
        is_new = replica.rank >= len(own_states)
        own: dict[str, Any] = thaw(own_states[0 if is_new else replica.rank], replica.device)
        if is_new:
            own["generators"] = own["stepper"]["tally"] = None
        return own


def _wrap_model(setup: Setup) -> tuple[Forward, DistributedDataParallel | None]:
    """The model as training calls it: through DistributedDataParallel, and compiled."""
    trainer = setup.job.trainer
    wrapper: Any = setup.model
    ddp = None
    if setup.replica.processes > 1:
        # DDP only synchronises the parameters that are trainable when it is built. A callback
        # may unfreeze others later, so those are unfrozen while DDP is built.
        floats = (each for each in setup.model.parameters() if each.is_floating_point())
        frozen = [each for each in floats if trainer.callbacks and not each.requires_grad]
        for each in frozen:
            each.requires_grad_(True)
        # find_unused_parameters also stops DDP from rebuilding its gradient buckets after the
        # first step, which would change the order of summation after a resume.
        wrapper = ddp = DistributedDataParallel(wrapper, find_unused_parameters=True)
        for each in frozen:
            each.requires_grad_(False)
    if trainer.compile:
        # Otherwise the runner's earlier trials would use up torch's recompilation limit.
        torch.compiler.reset()
        wrapper = torch.compile(wrapper, **trainer.compile.model_dump())
        if trainer.compile.mode:
            wrapper = _with_cloned_outputs(wrapper)
    return replace(setup.forward, call=wrapper), ddp


def _with_cloned_outputs(model: Callable[..., Any]) -> Callable[..., Any]:
    """Clone `model`'s outputs: a CUDA graph overwrites them while the metrics still hold them."""
    return lambda *args, **kwargs: map_tensors(torch.clone, model(*args, **kwargs))


def _has_cudnn_dropout(part: torch.nn.Module) -> bool:
    if isinstance(part, torch.nn.RNNBase) and part.training and part.dropout:
        is_acceptable: Any = torch.backends.cudnn.is_acceptable
        return part.num_layers > 1 and is_acceptable(next(part.parameters()))
    return False


def _own_state_of_format_1(saved: SavedState) -> dict[str, Any]:
    """A rank's state from a format-1 checkpoint, taken between epochs and so without RNG states."""
    state = saved.state
    counts = Counts(len(saved.history), state["progress"]["stage_epochs"], state["step"])
    stepper = {"counts": asdict(counts), "place": None, "tally": None}
    return {"stepper": stepper, "generators": None, "stopping": state["stopping"], "loss": None}
