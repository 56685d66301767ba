"""Saving and resuming a `fit`, at the start of an epoch or right after an optimizer step.

Lightning's own way to restart repeats or drops batches, hooks and validations, depending on where
the checkpoint was taken. Lightning is therefore told that nothing restarts: it begins the saved
epoch like any other, and the epoch is then fast-forwarded to the saved step.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, LearningRateFinder, ProgressBar
from lightning.pytorch.utilities import move_data_to_device, parsing
from torchmetrics import Metric, MetricCollection

from dasktrain.lightning.loaders import Loaders
from dasktrain.lightning.private_names import _Metadata, _ResultMetric, _Sync
from dasktrain.training.checkpoint.attributes import Attributes
from dasktrain.training.checkpoint.built_objects import BuiltObjects, objects_in

_SUMS = ("value", "cumulated_batch_size")


class ResumableFit:
    """One call of `fit`, which resumes from `saved` if that is given.

    No hook of Lightning's lies between a batch and the validation that is due, or before a batch
    is drawn, so this class wraps some methods of the trainer's loops. `after_step` is called with
    whether a validation follows, and `after_training` after every `on_train_end`.
    """

    _attributes: Attributes
    _objects: BuiltObjects

    def __init__(
        self,
        trainer: Trainer,
        owner: Callback,
        saved: dict[str, Any] | None,
        after_step: Callable[[bool], None],
        after_training: Callable[[], None],
    ) -> None:
        self._trainer, self._owner, self._after_step = trainer, owner, after_step
        self._after_training = after_training
        self._loop: Any = trainer.fit_loop
        self._saved = saved
        self._own: dict[str, Any] | None = None
        """This rank's part of `saved`. `None` for a checkpoint from an earlier release or from
        another number of ranks, in which case the saved epoch restarts."""
        self._max_steps = trainer.max_steps
        self._early: dict[int, object] = {}
        """What the layers have built in the sanity check, by `id`."""
        if saved is not None and len(saved.get("ranks", ())) == trainer.world_size:
            self._own = saved["ranks"][trainer.global_rank]
        self._loaders = Loaders(trainer, self._own and self._own["loaders"])
        self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load)
        self._wrap(trainer._checkpoint_connector, "restore_loops", self._restore_loops)
        self._wrap(trainer, "_run_sanity_check", self._check_sanity)
        self._wrap(self._loop, "on_run_start", self._begin_training)
        self._wrap(self._loop, "on_run_end", self._end_training)
        self._wrap(self._loop, "_load_combined_loader_states", self._before_first_iterator)
        self._wrap(self._loop.epoch_loop, "on_run_start", self._begin_batches)
        self._wrap(self._loop.epoch_loop, "advance", self._train_batch)

    def state(self, *, within_epoch: bool) -> dict[str, Any]:
        """The checkpoint of the `fit`, complete only on rank 0. All ranks must call this."""
        trainer, module = self._trainer, self._trainer.lightning_module
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trial.ckpt")
            trainer.save_checkpoint(path, weights_only=False)
            file = path.read_bytes() if trainer.is_global_zero else b""
        objects, flaw = self._objects.state()
        own = {
            "objects": objects,
            "flaw": flaw,
            "loaders": self._loaders.state(),
            "logged": _logged_state(trainer),
            "collected": self._attributes.state(),
            "learns": {name: each.requires_grad for name, each in module.named_parameters()},
            "should_stop": trainer.should_stop,
        }
        ranks = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        loop = self._loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)  # each rank has its own
        return {"file": file, "loop": loop, "ranks": ranks, "within_epoch": within_epoch}

    def begin_epoch(self) -> None:
        if self._saved is not None and not (self._own and self._saved["within_epoch"]):
            self._loop.epoch_loop.max_steps = self._max_steps
            if self._own is None:
                states = self._saved["loop"]["state_dict"].get("combined_loader", [])
                self._loaders.load_own_states(states)
            self._finish_restoring()
        self._loaders.note("epoch")

    def _wrap(self, part: object, name: str, wrapper: Callable[..., None]) -> None:
        method = getattr(type(part), name)

        def wrapped(*arguments: Any) -> None:
            original = functools.partial(method, part, *arguments)
            # The tuner runs the same loops for its trials, with the callbacks taken out.
            if self._owner in self._trainer.callbacks:  # type: ignore[attr-defined]
                wrapper(original)
            else:
                original()

        setattr(part, name, wrapped)

    def _load(self, load_ckpt_path: Callable[[], None]) -> None:
        """Load the trial's checkpoint if it has one, and otherwise the user's `ckpt_path`."""
        if self._saved is None or self._trainer.state.fn != "fit":
            load_ckpt_path()
        else:
            self._inject_checkpoint(self._saved)
            connector = self._trainer._checkpoint_connector
            type(connector)._restore_modules_and_callbacks(connector)

    def _layers(self) -> dict[str, torch.nn.Module]:
        return {
            name: each
            for name, each in self._trainer.lightning_module.named_modules(prefix="module")
            if not isinstance(each, Metric | MetricCollection)  # see `_logged_state`
        }

    def _check_sanity(self, validate: Callable[[], None]) -> None:
        before = objects_in(self._layers())

        def begin(call_hooks: Callable[[], None]) -> None:
            before.update(objects_in(self._layers()))  # the data that `val_dataloader` has loaded
            call_hooks()

        self._wrap(loop := self._loop.epoch_loop.val_loop, "on_run_start", begin)
        validate()
        del loop.on_run_start
        after = objects_in(self._layers())
        self._early = {id(x): x for place, x in after.items() if before.get(place) is not x}

    def _begin_training(self, call_hooks: Callable[[], None]) -> None:
        call_hooks()
        layers, owners = self._layers(), dict[str, object]()
        for number, each in enumerate(self._trainer.callbacks):  # type: ignore[attr-defined]
            is_users = type(each).__module__.partition(".")[0] != "lightning"
            if is_users and not isinstance(each, Checkpoint | ProgressBar | type(self._owner)):
                owners[f"{number} {type(each).__name__}"] = each
        self._attributes = Attributes(owners | layers, left_out=vars(LightningModule()))
        others = owners | {"trainer": self._trainer}
        self._objects = BuiltObjects(layers, others, self._early, host="module")

    def _end_training(self, call_hooks: Callable[[], None]) -> None:
        call_hooks()
        self._after_training()

    def _inject_checkpoint(self, saved: dict[str, Any]) -> None:
        """Put the checkpoint where Lightning stores the one that it has loaded.

        A callback cannot set `ckpt_path`, which Lightning reads before any hook runs.
        """
        checkpoint = torch.load(io.BytesIO(saved["file"]), "cpu", weights_only=False)
        epochs = {
            name: dict.fromkeys(counts, counts["processed"])
            for name, counts in saved["loop"]["epoch_progress"].items()
        }
        checkpoint["loops"]["fit_loop"] = saved["loop"] | {"epoch_progress": epochs}
        self._trainer._checkpoint_connector._loaded_checkpoint = checkpoint

    def _restore_loops(self, restore: Callable[[], None]) -> None:
        restore()
        if self._saved is not None:
            self._forget_the_restart()
            is_at_limit = 0 <= self._max_steps <= self._trainer.global_step
            if is_at_limit and self._saved.get("within_epoch"):
                # Raise the limit, or `fit` would return at once without ending the epoch.
                self._loop.epoch_loop.max_steps = self._trainer.global_step + 1

    def _forget_the_restart(self) -> None:
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _before_first_iterator(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._loaders.note("iterator")

    def _begin_batches(self, make_iterator: Callable[[], None]) -> None:
        self._loaders.begin_epoch(make_iterator)
        self._attributes.note_changes()  # what the epoch's first hooks set, they set on resume too
        if self._saved is None or self._own is None:
            return
        # The epoch's first hooks have run again, and have set up what no checkpoint holds. Their
        # other changes are already in the checkpoint, so load it again to avoid making them twice.
        connector, batches = self._trainer._checkpoint_connector, self._loop.epoch_loop
        self._inject_checkpoint(self._saved)
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_optimizers_and_schedulers()
        self._loop.load_state_dict(self._saved["loop"])
        self._forget_the_restart()
        batches.max_steps = self._max_steps
        if not batches._is_training_done:
            self._loaders.skip_trained_batches()
        connector.restore_datamodule()
        connector._loaded_checkpoint = {}
        self._finish_restoring()
        self._trainer._logger_connector._first_loop_iter = False  # or logged sums would be reset
        batches.on_advance_end(self._loop._data_fetcher)

    def _finish_restoring(self) -> None:
        if self._own is not None:
            device = self._trainer.strategy.root_device
            if self._own["collected"]:
                self._attributes.restore(self._own["collected"], device)
            self._objects.restore(self._own.get("objects"), device)
            _restore_logged(self._trainer, self._own["logged"])
            self._trainer.should_stop = self._own["should_stop"]
            for name, each in self._trainer.lightning_module.named_parameters():
                each.requires_grad_(self._own["learns"].get(name, each.requires_grad))
            self._loaders.finish_restoring()
        self._saved = self._own = None

    def _train_batch(self, draw_and_train: Callable[[], None]) -> None:
        before = self._trainer.global_step
        self._loaders.draw(draw_and_train)
        if self._trainer.global_step > before:
            self._after_step(self._loop.epoch_loop._should_check_val_fx(self._loop._data_fetcher))


def _logged_state(trainer: Trainer) -> dict[str, Any]:
    """What one rank has logged in the epoch so far, which Lightning's checkpoints leave out."""
    results = trainer.fit_loop.epoch_loop._results
    state = {
        "latest": dict(trainer._logger_connector._callback_metrics),
        "torchmetrics": {
            name: {**module.metric_state, "_update_count": module.update_count}
            for name, module in trainer.lightning_module.named_modules()
            if isinstance(module, Metric)
        },
        "results": {
            key: _result_state(result)
            for key, result in results.valid_items()
            if result.meta.sync.group is None  # a process group cannot be saved
        },
    }
    return move_data_to_device(state, "cpu")  # type: ignore[no-any-return]


