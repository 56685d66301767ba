"""Judging the silence that nodes report of their trials: usual, unusual, or past `stall`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from dasktrain.core.schedule.pool import SlotPool
from dasktrain.core.slots import Lease
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.master.notifier import Notifier
from dasktrain.master.recorder import Recorder
from dasktrain.protocol.slot_messages import Silence
from dasktrain.views.plans import in_words

_TIMES_THE_LONGEST = 10
_LEAST_UNUSUAL_SECONDS = 300.0
_FIRST_REPORT_SECONDS = 3600.0
"""The silence that is unusual while nothing is known of a step's pace."""


@dataclass
class _Heard:
    """The last silence that each node of a lease has reported, in seconds."""

    step: str
    trials: list[TrialState]
    by_node: dict[int, float]

    @property
    def seconds(self) -> float:
        return min(self.by_node.values(), default=0)


class Silences:
    def __init__(self, recorder: Recorder, pool: SlotPool, notifier: Notifier) -> None:
        self._recorder, self._pool, self._notifier = recorder, pool, notifier
        self._heard: dict[str, _Heard] = {}
        self._longest: dict[str, float] = defaultdict(float)
        """By step, the longest silence from which a trial has come back."""

    def hear(self, call: Silence) -> float | None:
        """Note a node's report. Returns the step's `stall` once it has passed on all nodes."""
        if (lease := self._pool.lease(call.token)) is None:
            return None
        heard, step = self._of(lease), lease.gang.step
        before, heard.trials = heard.seconds, lease.running
        if call.node_rank in heard.by_node:  # a call may be overtaken by its node's end
            heard.by_node[call.node_rank] = call.seconds
        if heard.seconds < before:
            self._longest[step] = max(self._longest[step], before)
        is_unusual = heard.seconds >= self._unusual(heard)
        self._record(heard, is_unusual)
        stall = self._recorder.run.inputs.plans[step].step.stall
        if not (heard.seconds >= stall if stall else is_unusual):
            return None
        who = f"{step} {in_words([trial.label for trial in heard.trials])}"
        silent = f"{who}: no report, checkpoint or output for {heard.seconds:.0f} s"
        if stall:
            sequel = "so it is killed, and its log shows where it hung"
        else:
            sequel = f"which is unusual; steps.{step}.stall=SECONDS would restart it"
        self._notifier.tell_once("stalled", step, f"{silent}, {sequel}")
        return stall

    def note_end(self, token: str, node_rank: int) -> None:
        """Stop listening for a node whose part of a multi-node trial has ended."""
        if lease := self._pool.lease(token):
            self._of(lease).by_node.pop(node_rank, None)

    def _of(self, lease: Lease) -> _Heard:
        if lease.token not in self._heard:
            nodes = dict.fromkeys(range(len(lease.gang.slots)), 0.0)
            self._forget_ended()
            self._heard[lease.token] = _Heard(lease.gang.step, lease.running, nodes)
        return self._heard[lease.token]

    def _forget_ended(self) -> None:
        for token in [token for token in self._heard if not self._pool.lease(token)]:
            heard = self._heard.pop(token)
            if any(trial.status in ("finished", "pruned", "paused") for trial in heard.trials):
                self._longest[heard.step] = max(self._longest[heard.step], heard.seconds)

    def _unusual(self, heard: _Heard) -> float:
        """The seconds from which a silence is unusual for these trials."""
        if heard.seconds >= _LEAST_UNUSUAL_SECONDS:
            self._forget_ended()
        longest = self._longest[heard.step]
        if not (longest or any(trial.history for trial in heard.trials)):
            return _FIRST_REPORT_SECONDS
        return max(_LEAST_UNUSUAL_SECONDS, _TIMES_THE_LONGEST * longest)

    def _record(self, heard: _Heard, is_unusual: bool) -> None:
        since = self._recorder.now() - heard.seconds if is_unusual else None
        for trial in heard.trials:
            if is_unusual == (trial.attempts[-1].silent_since is None):
                self._recorder.record_in(heard.step, events.SilenceSeen(**trial.ids, since=since))
