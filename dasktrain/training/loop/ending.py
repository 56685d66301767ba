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
from dasktrain.protocol.wire import EndReason
from dasktrain.training.callbacks import Training

_FAILURE = "dasktrain/exit/failure"
_HEARD = "dasktrain/exit/heard"
_POLL_SECONDS = 0.1
_PATIENCE = datetime.timedelta(seconds=60)
"""How long a rank that has failed waits for rank 0's hooks."""


class Ending:
    def __init__(
        self, hooks: list[Callable[[Training], None]], training: Training, processes: int
    ) -> None:
        self._hooks, self._training = hooks, training
        self._telling, self._is_told = threading.Lock(), threading.Event()
        self._store: Any = None
        if hooks and processes > 1:
            world: Any = torch.distributed.group.WORLD
            self._store = world.get_group_store()
            if not training.rank:
                threading.Thread(target=self._watch_other_ranks, daemon=True).start()

    @contextlib.contextmanager
    def told_of_exceptions(self) -> Iterator[None]:
        try:
            yield
        except EarlyEnd as end:
            self.tell(end.reason)
            raise
        except BaseException as error:
            self._tell_failure("".join(traceback.format_exception_only(error)).strip())
            raise

    def tell(self, outcome: EndReason, error: str | None = None) -> None:
        """Only the first call counts."""
        with self._telling:
            if self._training.rank or self._is_told.is_set():
                return
            self._training.outcome, self._training.error = outcome, error
            for hook in self._hooks:
                try:
                    hook(self._training)
                except (Exception, SystemExit):  # the outcome stands, and the log gets the cause
                    print(f"on_exit has failed, which changes nothing:\n{traceback.format_exc()}")
            self._is_told.set()

    def _tell_failure(self, error: str) -> None:
        self.tell("failed", error)
        if self._store is None:
            return
        # The first rank to give up ends them all, so the others wait until rank 0 has heard.
        try:
            if self._training.rank:
                self._store.set(_FAILURE, error.encode(errors="backslashreplace"))
                self._store.wait([_HEARD], _PATIENCE)
            else:
                self._store.set(_HEARD, "")
        except RuntimeError as problem:  # the trial's own error is the one to raise
            print(f"on_exit may not have been called in rank 0: {problem}")

    def _watch_other_ranks(self) -> None:
        """In a thread, since rank 0 itself waits in a collective for a rank that has failed."""
        while not self._is_told.wait(_POLL_SECONDS):
            if self._store.check([_FAILURE]):
                self.tell("failed", self._store.get(_FAILURE).decode())
        self._store.set(_HEARD, "")
