"""A runner's fused trials. They train an epoch together, and then meet to hear from the master."""

from __future__ import annotations

import time
from typing import Any

from dasktrain import stop_signal
from dasktrain.errors import Stopped
from dasktrain.fusion.entry import do_next, switched_for_a_group
from dasktrain.fusion.trial import FusedTrial
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.protocol.runner_messages import Regroup, RunnerSetup, RunTrial, SyncPoint
from dasktrain.protocol.wire import TrialKey
from dasktrain.runner.channel import WorkerChannel
from dasktrain.spec.work import TrainerWork

_MEETING_SECONDS = 1.0
"""Reports that need no verdict are held back for this long."""


class FusedGroup:
    def __init__(
        self, setup: RunnerSetup, channel: WorkerChannel, cache: dict[str, Any], sandbox: Sandbox
    ) -> None:
        self._setup, self._channel, self._cache, self._sandbox = setup, channel, cache, sandbox
        self._trials: dict[TrialKey, FusedTrial] = {}
        self._met = -_MEETING_SECONDS

    def run(self, first: RunTrial) -> None:
        """Returns when no trial is left. What it raises is no one trial's fault."""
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
        """Go on until each trial has chores for its next epoch, and the master knows all ends."""
        is_due = time.monotonic() - self._met >= _MEETING_SECONDS
        while self._trials:
            is_due = is_due or any(trial.has_urgent_news for trial in self._trials.values())
            pruned = self._meet() if is_due else ()
            resting = {key: trial for key, trial in self._trials.items() if not trial.chores}
            if not resting:
                return
            for key, trial in resting.items():
                trial.take_a_turn(is_pruned=key in pruned)
            is_due = False

    def _meet(self) -> tuple[TrialKey, ...]:
        """Returns the trials that are pruned."""
        news = {key: trial.take_news() for key, trial in self._trials.items()}
        self._channel.send(SyncPoint(news, takes_more=not stop_signal.has_come()))
        regroup: Regroup = self._channel.receive()
        self._met = time.monotonic()
        for key, trial in list(self._trials.items()):
            if trial.is_over or key not in regroup.staying:
                self._trials.pop(key).drop()
        for job in regroup.joining:
            self._add(job)
        return regroup.pruned

    def _train_an_epoch(self) -> None:
        while busy := [trial for trial in self._trials.values() if trial.chores]:
            for position in do_next([trial.chores or [] for trial in busy]):
                busy[position].take_a_turn()
