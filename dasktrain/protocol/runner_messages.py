"""The messages between a runner and its worker. Each is a pickle, preceded by its length."""

from __future__ import annotations

import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.attempt_types import Assignment, Outcome, Position, Report, TrialKey
from dasktrain.protocol.variables import Variables

LENGTH = struct.Struct("<I")


def encode(message: object) -> bytes:
    content = pickle.dumps(message)
    return LENGTH.pack(len(content)) + content


def receive(stream: BinaryIO) -> Any:
    """The next message. Raises `EOFError` once the worker has gone."""
    header = stream.read(LENGTH.size)
    if len(header) < LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(LENGTH.unpack(header)[0]))


@dataclass(frozen=True)
class RunnerSetup:
    """The first message to a runner, sent before any user code is imported, and not answered."""

    code: ProjectCode
    cpus: int = 1
    devices: tuple[str, ...] = ()
    mirror: Path | None = None
    """On a node that cannot see the head node's files: the folder that stands in for `/`.

    The head node's `/data/a.csv` is at `mirror/data/a.csv`.
    """
    variables: Variables = field(default_factory=Variables, kw_only=True)
    """The pipeline's `env` and `secrets`. The fork server sets them before any library loads."""
    notes: Path | None = None
    """The file in which the sandbox's `Guard` logs. `Runners.start` sets this and `workspace`."""
    workspace: Path | None = None
    """A path for the runner's own files, which are removed when it has ended."""
    heartbeat: Path | None = None
    """A path for the file of `dasktrain.heartbeat`."""


@dataclass(frozen=True)
class Probe:
    """Asks whether the runner can import the code of `descs`, and use its GPUs.

    Answered with the reason why it cannot, or `None`.
    """

    descs: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class ProbeGpus:
    """Asks a new runner to test its GPUs. Answered with the error of each GPU that fails."""


@dataclass(frozen=True)
class CheckDesc:
    """Asks the runner to check a desc against the user's code. Answered with `Checked`."""

    desc: dict[str, Any]
    evaluates: bool
    objectives: dict[str, str]


@dataclass(frozen=True)
class CheckAlgorithm:
    """Asks the runner to check the user's own sampler or pruner. Answered like `CheckDesc`."""

    key: str
    reference: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CheckEnsemble:
    """Asks whether the parents' models can be ensembled. Answered like `CheckDesc`."""

    parents: tuple[tuple[str, dict[str, Any], dict[str, str]], ...]


@dataclass(frozen=True)
class Checked:
    problem: tuple[str, str] | None = None
    """The dotted key of a bad setting, and what is wrong with it."""
    warnings: tuple[str, ...] = ()
    """Warnings about settings that are valid, but may not be what the user means."""
    notes: tuple[str, ...] = ()
    gpu_error: str | None = None
    """The error's text, if the problem is an import that seems to fail for lack of a GPU."""


@dataclass(frozen=True)
class SaveModule:
    """Asks the runner to rebuild a model and pickle the module. Answered with any error."""

    desc: dict[str, Any]
    weights: Path
    folder: Path
    target: Path


@dataclass(frozen=True)
class FindHeldOut:
    """Asks for a trainer's held-out rows. Answered with them by split, or with an error's text."""

    desc: dict[str, Any]
    about: dict[str, Any]
    """The model's `model.json`."""


@dataclass(frozen=True)
class GangInfo:
    """A node's rank in a multi-node trial, and the trial's rendezvous address."""

    nodes: int = 1
    node_rank: int = 0
    address: str = "127.0.0.1"
    """The IP address of node 0."""
    port: int = 0
    interface: str | None = None
    """This node's network interface towards the others; `None` for loopback."""


@dataclass(frozen=True)
class RunTrial:
    """Starts a trial, or the first of a group. The runner's last answer is `Ended`.

    Until then the runner sends `Listening`, and either `Report`, `Progress` and `Commit` for a
    lone trial, or `SyncPoint` for a group of trials that share its process.
    """

    assignment: Assignment
    folder: Path
    parent_folder: Path
    gang: GangInfo = GangInfo()


@dataclass
class News:
    """What one trial of a group has produced since the group's last sync point."""

    log: bytes = b""
    reports: list[Report] = field(default_factory=list)
    checkpoint: Position | None = None
    end: Outcome | None = None


@dataclass(frozen=True)
class SyncPoint:
    """Sent by a fused group between epochs. The group leaves its folders alone until `Regroup`."""

    news: dict[TrialKey, News]
    takes_more: bool


@dataclass(frozen=True)
class Regroup:
    """The answer to `SyncPoint`: the master's `Lineup`, with the new trials' files downloaded."""

    staying: tuple[TrialKey, ...]
    pruned: tuple[TrialKey, ...]
    joining: tuple[RunTrial, ...]


@dataclass(frozen=True)
class Commit:
    """Asks the worker to upload the trial's folder as a checkpoint.

    The runner leaves the folder untouched until the answer comes, which says whether to stop.
    """

    position: Position
    open_files: tuple[str, ...]
    """The folder's open files, which are hashed since a memory-mapped one can change unnoticed."""
    stops_itself: bool = False
    """Whether the runner heeds that answer. Otherwise the worker stops a trial that must leave."""


@dataclass(frozen=True)
class AtRung:
    """The trial's last report has reached its rung. Answered with the master's `Decision`."""


@dataclass(frozen=True)
class Listening:
    """From now until the trial ends, SIGTERM to this process asks it to save and stop."""

    pid: int
    saves: bool = True
    """Whether the trial is known to save then. If not, it goes back to its last checkpoint."""


@dataclass(frozen=True)
class Ended:
    """The runner's last message about a trial."""

    outcome: Outcome
    spent: bool
    """Whether the runner is unfit for another trial, and has to be replaced."""
    node_fault: str | None = None
    """What is wrong with this node, if the node caused the trial's failure."""
    killed_by: int | None = None
    """The signal that killed one of the trial's processes, in which case the outcome is ignored."""
