"""Pausing a script at a rung. It cannot be told to, so it runs on until it has saved.

The master must see the same reports however far it runs. So those beyond the rung are held back,
stored with the checkpoint that they belong to, and sent when the trial goes on.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from dasktrain.protocol.wire import Report

_PATIENCE_REPORTS = 2
_PATIENCE_SECONDS = 3.0
"""A script is stopped without a checkpoint once it has gone on for both of these."""


class Pause:
    def __init__(
        self, unsent: Iterable[Mapping[str, Any]], saved_epoch: int, can_checkpoint: bool
    ) -> None:
        self._unsent = [Report(**report) for report in unsent]
        self._can_checkpoint = can_checkpoint
        self.saved_epoch = saved_epoch
        self.epoch = 0
        """That of the last report that was sent."""
        self.held: list[Report] = []
        self._held_since = math.inf

    def take_unsent(self) -> list[Report]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def hold(self, report: Report) -> None:
        self._held_since = min(self._held_since, time.monotonic())
        self.held.append(report)

    def state_at(self, epoch: int) -> dict[str, object]:
        unsent = [dataclasses.asdict(report) for report in self.held if report.epoch <= epoch]
        return {"unsent": unsent} if unsent else {}

    def is_due(self) -> bool:
        """Ask it once the script has reported at its rung."""
        if self.saved_epoch >= self.epoch:
            return True
        if not self._can_checkpoint:
            return bool(self.held)  # until then, that report may have been its last
        has_waited = time.monotonic() - self._held_since >= _PATIENCE_SECONDS
        return has_waited and len(self.held) >= _PATIENCE_REPORTS
