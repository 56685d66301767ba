"""The settings, seeds and paths that the trainer reads from its trial."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain.data.holdout import Fold
from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.members import Member
from dasktrain.seeds import derive_seed
from dasktrain.spec.schema.data import data_paths
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import TrainerWork
from dasktrain.training.trial import TrainerTrial

DEFAULT_OBJECTIVES = TrainerWork.default_objectives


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
        """The seed for scoring a split: the same in all trials and epochs, for equal transforms."""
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
