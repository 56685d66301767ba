"""The interface of the trial that the trainer runs in. `RunningTrial` implements it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.attempt_types import Assignment, Position, Progress
from dasktrain.protocol.members import Member
from dasktrain.protocol.runner_messages import GangInfo


class Sink(Protocol):
    """Where the trainer sends its reports, checkpoints and final model."""

    def report_epoch(self, metrics: Mapping[str, Any], epoch: int, *, last: bool) -> None:
        """Report an epoch's metrics.

        Raises `Pruned` if the pruner stops the trial, which never happens when `last` is true.
        """

    def commit(self, fill: Callable[[Path], Position | None]) -> None:
        """Take a checkpoint in the background, and return at once.

        Once the last upload has ended, another thread calls `fill(folder)`, and sends what changed
        to the master unless that returns `None`. A commit that is still waiting when the next one
        comes is dropped.
        """

    def finish_commits(self) -> None:
        """Wait until the last commit is safe with the master."""

    def report_progress(self, progress: Progress) -> None: ...

    def save_model(self, model: Any) -> None:
        """Finish the commits, and keep a state dict, or a file of one, as the trial's model."""


class ParentRecord(Protocol):
    """The record of a trial's parent, with its files on this node."""

    @property
    def desc(self) -> Mapping[str, Any]: ...

    @property
    def folder(self) -> Path: ...

    @property
    def weights_path(self) -> Path | None: ...


class TrainerTrial(Sink, Protocol):
    """What the trainer reads from its trial."""

    assignment: Assignment
    data_seed: int
    cpus: int
    gpus: int
    """How many GPUs are visible. A fraction of a GPU counts as one."""
    cache: dict[str, Any]
    """The data that was loaded before the trial's process was forked, which trials share."""
    gang: GangInfo
    code: ProjectCode
    """The project's code. A spawned process unpickles it and calls `activate()` to import it."""

    @property
    def seed(self) -> int: ...

    @property
    def parent(self) -> ParentRecord | None: ...

    @property
    def candidates(self) -> dict[tuple[str, int], list[Member]]:
        """The models that an ensemble may take, by the step name and number of their trial."""

    @property
    def folder(self) -> Path:
        """The trial's folder. After a resume, all its files are as of the last `commit`."""

    @property
    def workspace(self) -> Path:
        """A folder for temporary files, on the same file system as `folder`."""

    def listen(self) -> None:
        """Make SIGTERM a request to stop, seen through `stop_signal`. Until then it kills."""

    def locate(self, path: str) -> Path:
        """The location on this node of a path from the settings of built-in data."""
