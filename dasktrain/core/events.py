"""The facts that `.reports` files hold. Every field is plain data.

Names and fields are the stored format: add an event, or a field with a default, but never
rename or remove one. Times are seconds since the epoch.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["unstarted", "running", "finished", "pruned", "error", "stopped"]
Loss = Literal["process", "node", "blameless"]
"""Why an attempt was lost: its process died, its node went, or it was merely taken back."""
Metrics = dict[str, float]


@dataclass(frozen=True)
class Event:
    """One fact about a run or a step."""


Emit = Callable[[Event], None]
"""Records an event, and applies it to the state before it returns."""


# The run's own events


@dataclass(frozen=True, kw_only=True)
class PipelineStored(Event):
    """All that a run is made from. Being one event is what makes an update atomic."""

    time: float
    revision: int
    """Goes up when steps have to decide anew which of their trials are wanted."""
    pipeline: dict[str, Any]
    project: str
    snapshot: str
    """The name of the folder under `code/`."""
    sources: dict[str, str]
    """The hash of each Python file."""
    files: dict[str, tuple[int, int, str]]
    """Size, time of change in nanoseconds, and hash of each named data file."""
    folders: dict[str, list[dict[str, Any]]]
    """What each step's `models_folder` held."""
    redo: list[str] = field(default_factory=list)
    restart: bool = False
    """The run held no results, so every step begins anew."""
    retry_failed: bool = False
    smoke: bool = False


@dataclass(frozen=True, kw_only=True)
class MasterStarted(Event):
    time: float
    host: str
    home: int
    """The run folder's inode, by which a copy knows that it is one."""
    options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunEnded(Event):
    time: float
    status: Status
    message: str | None


@dataclass(frozen=True, kw_only=True)
class JobSubmitted(Event):
    """It is recorded twice: before the queue is asked, and with the id that the queue gave."""

    time: float
    name: str
    system: str
    queue: str
    job_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobEnded(Event):
    time: float
    name: str
    message: str


# A step's events


@dataclass(frozen=True, kw_only=True)
class StepOpened(Event):
    """A master took the step up. Attempts that were running are over."""

    time: float
    revision: int
    afresh: bool = False
    """Every trial so far was set aside for good, and numbers start from 0 again."""
    set_aside: list[int] = field(default_factory=list)
    again: list[int] = field(default_factory=list)
    """Failed or stopped trials that get another go."""
    objective: str | None = None
    """The metric that curves are of."""


@dataclass(frozen=True, kw_only=True)
class GpusSettled(Event):
    gpus: float


@dataclass(frozen=True, kw_only=True)
class StepDisplaced(Event):
    """Other steps have taken all its slots, so its time stands still until its next attempt."""

    time: float


@dataclass(frozen=True, kw_only=True)
class TrialPlanned(Event):
    number: int
    index: int | None = None
    """Its place in a search. It differs from `number` once trials have been set aside."""
    identity: str
    """What its seed, and those of its children, are made from."""
    desc: dict[str, Any]
    hps: dict[str, Any]
    parent: dict[str, Any] | None = None
    model: str | None = None
    """The name of its parent in a `models_folder`."""
    origin: str
    """A hash of what it depends on besides its desc: kind of work, parent, objective."""
    unit: str | None = None
    repeat: int = 0


@dataclass(frozen=True, kw_only=True)
class AttemptStarted(Event):
    number: int
    time: float
    host: str
    devices: list[str]
    slot: str
    snapshot: str
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class Reported(Event):
    number: int
    time: float
    epoch: int
    metrics: Metrics
    value: float | None = None
    """The first objective, if this is the first time that it came for this epoch."""
    pruned_by: str | None = None
    """A hash of the pruner and objective, if they stopped the trial here."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSaved(Event):
    number: int
    epoch: int
    delivery: str
    """The folder of uploaded files that takes effect with this event. It names the checkpoint."""
    step: int = 0
    changed: dict[str, str] | None = None
    """The SHA-256 of each file that the trial's checkpoint before this one lacked, or had with
    other content. Format 1 has no checksums, and so `None`."""
    removed: list[str] = field(default_factory=list)
    """The files that only the checkpoint before had."""


@dataclass(frozen=True, kw_only=True)
class AttemptLost(Event):
    number: int
    time: float
    loss: Loss
    message: str


@dataclass(frozen=True, kw_only=True)
class TrialEnded(Event):
    number: int
    time: float
    status: Status
    performance: Metrics
    message: str | None = None
    weights: str | None = None
    """The saved model, within the trial's folder."""
    delivery: str | None = None
    beside_checkpoint: bool = False
    """The trial failed and keeps its checkpoint, so the delivery goes to a folder of its own."""


@dataclass(frozen=True, kw_only=True)
class TrialReused(Event):
    """The trial was taken over whole from another run."""

    number: int
    time: float
    run: str
    trained: float
    status: Status
    performance: Metrics
    history: list[dict[str, float]]
    curve: dict[int, float]
    pruned_by: str | None
    weights: str | None
    weights_dropped: bool
    snapshot: str
    fingerprint: str
    delivery: str | None


@dataclass(frozen=True, kw_only=True)
class WeightsDropped(Event):
    number: int


@dataclass(frozen=True, kw_only=True)
class TrialReset(Event):
    """The trial starts over: its weights are needed again, or its checkpoint is outdated."""

    number: int
    message: str


@dataclass(frozen=True, kw_only=True)
class StepEnded(Event):
    time: float
    status: Status
    message: str | None
    kept: list[int]


EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in Event.__subclasses__()}
