"""The trial as the trainer sees it: its interface, and its settings, seeds and paths."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from dasktrain.data.holdout import Fold
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.attempt_types import Assignment, Position, Progress
from dasktrain.protocol.members import Member
from dasktrain.protocol.runner_messages import GangInfo
from dasktrain.seeds import derive_seed
from dasktrain.spec.schema.data import data_paths
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import TrainerWork

DEFAULT_OBJECTIVES = TrainerWork.default_objectives


class Sink(Protocol):
    """Where the trainer sends its reports, checkpoints and final model."""

    @property
    def pause_at(self) -> int | None:
        """The trial's rung after its last report. Only read under `Assignment.asks_at_rungs`."""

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
        """Wait until the master has stored the last checkpoint."""

    def report_progress(self, progress: Progress) -> None: ...

    def save_model(self, model: Any) -> None:
        """Wait for checkpoint uploads, then save a state dict or its file as the trial's model."""


class ParentRecord(Protocol):
    """The record of a trial's parent, with its files on this node."""

    @property
    def desc(self) -> Mapping[str, Any]: ...

    @property
    def folder(self) -> Path: ...

    @property
    def weights_path(self) -> Path | None: ...


class TrainerTrial(Sink, Protocol):
    """What the trainer reads from its trial. `RunningTrial` implements it."""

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

    def listen(self, *, saves: bool = True) -> None:
        """Make SIGTERM set `stop_signal`, and tell the worker whether the trial then saves."""

    def locate(self, path: str) -> Path:
        """The location on this node of a path from the settings of built-in data."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """An assignment, with its settings parsed and its paths found on this node.

    A job can be pickled, so that each rank of a parallel trial gets a copy.
    """

    assignment: Assignment
    desc: Mapping[str, Any]
    trainer: Trainer
    objectives: Mapping[str, str]
    seed: int
    data_seed: int
    gpus: int
    folder: Path
    scratch: Path
    """Where checkpoints are written before they move to `folder`. May not exist yet."""
    paths: Mapping[str, Path]
    """For each path in the settings of built-in data, its location on this node."""
    parent_desc: Mapping[str, Any]
    parent_weights: Path | None
    parent_folder: Path | None

    @property
    def fold(self) -> Fold | None:
        return Fold.of(self.desc)

    def seed_for_epoch(self, epoch: int) -> int:
        return derive_seed(self.seed, "epoch", epoch)

    def seed_for_scoring(self, split: str) -> int:
        """The seed for scoring a split. All trials and epochs share it, so transforms match."""
        return derive_seed(self.data_seed, "score", split)

    @classmethod
    def of(cls, trial: TrainerTrial) -> Job:
        assignment = trial.assignment
        parent = trial.parent if assignment.start_from_parent else None
        return cls(
            assignment=assignment,
            desc=dict(assignment.desc),
            trainer=Trainer.model_validate(assignment.desc.get("trainer", {})),
            objectives=dict(assignment.objectives or DEFAULT_OBJECTIVES),
            seed=trial.seed,
            data_seed=trial.data_seed,
            gpus=trial.gpus,
            folder=trial.folder,
            scratch=trial.workspace / "checkpoints",
            paths=_paths(trial, assignment.desc),
            parent_desc=dict(parent.desc) if parent else {},
            parent_weights=parent.weights_path if parent else None,
            parent_folder=parent.folder if parent else None,
        )

    def for_member(self, member: Member, trial: TrainerTrial) -> Job:
        """The job of scoring an ensemble's member with its own settings, and this job's metrics."""
        trainer = Trainer.model_validate(member.desc.get("trainer", {}))
        return dataclasses.replace(
            self,
            desc=member.desc,
            trainer=trainer.model_copy(
                update={"metrics": self.trainer.metrics, "f1_class": self.trainer.f1_class}
            ),
            data_seed=member.desc["data_seed"],
            paths=_paths(trial, member.desc),
            parent_desc=member.desc,
            parent_weights=member.weights,
            parent_folder=member.folder,
        )


def _paths(trial: TrainerTrial, desc: Mapping[str, Any]) -> dict[str, Path]:
    return {path: trial.locate(path) for _, path in data_paths(desc["data"])}
