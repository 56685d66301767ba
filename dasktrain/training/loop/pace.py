"""The trainer's clock: when to take a checkpoint, when to report progress, and when to stop."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed

from dasktrain import stop_signal
from dasktrain.ranks import on_any_rank
from dasktrain.training.devices import Replica

_PROGRESS_SECONDS = (2.0, 60.0)
"""The least and the most time between two progress messages, all of which the journal keeps."""


class Pace:
    def __init__(self, replica: Replica, checkpoint_seconds: float) -> None:
        self._checkpoint_seconds = checkpoint_seconds
        self._began = self._saved = self._reported = time.monotonic()
        self._world_size = replica.processes
        self._group: Any = None
        if self._world_size > 1 and torch.distributed.get_backend() != "gloo":
            # A gloo group, so that the all-reduce after each step does not wait for the GPU.
            self._group = torch.distributed.new_group(backend="gloo")

    def is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._saved >= self._checkpoint_seconds

    def note_checkpoint(self) -> None:
        self._saved = time.monotonic()

    def is_progress_due(self) -> bool:
        now, (least, most) = time.monotonic(), _PROGRESS_SECONDS
        if now - self._reported < min(max((now - self._began) / 10, least), most):
            return False
        self._reported = now
        return True

    def agree(self, wants_checkpoint: bool) -> list[bool]:
        """Whether any rank was asked to stop, and whether any wants a checkpoint. A collective."""
        return on_any_rank(
            stop_signal.has_come(), wants_checkpoint, world_size=self._world_size, group=self._group
        )
