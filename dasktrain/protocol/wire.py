"""What a node and the master say to each other. Both ends run the same version."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

GREETING = "dasktrain_greeting"
"""The scheduler handler that tells versions. Its plain answer never changes shape."""
CALL = "dasktrain_call"
CHUNK_BYTES = 4 * 1024 * 1024
WHOLE_CARD = math.lcm(*range(1, 101))
"""A card counts as this much, so that every share from a half to a hundredth is a whole number."""
GPU_UNITS = 1000
"""The same for Dask's resources, which are floats. Shares are rounded down to these."""

Reply = TypeVar("Reply")


class Call(Generic[Reply]):
    """A message from a node, which the master answers with a `Reply`."""


@dataclass(frozen=True)
class Offer:
    """What a node has to give."""

    host: str
    cpus: int
    gpu_ids: tuple[str, ...]
    job: str | None = None
    """The name of the queue job that it runs in, if the master submitted that."""

    def slots(self, cpus: int, gpus: float) -> int:
        """How many trials of this size it can run at once."""
        if gpus == 0:
            return self.cpus // cpus
        return min(self.cpus // cpus, len(self.gpu_ids) * per_card(gpus) // math.ceil(gpus))

    def __str__(self) -> str:
        cores = "1 core" if self.cpus == 1 else f"{self.cpus} cores"
        return f"{cores}, " + (f"GPUs {','.join(self.gpu_ids)}" if self.gpu_ids else "no GPU")


def per_card(gpus: float) -> int:
    """How many slots share a card."""
    return int(1 / gpus + 1e-6) if 0 < gpus < 1 else 1


def card_share(gpus: float) -> int:
    return WHOLE_CARD // per_card(gpus)


@dataclass(frozen=True)
class FileRef:
    """A file that the master will send to whoever names its hash."""

    name: str
    size: int
    sha256: str
    mtime_ns: int = 0


@dataclass(frozen=True)
class Bundle:
    """The code and the named data files of a run."""

    project: str
    project_inode: int
    code: tuple[FileRef, ...]
    data: tuple[FileRef, ...]
    python: str | None
    """The version of Python that pickled the snapshot's objects, if it has any."""


class Preload(IntEnum):
    """What is imported once for a node, before its runners are forked."""

    NOTHING = 0
    TORCH = 1
    TRAINER = 2


@dataclass(frozen=True)
class SlotOrder:
    """The argument of a step's future."""

    slot: str
    cpus: int
    gpus: float
    cards: tuple[str, ...]
    fresh_process: bool
    preload: Preload
    descs: tuple[dict[str, Any], ...]
    """Enough of the step's descs to name all the code that it uses."""


@dataclass(frozen=True)
class Assignment:
    token: str
    """Dask may run a task twice, so only what carries the newest token counts."""
    number: int
    desc: dict[str, Any]
    objectives: dict[str, str]
    evaluates: bool
    start_from_parent: bool
    timeout: float | None
    awaits_verdict: bool
    """Whether there is a pruner, for whose word each report has to wait."""
    smoke: bool
    files: tuple[FileRef, ...] = ()
    """The trial's folder at its last checkpoint."""
    parent: dict[str, Any] | None = None
    parent_files: tuple[FileRef, ...] = ()
    parent_weights: str | None = None
    cut_short: bool = False
    """Under --smoke: a function may be ended after a few reports."""


@dataclass(frozen=True)
class Report:
    epoch: int
    metrics: dict[str, float]
    last: bool = False


class Position(NamedTuple):
    """How far a trial had come when it took a checkpoint."""

    epoch: int
    step: int = 0
    """Optimizer steps since the trial began, where the work counts them."""


class FileSum(NamedTuple):
    size: int
    sha256: str


@dataclass(frozen=True)
class Piece:
    """A part of a file of the trial's folder."""

    name: str
    offset: int
    data: bytes
    crc32: int


@dataclass(frozen=True)
class Outcome:
    """The trial's function came to an end."""

    performance: dict[str, float] | None = None
    error: str | None = None
    weights: str | None = None
    missing_module: str | None = None


@dataclass(frozen=True)
class Death:
    """The trial's process ended without an outcome."""

    how: str


@dataclass(frozen=True)
class Verdict:
    stale: bool = False
    """The attempt no longer counts. Nothing of the update was taken."""
    pruned: bool = False


@dataclass(frozen=True)
class Orders:
    revoked: tuple[str, ...] = ()
    """Slots to close at once."""
    leave: str | None = None
    """Why the node is done for good."""
    unknown: bool = False
    """The master has given this node up; it has to join again."""


@dataclass(frozen=True)
class Hello(Call[float]):
    """Answered with `node_timeout`."""

    node: str
    offer: Offer


@dataclass(frozen=True)
class Beat(Call[Orders]):
    """The master holds its answer until it has orders, or the next beat is due."""

    node: str


@dataclass(frozen=True)
class Goodbye(Call[None]):
    node: str


@dataclass(frozen=True)
class GetBundle(Call[Bundle]):
    pass


@dataclass(frozen=True)
class GetChunk(Call[bytes]):
    sha256: str
    offset: int


@dataclass(frozen=True)
class Claim(Call[Assignment | None]):
    """Waits for a trial. `None` means that the slot is no longer needed."""

    slot: str


@dataclass(frozen=True)
class Update(Call[Verdict]):
    """News of an attempt. The parts take effect in the order of the fields."""

    token: str
    log: bytes = b""
    reports: tuple[Report, ...] = ()
    pieces: tuple[Piece, ...] = ()
    listing: dict[str, FileSum] | None = None
    """With a checkpoint or an outcome: every file that the trial's folder now holds."""
    checkpoint: Position | None = None
    end: Outcome | Death | None = None


@dataclass(frozen=True)
class UpdateAndClaim(Call[Assignment | None]):
    """The end of one trial and the start of the next, for one round trip and one sync."""

    update: Update
    claim: Claim


@dataclass(frozen=True)
class GiveUp(Call[None]):
    """The slot's node cannot do this step's work."""

    slot: str
    cause: str


@dataclass(frozen=True)
class CardsInUse(Call[None]):
    """The slot cannot start now, since another worker of its machine has these of its cards."""

    slot: str
    cards: tuple[str, ...]


@dataclass(frozen=True)
class Stop(Call[None]):
    """From `dasktrain stop`."""
