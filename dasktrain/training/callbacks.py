"""Callbacks: objects that define some of `HOOKS`. Their state is saved with each checkpoint."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dasktrain.errors import EarlyEnd, SettingError, TrialError
from dasktrain.protocol.attempt_types import EndReason, TrialInfo
from dasktrain.spec.schema.settings import Component, suggest
from dasktrain.spec.schema.trainer import EarlyStopping
from dasktrain.training.components import check_arguments, find_reference
from dasktrain.training.scoring.goals import Goal
from dasktrain.training.torch_internals import version_of

HOOKS = ("on_start", "on_epoch_start", "on_batch_end", "on_epoch_end", "on_end", "on_exit")
_FAILURE = "dasktrain/exit/failure"
_HOOKS_CALLED = "dasktrain/exit/called"
_POLL_SECONDS = 0.1
_TIMEOUT = datetime.timedelta(seconds=60)
"""How long a failed rank waits for rank 0 to call the `on_exit` hooks."""


@dataclass(kw_only=True, slots=True)
class Training:
    """The training state that each hook of a callback receives. The names are public.

    Example:
        class StopWhenGood:
            def on_epoch_end(self, training):
                if training.metrics["val_loss"] < 0.1:
                    training.stop()
    """

    model: nn.Module
    rank: int
    trial: TrialInfo | None = None
    """The trial's step name, number, hps and so on. `None` only in a user's test of a callback."""
    optimizer: Optimizer | None = None
    stage: int = 0
    epoch: int = 0
    step: int = 0
    loss: Tensor | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    stopping: bool = False
    files: dict[str, bytes] = field(default_factory=dict)
    outcome: EndReason | None = None
    """For `on_exit`: how the attempt has ended."""
    error: str | None = None
    """For `on_exit`: the exception's type and text, if the attempt has failed."""

    def stop(self) -> None:
        """End this stage after the current epoch, or at the next validation by `validate_steps`."""
        self.stopping = True

    def save_file(self, name: str, content: str | bytes) -> None:
        """Put a file into the trial's folder with the next checkpoint."""
        if self.outcome:
            raise TrialError("no checkpoint follows on_exit; call save_file in on_end, or earlier")
        if PurePath(name).name != name or name.startswith("."):
            raise TrialError(f"save_file takes a plain file name, not {name!r}")
        self.files[name] = content.encode() if isinstance(content, str) else content


