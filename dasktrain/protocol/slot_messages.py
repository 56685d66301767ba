"""How a slot is opened on a node, claims trials, and tells the master that it cannot continue."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.lease_messages import Update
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
