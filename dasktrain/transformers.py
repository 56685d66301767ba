"""A `transformers.Trainer` as a trial. Install with `pip install 'dasktrain[transformers]'`."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
import transformers
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import SaveStrategy

from dasktrain import heartbeat
from dasktrain.errors import Stopped, TrialError
from dasktrain.isolation.patches.patching import wrap
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.ranks import on_any_rank
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.runner.trial import Trial
from dasktrain.training.checkpoint.attributes import Attributes
from dasktrain.training.checkpoint.built_objects import BuiltObjects
from dasktrain.training.modes import modes_of, set_modes

__all__ = ["TrialCallback"]

_TRAINED: weakref.WeakSet[Trial] = weakref.WeakSet()
_SHARDED = (
    *("is_deepspeed_enabled", "is_fsdp_enabled", "is_fsdp_xla_enabled"),
    "is_distributed_loading_by_transformers",
)
_LOADERS = ("_load_from_checkpoint", "_load_best_model")
_PRIVATE_METHODS = (
    *_LOADERS,
    "get_batch_samples",
    "_save_checkpoint",
    "_issue_warnings_after_load",
)
"""The undocumented methods of the `Trainer` that the callback replaces during `train`."""
_SHARDS_MESSAGE = (
    "the TrialCallback cannot save or resume a model in shards, as FSDP and DeepSpeed make them; "
    "train without those, or run the script as a command with its own checkpoint"
)


class TrialCallback(TrainerCallback):
    """A `transformers` callback that reports each evaluation to a dasktrain trial.

    The callback ends `train` when the trial is pruned, resumes it from the trial's checkpoint, and
    saves the final model as the trial's. When asked to stop, it saves after the current step.

    Example:
        def train(trial):
            arguments = TrainingArguments(eval_strategy="epoch", **trial.params)
            Trainer(model(), arguments, callbacks=[TrialCallback(trial)], **datasets()).train()
    """

    _attributes: Attributes
    _objects: BuiltObjects
    _trainer: Trainer

    def __init__(self, trial: Trial) -> None:
        if missing := [name for name in _PRIVATE_METHODS if not hasattr(Trainer, name)]:
            raise TrialError(
                f"the TrialCallback does not work with transformers {transformers.__version__}, "
                f"whose Trainer has no {missing[0]}; install an earlier transformers 5, or run "
                "the script as a command with its own checkpoint"
            )
        self._trial = cast(RunningTrial, trial)
        self._logged: dict[str, Any] = {}
        self._is_training = False
        self._sets, self._evaluated = 1, 0
        """The number of evaluation datasets, and of calls of `on_evaluate`: one for each."""
        self._first_step = self._evaluated_at = 0
        self._is_save_deferred = False
        self._is_stopping = False
        self._was_over = False
        """Whether the trial's checkpoint was saved after training had ended or stopped early."""

    def _train(self, trainer: Trainer, train: Callable[..., Any], start: Any) -> Any:
        """Call `train`, resuming from the trial's checkpoint, or else from the user's `start`."""
        arguments, trial, self._trainer = trainer.args, self._trial, trainer
        if trial.world_size > 1 and any(getattr(trainer, each, False) for each in _SHARDED):
            raise TrialError(_SHARDS_MESSAGE)
        if arguments.world_size != trial.world_size:
            raise TrialError(
                f"the Trainer has {arguments.world_size} process(es), and the trial has "
                f"{trial.world_size}; make the TrainingArguments within the trial's function"
            )
        if trial in _TRAINED:
            raise TrialError(
                "a trial has one checkpoint, so only one call of train may have the TrialCallback; "
                "leave it out of the earlier ones, or make each stage a step"
            )
        if arguments.save_only_model:
            raise TrialError("with save_only_model a trial cannot resume exactly; remove that")
        for callback in list(trainer.callback_handler.callbacks):
            # On SIGTERM, `enable_jit_checkpoint` would end the training as if it were complete.
            if type(callback).__name__ == "JITCheckpointCallback":
                trainer.remove_callback(callback)
        # Trials must not share a folder, and this one is removed with a trial's weights.
        folder = trial.folder / OWN_FOLDER / "transformers"
        folder.mkdir(parents=True, exist_ok=True)
        saved = trial.restore() or {}
        if saved:
            start, self._logged = str(folder / saved["folder"]), saved["logged"]
            self._was_over = saved.get("is_over", False)
        _ = trial.stopping  # from the first read on, the trial is given time to save
        self._sets = len(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else 1
        with self._adapted(trainer, folder, saved):
            result = train(None if start is True else start)
        _TRAINED.add(trial)
        if arguments.load_best_model_at_end and trial.world_size > 1:
            for tensor in cast(torch.nn.Module, trainer.model).state_dict().values():
                torch.distributed.broadcast(tensor, 0)  # only rank 0's folder has the best weights
        is_best = arguments.load_best_model_at_end and trainer.state.best_model_checkpoint
        self._save_model(self._report_at_best(trainer.state) if is_best else None)
        return result

    def _save_model(self, metrics: dict[str, Any] | None) -> None:
        with tempfile.TemporaryDirectory(dir=self._trial.folder.parent) as model:
            with _in_training_mode(self._trainer):
                self._trainer.save_model(model)
            self._trial.save_scored_model(model, metrics)

    @contextlib.contextmanager
    def _adapted(self, trainer: Trainer, folder: Path, saved: dict[str, Any]) -> Iterator[None]:
        """Change the `Trainer` for one call of `train`."""
        arguments, handler = trainer.args, trainer.callback_handler
        call_hooks = handler.on_train_begin

        def begin(*given: Any, **named: Any) -> Any:
            control = call_hooks(*given, **named)
            layers = dict(cast(torch.nn.Module, trainer.model).named_modules(prefix="model"))
            callbacks = _stateful(handler.callbacks)
            with _in_training_mode(trainer):
                self._attributes = Attributes(callbacks | layers)
                self._objects = BuiltObjects(layers, callbacks | {"trainer": trainer})
                if "attributes" in saved:
                    self._attributes.restore(saved["attributes"], arguments.device)
                if ranks := saved.get("objects"):
                    self._objects.restore(ranks[self._trial.rank % len(ranks)], arguments.device)
            return control

        changes: list[tuple[object, str, object]] = [
            (self, "_is_training", True),
            (arguments, "output_dir", str(folder)),
            (arguments, "save_total_limit", 1),  # the best checkpoint is kept as well
            (arguments, "save_strategy", arguments.save_strategy),  # a stop may change it
            (arguments, "eval_on_start", arguments.eval_on_start and not saved),
            (handler, "on_train_begin", begin),
            (trainer, "_save_checkpoint", _with_own_names()(trainer._save_checkpoint)),
        ]
        if saved:
            changes.append((trainer, "_issue_warnings_after_load", _refuse_other_names))
        for name in ("save_model", *_LOADERS):
            changes.append((trainer, name, _in_training_mode(trainer)(getattr(trainer, name))))
        if self._was_over:  # the Trainer looks at its limits only after a step
            changes.append((trainer, "get_batch_samples", lambda *_, **__: ([], None)))
        with contextlib.ExitStack() as undo:
            for owner, name, value in changes:
                undo.enter_context(mock.patch.object(owner, name, value))
            yield

    def _report_at_best(self, state: TrainerState) -> dict[str, Any]:
        best = state.best_global_step or 0
        logs = [each for each in state.log_history[:-1] if each["step"] <= best]  # but the summary
        known = self._logged.keys() - {"epoch"} | {"step"}
        return {name: value for each in logs for name, value in each.items() if name in known}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._first_step = self._evaluated_at = state.global_step
        control.should_training_stop |= self._was_over
        best = Path(args.output_dir or "", f"checkpoint-{state.best_global_step}")
        if best.is_dir():  # the trial's folder had another path before the restart
            state.best_model_checkpoint = str(best)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        heartbeat.beat()
        if self._agree_to_stop(args):
            control.should_save = True
            if args.save_strategy == SaveStrategy.BEST:  # an evaluation would call the save off
                args.save_strategy = SaveStrategy.STEPS
        # Put off a save that precedes an epoch's evaluation or log, which a resume would skip.
        ends_epoch = control.should_training_stop or (state.epoch or 0) % 1 == 0
        has_more_to_do = self._is_stopping or "epoch" in (args.eval_strategy, args.logging_strategy)
        if control.should_save and ends_epoch and has_more_to_do:
            control.should_save, self._is_save_deferred = False, True

    def _agree_to_stop(self, args: TrainingArguments) -> bool:
        trial = self._trial
        (self._is_stopping,) = on_any_rank(
            trial.stopping, world_size=trial.world_size, device=args.device
        )
        return self._is_stopping

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        control.should_save |= self._is_save_deferred
        self._is_save_deferred = False
        if control.should_training_stop and args.eval_strategy == "steps":
            control.should_evaluate |= state.global_step > self._evaluated_at  # the final weights
        if self._was_over:
            control.should_evaluate = control.should_save = False

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        heartbeat.beat()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if self._is_training and "loss" in more["logs"]:
            self._logged |= _numbers(more["logs"])
            if args.eval_strategy == "no":
                self._report(state)
                control.should_save |= self._trial.is_at_its_rung

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        if self._is_training and state.global_step > self._first_step:  # not `eval_on_start`
            self._logged |= _numbers(more["metrics"])
            self._evaluated, self._evaluated_at = self._evaluated + 1, state.global_step
            if self._evaluated % self._sets == 0:
                self._report(state)
                control.should_save = True

    def _report(self, state: TrainerState) -> None:
        metrics = self._logged | {"step": state.global_step}
        if self._trial.assignment.progress == "global_step":
            metrics["global_step"] = state.global_step
        if self._trial.wants_model_of(metrics):
            self._save_model(metrics)
        self._trial.report(metrics, last=state.global_step >= state.max_steps)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        with _in_training_mode(self._trainer):  # the mode in which the weights were saved
            attributes, own = self._attributes.state(), self._objects.state()
        ranks = [own] * self._trial.world_size
        if self._trial.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        self._trial.flaw = next((flaw for _, flaw in ranks if flaw), None)
        saved = {
            "folder": f"checkpoint-{state.global_step}",
            "logged": self._logged,
            "attributes": attributes,
            "objects": [objects for objects, _ in ranks],
            "is_over": control.should_training_stop,
        }
        if self._trial.world_size > 1:
            self._gather_generators(Path(args.output_dir or "", f"checkpoint-{state.global_step}"))
        self._trial.save_checkpoint(saved, state.global_step)
        # After the last step it is quicker to finish, unless the trial has seen the request.
        if self._is_stopping or (not control.should_training_stop and self._agree_to_stop(args)):
            raise Stopped

    def _gather_generators(self, checkpoint: Path) -> None:
        """Copy each rank's RNG state into rank 0's checkpoint folder, the only one that is kept."""
        states: list[Any] = [None] * self._trial.world_size
        own = checkpoint / f"rng_state_{self._trial.rank}.pth"
        others = {each.name for each in checkpoint.iterdir()} - {own.name}
        torch.distributed.all_gather_object(states, (own.name, own.read_bytes(), others))
        if any(files - states[0][2] for _, _, files in states):
            raise TrialError(_SHARDS_MESSAGE)
        for name, content, _ in states if not self._trial.rank else ():
            (checkpoint / name).write_bytes(content)


def _stateful(callbacks: list[Any]) -> dict[str, object]:
    """The callbacks to checkpoint, by name: the user's, and the library's that have a state."""
    found: dict[str, object] = {}
    for each in callbacks:
        is_users = not type(each).__module__.startswith("transformers.")
        if (is_users or isinstance(each, ExportableState)) and not isinstance(each, TrialCallback):
            name = type(each).__name__
            found[f"{name} {sum(key.split()[0] == name for key in found)}"] = each
    return found


@contextlib.contextmanager
def _in_training_mode(trainer: Trainer) -> Iterator[None]:
    """Put the model in `train()` mode, because in `eval()` LoRA layers merge their weights."""
    model = cast(torch.nn.Module, trainer.model)
    modes = modes_of(model)
    set_modes(model, {})
    try:
        yield
    finally:
        set_modes(model, modes)


def _with_own_names() -> Any:
    """A decorator under which a model saves its weights by the names of its `state_dict`.

    Models such as Mixtral otherwise save them by older names, which a resuming `Trainer` skips.
    """
    save = functools.partialmethod(PreTrainedModel.save_pretrained, save_original_format=False)
    return mock.patch.object(PreTrainedModel, "save_pretrained", save)


def _refuse_other_names(loaded: Any) -> None:
    if loaded.missing_keys and loaded.unexpected_keys:  # tied weights are only missing
        raise TrialError(
            f"the checkpoint has {loaded.unexpected_keys[0]} but not {loaded.missing_keys[0]}, so "
            "a resume would lose trained weights; run the step again with --redo"
        )


def _numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if isinstance(value, Real)}


def _train_as_a_trial(
    train: Any, trainer: Trainer, resume_from_checkpoint: Any = None, *more: Any, **options: Any
) -> Any:
    """Wrap `Trainer.train` so that it resumes through a `TrialCallback`, if the trainer has one.

    A callback is never handed its `Trainer`, and is first called when it is too late to resume.
    """

    def start_at(checkpoint: Any) -> Any:
        return train(trainer, checkpoint, *more, **options)

    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TrialCallback):
            return callback._train(trainer, start_at, resume_from_checkpoint)
    return start_at(resume_from_checkpoint)


wrap(Trainer, "train", _train_as_a_trial)
