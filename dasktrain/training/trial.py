"""What the trainer needs of the trial that it runs in. The runner provides it; it is not public."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.wire import Position


class Sink(Protocol):
    """Takes the trainer's results."""

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        """Raises `Pruned` if the pruner stops the trial, which it never does at the `last`."""

    def commit(self, position: Position, write: Callable[[Path], None]) -> None:
        """Take a checkpoint in the background, and return at once.

        Another thread calls `write(folder)` and sends what changed to the master, so `write`
        must hold its own copy of the state. A commit that is still waiting when the next one
        comes is dropped. The last one is completed before the trial ends.
        """

    def save_model(self, model: Any) -> None:
        """Keep a state dict as the trial's model."""


class ParentRecord(Protocol):
    """The record that a trial comes from, with its files on this node."""

    @property
    def desc(self) -> Mapping[str, Any]: ...

    @property
    def folder(self) -> Path: ...

    @property
    def weights_path(self) -> Path | None: ...


class TrainerTrial(Sink, Protocol):
    seed: int
    data_seed: int
    smoke: bool
    desc: dict[str, Any]
    objectives: dict[str, str]
    """Metric to `min` or `max`. The first one decides which epoch is the best."""
    start_from_parent: bool
    """`init: parent`. Always true in an `evaluate` step."""
    cpus: int
    gpus: int
    """How many cards are visible. A fraction of a card counts as one."""
    cache: dict[str, Any]
    """Lives as long as the runner, so that its trials can share loaded data."""
    code: ProjectCode
    """Can be pickled: a spawned process calls `activate()` on it to see the same code."""

    @property
    def parent(self) -> ParentRecord | None: ...

    @property
    def folder(self) -> Path:
        """After a restart it holds what it held at the last `commit`, all from one moment."""

    def locate(self, path: str) -> Path:
        """Where a path that a built-in data type names lies on this node."""