def _restore_logged(trainer: Trainer, state: dict[str, Any]) -> None:
    state = move_data_to_device(state, trainer.strategy.root_device)
    trainer._logger_connector._callback_metrics.update(state["latest"])
    modules = dict(trainer.lightning_module.named_modules())
    for name in state["torchmetrics"].keys() & modules.keys():
        for attribute, value in {**state["torchmetrics"][name], "_computed": None}.items():
            # Copied, because the members of a MetricCollection may have shared their state.
            setattr(modules[name], attribute, copy.deepcopy(value))
    for key, saved in state["results"].items():
        meta = _Metadata(**saved["meta"])
        meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
        result = _ResultMetric(meta, is_tensor=bool(saved["sums"]))
        if not result.is_tensor:
            if meta.metric_attribute not in modules:
                continue  # the metric is outside the module, so its state was not saved
            result.value = modules[meta.metric_attribute]
        result.to(trainer.strategy.root_device)
        vars(result).update(saved["sums"], _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = result


def _result_state(result: _ResultMetric) -> dict[str, Any]:
    meta = {each.name: getattr(result.meta, each.name) for each in dataclasses.fields(result.meta)}
    sync = meta.pop("_sync")  # `_sync` holds the strategy, which cannot be saved
    names = [name for name in _SUMS if result.is_tensor and hasattr(result, name)]
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "sums": {name: getattr(result, name).detach() for name in names},
    }


class Finders:
    """Saves the batch size and learning rate that a `Tuner` or a finder callback has chosen."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        """The attributes of the module that the finders set."""

    def note(self, trainer: Trainer) -> bool:
        """Note which attributes the finders set, and return whether a `Tuner` runs this `fit`."""
        for each in (finders := _finders(trainer)):
            name = each._batch_arg_name if isinstance(each, BatchSizeFinder) else each._attr_name
            self._names.update([name] if name else ["lr", "learning_rate"])
        return any(each._early_exit for each in finders)

    def state(self, trainer: Trainer) -> dict[str, Any]:
        module = trainer.lightning_module
        names = (name for name in self._names if parsing.lightning_hasattr(module, name))
        return {name: parsing.lightning_getattr(module, name) for name in names}

    def restore(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self._names.update(state)
        for name, value in state.items():
            parsing.lightning_setattr(trainer.lightning_module, name, value)
        for each in _finders(trainer):
            each.on_fit_start = lambda *_: None
            if isinstance(each, BatchSizeFinder):
                each.optimal_batch_size = state.get(each._batch_arg_name)


def _finders(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [each for each in callbacks if isinstance(each, BatchSizeFinder | LearningRateFinder)]
