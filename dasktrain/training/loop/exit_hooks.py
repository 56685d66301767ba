"""Calls the `on_exit` hooks: once, in rank 0, however an attempt ends."""

from __future__ import annotations

import contextlib
import datetime
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dasktrain.errors import EarlyEnd
from dasktrain.protocol.attempt_types import EndReason
from dasktrain.training.callbacks import Training

_FAILURE = "dasktrain/exit/failure"
_HOOKS_CALLED = "dasktrain/exit/called"
_POLL_SECONDS = 0.1
_TIMEOUT = datetime.timedelta(seconds=60)
"""How long a rank that has failed waits for rank 0's hooks."""


class ExitHooks:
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
