"""What a runner and its worker say to each other, as pickles with their length in front."""

from __future__ import annotations

import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.wire import Assignment, Outcome, Position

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
    """The first message, which has no answer. Nothing of the user's is imported before it."""

    code: ProjectCode
    cpus: int = 1
    devices: tuple[str, ...] = ()
    mirror: Path | None = None
    """Where the head node's files lie under their own paths, on a node that cannot see them."""


@dataclass(frozen=True)
class Probe:
    """Answered with the reason why the runner cannot do such descs, or `None`."""

    descs: tuple[dict[str, Any], ...]


@dataclass(frozen=True)
class CheckDesc:
    """Answered, like `CheckAlgorithm`, with a dotted key and its problem, or `None`."""

    desc: dict[str, Any]
    evaluates: bool
    objectives: dict[str, str]


@dataclass(frozen=True)
class CheckAlgorithm:
    key: str
    reference: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ListStrays:
    """Answered with the project's Python files that were imported from outside the snapshot."""


@dataclass(frozen=True)
class SaveModule:
    """Rebuild a model and pickle it whole. Answered with an error, or `None`."""

    desc: dict[str, Any]
    weights: Path
    folder: Path
    target: Path


@dataclass(frozen=True)
class RunTrial:
    """Answered with `Report`s and `Commit`s, and at last with `Ended`."""

    assignment: Assignment
    folder: Path
    parent_folder: Path


@dataclass(frozen=True)
class Commit:
    """The folder is at a checkpoint, and stays untouched until the answer comes."""

    position: Position


@dataclass(frozen=True)
class Ended:
    outcome: Outcome
    spent: bool
    """The runner must not be used again."""
    node_fault: str | None = None
    """Set if the trial failed for what is wrong with this node."""
