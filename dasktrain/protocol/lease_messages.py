"""The calls that a node makes while it runs a lease's trials, and the master's answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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
from dasktrain.protocol.node_messages import Call


@dataclass(frozen=True)
class Decision:
    """The master's answer to an `Update`."""

    stale: bool = False
    """Whether the attempt's lease has ended, in which case the master ignored the update."""
    pruned: bool = False


@dataclass(frozen=True)
class Update(Call[Decision]):
    """An attempt's new log, reports, files or end, which the master applies in field order."""

    token: str
    log: bytes = b""
    reports: tuple[Report, ...] = ()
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
