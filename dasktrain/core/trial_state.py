"""What the events say about one trial."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

from dasktrain.core import events
from dasktrain.core.events import Metrics, Status
from dasktrain.spec.plain import value_key
from dasktrain.spec.work import Work, work_of


@dataclass(slots=True)
class Attempt:
    start: float
    host: str
    devices: list[str]
    slot: str
    end: float | None = None
    lost: str | None = None
    """Why it did not end the trial."""


@dataclass(slots=True, eq=False)
class TrialState:
    plan: events.TrialPlanned
    archive: int | None = None
    """The revision that set it aside for good, along with its whole step."""
    status: Status = "unstarted"
    message: str | None = None
    performance: Metrics = field(default_factory=dict)
    history: list[Metrics] = field(default_factory=list)
    """A row for each epoch. It rewinds to the checkpoint when an attempt starts."""
    curve: dict[int, float] = field(default_factory=dict)
    """What the pruner has judged. It never rewinds, so that a verdict is final."""
    pruned_by: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    end_time: float | None = None
    checkpoint: int | None = None
    """The epoch of the last checkpoint."""
    delivery: str | None = None
    weights: str | None = None
    weights_dropped: bool = False
    trained: float | None = None
    """When its result came about, in this run or in the one that it was taken from."""
    earlier: TrialState | None = None
    """Its finished self, while it runs again for its weights."""
    retraining_failed: bool = False
    retried: bool = False
    """It failed, and was asked for again. No budget or target stops it."""
    deaths: int = 0
    lost_nodes: int = 0
    """In a row, since the last progress."""
    snapshot: str | None = None
    fingerprint: str | None = None
    reused_from: str | None = None
    version: int = 0
    """Goes up with every change, so that a view knows what to make anew."""

    point: str = field(init=False)
    """Equal for trials with the same hps."""

    work: Work = field(init=False)

    def __post_init__(self) -> None:
        self.point, self.work = value_key(self.plan.hps), work_of(self.plan.desc)

    @property
    def number(self) -> int:
        return self.plan.number

    @property
    def retraining(self) -> bool:
        return self.earlier is not None

    @property
    def has_ended(self) -> bool:
        return self.status not in ("unstarted", "running")

    @property
    def epoch(self) -> int:
        return int(self.history[-1]["epoch"]) if self.history else 0

    @property
    def last_metrics(self) -> Metrics:
        last = self.history[-1] if self.history else {}
        return {
            metric: value for metric, value in last.items() if metric not in self.work.not_scores
        }

    @property
    def holds_files(self) -> bool:
        """Whether it has weights or a checkpoint."""
        return self.weights is not None or self.checkpoint is not None

    def apply(self, event: events.Event) -> None:
        self.version += 1
        match event:
            case events.AttemptStarted():
                self._start(event)
            case events.Reported():
                while self.history and self.epoch > event.epoch:  # its checkpoint was gone
                    self.history.pop()
                if not self.history or self.epoch != event.epoch:
                    self.history.append({"epoch": event.epoch})
                self.history[-1] = self.history[-1] | event.metrics
                if event.value is not None:
                    self.curve[event.epoch] = event.value
                self.pruned_by = self.pruned_by or event.pruned_by
            case events.CheckpointSaved():
                if self.checkpoint is None or event.epoch > self.checkpoint:
                    self.lost_nodes = 0
                self.checkpoint, self.delivery = event.epoch, event.delivery
            case events.AttemptLost():
                self.lose(event.time, event.message)
                self.deaths += event.loss == "process"
                self.lost_nodes += event.loss == "node"
            case events.TrialEnded() | events.TrialReused():
                self._end(event)
            case events.WeightsDropped():
                self.weights_dropped = self.weights_dropped or self.weights is not None
                self.weights = self.checkpoint = None
            case events.TrialReset():
                self.earlier = copy.copy(self) if self.status == "finished" else self.earlier
                self.checkpoint = self.weights = None
                self.reopen(event.message)
            case _:
                raise AssertionError(f"{event} is not about a trial")

    def lose(self, time: float, why: str) -> None:
        self.version += 1
        self.status, self.message = "unstarted", why
        self.attempts[-1].end, self.attempts[-1].lost = time, why

    def reopen(self, why: str | None) -> None:
        self.version += 1
        self.retried = self.retried or self.status == "error"
        self.status, self.message, self.performance, self.end_time = "unstarted", why, {}, None
        self.deaths = self.lost_nodes = 0
        self.weights_dropped, self.reused_from, self.pruned_by = False, None, None
        if self.checkpoint is None:
            self.history = []
            self.curve = self.curve if self.retraining else {}

    def _start(self, event: events.AttemptStarted) -> None:
        self.status, self.message = "running", None
        self.snapshot, self.fingerprint = event.snapshot, event.fingerprint
        self.attempts.append(Attempt(event.time, event.host, event.devices, event.slot))
        saved = self.checkpoint
        self.history = [row for row in self.history if saved is not None and row["epoch"] <= saved]

    def _end(self, event: events.TrialEnded | events.TrialReused) -> None:
        if self.status == "running":
            self.attempts[-1].end = event.time
        self.status, self.performance, self.end_time = event.status, event.performance, event.time
        self.weights, self.delivery = event.weights, event.delivery or self.delivery
        earlier, self.earlier, self.retried = self.earlier, None, False
        if isinstance(event, events.TrialEnded):
            self.message, self.trained = event.message, event.time
            if earlier and event.status == "error":
                self._fall_back(earlier)
            return
        self.message, self.reused_from, self.trained = None, event.run, event.trained
        self.history, self.curve = list(event.history), dict(event.curve)
        self.pruned_by, self.weights_dropped = event.pruned_by, event.weights_dropped
        self.snapshot, self.fingerprint = event.snapshot, event.fingerprint

    def _fall_back(self, earlier: TrialState) -> None:
        """It could not be trained again, which takes nothing from the result that it had."""
        self.status, self.retraining_failed = "finished", True
        self.weights, self.weights_dropped, self.checkpoint = None, True, None
        self.performance, self.history = earlier.performance, earlier.history
        self.end_time, self.trained = earlier.end_time, earlier.trained
        self.snapshot, self.fingerprint = earlier.snapshot, earlier.fingerprint

    def curve_of(self, metric: str | None) -> dict[int, float]:
        """The curve that its history gives."""
        return {int(row["epoch"]): row[metric] for row in self.history if metric and metric in row}
