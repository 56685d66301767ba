"""A runner's fused trials. They train an epoch together, and then sync with the master."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dasktrain import stop_signal
from dasktrain.errors import Stopped
from dasktrain.fusion.stack import BlockRequest, run_together
from dasktrain.fusion.trial import FusedTrial
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.attempt_types import TrialKey
from dasktrain.protocol.runner_messages import Regroup, RunnerSetup, RunTrial, SyncPoint
from dasktrain.runner.channel import WorkerChannel
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import TrainerWork
from dasktrain.training.devices import switched

_SYNC_SECONDS = 1.0
"""Reports that need no decision from the pruner are held back for this long."""


class FusedGroup:
    def __init__(
        self, setup: RunnerSetup, channel: WorkerChannel, cache: dict[str, Any], sandbox: Sandbox
    ) -> None:
        self._setup, self._channel, self._cache, self._sandbox = setup, channel, cache, sandbox
        self._trials: dict[TrialKey, FusedTrial] = {}
        self._synced_at = -_SYNC_SECONDS

    def run(self, first: RunTrial) -> None:
        """Train until no trial is left. An exception from here is not one trial's fault."""
        try:
            with switched_for_a_group(TrainerWork(first.assignment.desc).settings):
                self._add(first)
                while self._trials:
                    self._between_epochs()
                    self._train_an_epoch()
        finally:
            for trial in self._trials.values():
                trial.drop()
        if stop_signal.has_come():
            raise Stopped

    def _add(self, job: RunTrial) -> None:
        trial = FusedTrial(job, self._setup, self._channel, self._cache, self._sandbox)
        self._trials[job.assignment.key] = trial

    def _between_epochs(self) -> None:
        """Advance each trial to its next epoch's batches, and tell the master of those that end."""
        is_due = time.monotonic() - self._synced_at >= _SYNC_SECONDS
        while self._trials:
            is_due = is_due or any(trial.has_urgent_news for trial in self._trials.values())
            pruned = self._sync() if is_due else ()
            idle = {key: trial for key, trial in self._trials.items() if not trial.requests}
            if not idle:
                return
            for key, trial in idle.items():
                trial.advance(is_pruned=key in pruned)
            is_due = False

    def _sync(self) -> tuple[TrialKey, ...]:
        """Send the trials' news, drop and add trials as the master says, and return the pruned."""
        news = {key: trial.take_news() for key, trial in self._trials.items()}
        self._channel.send(SyncPoint(news, takes_more=not stop_signal.has_come()))
        regroup: Regroup = self._channel.receive()
        self._synced_at = time.monotonic()
        for key, trial in list(self._trials.items()):
            if trial.is_over or key not in regroup.staying:
                self._trials.pop(key).drop()
        for job in regroup.joining:
            self._add(job)
        return regroup.pruned

    def _train_an_epoch(self) -> None:
        while busy := [trial for trial in self._trials.values() if trial.requests]:
            for position in do_next([trial.requests or [] for trial in busy]):
                busy[position].advance()


@contextlib.contextmanager
def switched_for_a_group(trainer: Trainer) -> Iterator[None]:
    """Apply the trainer's torch settings, with one thread: more would make results vary by slot."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with switched(trainer):
            yield
    finally:
        torch.set_num_threads(threads)


def do_next(wanted: Sequence[list[BlockRequest]]) -> list[int]:
    """Compute the pending batches of some of the trials, and return those trials' indexes.

    Training comes first, so that a trial with fewer batches waits to be scored with the others.
    """
    training = [position for position, requests in enumerate(wanted) if requests[0].step.trains]
    chosen = training or list(range(len(wanted)))
    run_together([wanted[position] for position in chosen])
    return chosen
