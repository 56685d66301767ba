"""A slot's calls to the master, as it opens, claims trials and runs them, and the answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from dasktrain.protocol.attempt_types import (
    Assignment,
    Death,
    Environment,
    Outcome,
    Position,
    Progress,
    Report,
    TrialKey,
)
from dasktrain.protocol.file_messages import Chunk, FileRef
from dasktrain.protocol.node_messages import Call, GpuFault

if TYPE_CHECKING:
    from dasktrain.project.libraries import Library


class Preload(IntEnum):
    """What is imported once for a node, before its runners are forked."""

    NOTHING = 0
    TORCH = 1
    TRAINER = 2


@dataclass(frozen=True)
class SlotRequest:
    """The request to open a slot on a node, passed as the argument of the slot's Dask task."""

    slot: str
    cpus: int
    gpus: float
    gpu_ids: tuple[str, ...]
    fresh_process: bool
    preload: Preload
    descs: tuple[dict[str, Any], ...]
    """Enough of the step's descs to name all the code that it uses."""
    probes_gpus: bool = False
    """Whether to test the GPUs first, which is possible if the work is known to use torch."""


@dataclass(frozen=True)
class Begin(Call[bool]):
    """The slot's Dask task has started. Answered with whether the slot is still wanted."""

    slot: str


@dataclass(frozen=True)
class Claim(Call[Assignment | None]):
    """Waits for a slot's next trial. `None` means that the slot is no longer needed."""

    slot: str
    update: Update | None = None
    """The previous trial's last update, sent along to save a round trip and a disk sync."""


@dataclass(frozen=True)
class GiveUp(Call[None]):
    """The slot's node cannot do this step's work."""

    slot: str
    cause: str
    may_pass: bool = False
    """Whether the problem may be transient, as when another trial has filled the scratch disk."""


@dataclass(frozen=True)
class Imported(Call[str | None]):
    """The libraries that a slot's code imports. Answered with why the node is unfit, if it is."""

    slot: str
    libraries: tuple[Library, ...]


@dataclass(frozen=True)
class FileEdited(Call[None]):
    """The slot's trial may have read a file that has changed since the run hashed it."""

    slot: str
    name: str


@dataclass(frozen=True)
class GpusFailed(Call[None]):
    """Some of the slot's GPUs are unusable. `causes` maps each one's id to the reason."""

    slot: str
    causes: dict[str, str]
    kind: GpuFault


@dataclass(frozen=True)
class Decision:
    """The master's answer to an `Update`."""

    stale: bool = False
    """Whether the attempt's lease has ended, in which case the master ignored the update."""
    pruned: bool = False
    pause_at: int | None = None
    """The trial's rung, which is a later one if it has been promoted without a pause."""


@dataclass(frozen=True)
class Update(Call[Decision]):
    """An attempt's new log, reports, files or end, which the master applies in field order."""

    token: str
    log: bytes = b""
    reports: tuple[Report, ...] = ()
    sent_at: float = field(default=0, compare=False)
    """On the clock of `Report.made_at`."""
    at_rung: bool = False
    """Whether the trial waits to hear if it goes on, before it saves and pauses."""
    progress: Progress | None = None
    environment: Environment | None = None
    """The versions that the trial has imported. Sent only with a checkpoint or an end."""
    chunks: tuple[Chunk, ...] = ()
    manifest: dict[str, FileRef] | None = None
    """With a checkpoint or an outcome: every file that the trial's folder now holds."""
    checkpoint: Position | None = None
    end: Outcome | Death | None = None
    trial: TrialKey | None = None
    """The trial of a group that the update concerns. `None` means all of the lease's trials."""
    is_shared: bool = False
    """Whether the process that `end` describes ran several trials, even if some were stopped."""


@dataclass(frozen=True)
class Silence(Call[float | None]):
    """How long a lease's trials have shown no sign of life on one node, sent every few seconds.

    Answered with the step's `stall` once that has passed on all nodes, and until then with `None`.
    """

    token: str
    node_rank: int
    seconds: float


@dataclass(frozen=True)
class Lineup:
    """The master's answer to a `Round`."""

    staying: tuple[TrialKey, ...] = ()
    """The group's trials that continue. Any other has ended, or has to be dropped."""
    pruned: tuple[TrialKey, ...] = ()
    """The trials among `staying` that the pruner has stopped, and that now have to end."""
    joining: tuple[Assignment, ...] = ()


@dataclass(frozen=True)
class Round(Call[Lineup]):
    """The updates of a group of trials at a sync point, with at most one for each trial."""

    token: str
    updates: tuple[Update, ...]
    takes_more: bool
    leaving: tuple[TrialKey, ...] = ()
    """Trials that have ended and can be replaced. Their outcomes follow in later rounds."""


@dataclass(frozen=True)
class Gather(Call[tuple[Any, ...] | None]):
    """Waits until each node of a trial has given a value for `topic`.

    Answered with the values in the order of the nodes, or with `None` once the lease has ended.
    """

    token: str
    topic: str
    node_rank: int
    value: Any


@dataclass(frozen=True)
class Halt(Call[None]):
    """Tells the other nodes of a multi-node trial that it is over, so that they stop waiting."""

    token: str


@dataclass(frozen=True)
class AwaitHalt(Call[None]):
    """Waits until a node of the trial has sent `Halt`, or the lease has ended."""

    token: str