class Callbacks:
    """Named callbacks, which are called, saved and restored together."""

    def __init__(self, callbacks: Mapping[str, Any]) -> None:
        self._callbacks = dict(callbacks)
        self._fingerprints: dict[str, Any] = {}

    @classmethod
    def build(cls, settings: Mapping[str, Component]) -> Callbacks:
        callbacks = {}
        # Sorted by name: descs that differ only in the order of their keys count as equal, so they
        # must call the callbacks in the same order.
        for name, component in sorted(settings.items()):
            key = f"trainer.callbacks.{name}"
            callbacks[name] = find_reference(key, component.type)(**component.arguments)
            _check_hooks(key, callbacks[name])
        return cls(callbacks)

    @property
    def by_name(self) -> Mapping[str, Any]:
        return self._callbacks

    def hooks(self, hook: str) -> list[Callable[[Training], None]]:
        return [getattr(each, hook) for each in self._callbacks.values() if hasattr(each, hook)]

    def call(self, hook: str, training: Training) -> None:
        for function in self.hooks(hook):
            function(training)

    def state_dict(self, having: str = "state_dict") -> dict[str, Any]:
        """The `state_dict()` of each callback, by name, if it also has a method named `having`."""
        return {
            name: each.state_dict()
            for name, each in self._callbacks.items()
            if hasattr(each, "state_dict") and hasattr(each, having)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, saved in state.items():
            self._callbacks[name].load_state_dict(saved)

    def note_epoch_start(self) -> None:
        self._fingerprints = {
            name: (_fingerprint(each), _fingerprint(_state_so_far(each)))
            for name, each in self._callbacks.items()
            if hasattr(each, "on_batch_end")
            and (hasattr(each, "on_epoch_start") or hasattr(each, "on_epoch_end"))
        }

    def why_unsaved(self) -> str | None:
        """Why the callbacks cannot be saved inside this epoch, if there is a reason."""
        for name, each in self._callbacks.items():
            if isinstance(state := _state_so_far(each), AttributeError):
                return f"the callback {name} has no state yet: {state}"
            attributes, saved = self._fingerprints.get(name, (None, None))
            if attributes and _fingerprint(each) != attributes and _fingerprint(state) == saved:
                return (
                    f"the callback {name} changes with each batch; give it a state_dict and a "
                    "load_state_dict that cover what changes"
                )
        return None


def _state_so_far(callback: Any) -> Any:
    """The callback's state, or the error from a `state_dict` that only works after an epoch."""
    try:
        return callback.state_dict() if hasattr(callback, "state_dict") else None
    except AttributeError as error:
        return error


def _fingerprint(value: Any, depth: int = 3) -> Any:
    """A value that changes when an object's attributes, or their contents, change."""
    if value is None or isinstance(value, (int, float, str)):
        return repr(value)
    if isinstance(value, (np.ndarray, np.generic)):
        return hash(value.tobytes())
    if isinstance(value, Tensor):
        # A new tensor may get a freed one's id, but not that of its weak reference, which is held.
        reference = weakref.ref(value)
        return id(reference), version_of(value), reference
    if isinstance(value, (nn.Module, Optimizer)) or not depth:
        return id(value)
    is_container = isinstance(value, (dict, list, tuple, set, deque))
    parts = value if is_container else getattr(value, "__dict__", {})
    parts = parts.values() if isinstance(parts, Mapping) else parts
    return None if is_container else id(value), [_fingerprint(part, depth - 1) for part in parts]


class ExitHooks:
    """Calls the `on_exit` hooks: once, in rank 0, however an attempt ends."""

    def __init__(
        self, hooks: list[Callable[[Training], None]], training: Training, processes: int
    ) -> None:
        self._hooks, self._training = hooks, training
        self._lock, self._was_called = threading.Lock(), threading.Event()
        self._store: Any = None
        if hooks and processes > 1:
            world: Any = torch.distributed.group.WORLD
            self._store = world.get_group_store()
            if not training.rank:
                threading.Thread(target=self._watch_other_ranks, daemon=True).start()

    @contextlib.contextmanager
    def on_exceptions(self) -> Iterator[None]:
        try:
            yield
        except EarlyEnd as end:
            self.call(end.reason)
            raise
        except BaseException as error:
            self._fail("".join(traceback.format_exception_only(error)).strip())
            raise

    def call(self, outcome: EndReason, error: str | None = None) -> None:
        """Call the hooks with this outcome, unless they have been called before."""
        with self._lock:
            if self._training.rank or self._was_called.is_set():
                return
            self._training.outcome, self._training.error = outcome, error
            for hook in self._hooks:
                try:
                    hook(self._training)
                except (Exception, SystemExit):  # the outcome stands, and the log gets the cause
                    print(f"on_exit has failed, which changes nothing:\n{traceback.format_exc()}")
            self._was_called.set()

    def _fail(self, error: str) -> None:
        self.call("failed", error)
        if self._store is None:
            return
        # The first rank to fail gets all killed, so it waits until rank 0 has called the hooks.
        try:
            if self._training.rank:
                self._store.set(_FAILURE, error.encode(errors="backslashreplace"))
                self._store.wait([_HOOKS_CALLED], _TIMEOUT)
            else:
                self._store.set(_HOOKS_CALLED, "")
        except RuntimeError as problem:  # the trial's own error is the one to raise
            print(f"on_exit may not have been called in rank 0: {problem}")

    def _watch_other_ranks(self) -> None:
        """Call the hooks if another rank fails: in a thread, as a collective may block rank 0."""
        while not self._was_called.wait(_POLL_SECONDS):
            if self._store.check([_FAILURE]):
                self.call("failed", self._store.get(_FAILURE).decode())
        self._store.set(_HOOKS_CALLED, "")


class StopEarly:
    """Ends a stage after `patience` validations in a row that were no better than the best."""

    def __init__(self, settings: EarlyStopping, goal: Goal) -> None:
        self._settings, self._goal = settings, goal
        self._best: float | None = None
        self._bad_validations = 0

    def on_epoch_end(self, training: Training) -> None:
        value = self._goal.value_in(training.metrics)
        if self._goal.improves(value, self._best, by=self._settings.min_delta):
            self._best, self._bad_validations = value, 0
            return
        self._bad_validations += 1
        if self._bad_validations >= self._settings.patience:
            training.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._bad_validations}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._bad_validations = state["best"], state["misses"]


def check_callback(key: str, component: Component) -> None:
    make = find_reference(key, component.type)
    check_arguments(key, make, component.arguments)
    if inspect.isclass(make):
        _check_hooks(key, make)


def _check_hooks(key: str, callback: Any) -> None:
    hooks = [n for n in dir(callback) if n.startswith("on_") and callable(getattr(callback, n))]
    for name in hooks:
        if name not in HOOKS:
            raise SettingError(key, f"{name} would never be called; {suggest(name, HOOKS)}")
    if not hooks:
        raise SettingError(key, f"has none of the hooks {', '.join(HOOKS)}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise SettingError(key, "needs both state_dict and load_state_dict, or neither")
