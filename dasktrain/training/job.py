"""The settings, seeds and paths that the trainer reads from its trial."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain.data.folds import Fold
from dasktrain.protocol.members import Member
from dasktrain.seeds import derive_seed
from dasktrain.spec.schema.data import data_paths
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.spec.work import TrainerWork
from dasktrain.training.trial import TrainerTrial

DEFAULT_OBJECTIVES = TrainerWork.default_objectives


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    """Which trial a callback is in. Users rely on its names."""

    run_name: str
    """The name of the run's folder."""
    step_name: str
    number: int
    hps: dict[str, Any]
    desc: dict[str, Any]
    fold: int | None
    part: str | None
    """Under `folds` or `repeats`: the name of this training's folder, such as `fold_2`."""

    @classmethod
    def of(cls, trial: TrainerTrial) -> TrialInfo:
        """With copies, so that a callback cannot change what is trained."""
        return cls(
            run_name=trial.run_name,
            step_name=trial.step_name,
            number=trial.id,
            hps=copy.deepcopy(trial.hps),
            desc=copy.deepcopy(trial.desc),
            fold=trial.desc.get("fold"),
            part=trial.subtrial_name,
        )


@dataclass(frozen=True, kw_only=True)
class Job:
    """A trial's inputs as picklable values, so that each rank of a parallel trial gets a copy."""

    info: TrialInfo
    desc: Mapping[str, Any]
    trainer: Trainer
    objectives: Mapping[str, str]
    seed: int
    data_seed: int
    smoke: bool
    pause_at: int | None
    cpus: int
    gpus: int
    folder: Path
    scratch: Path
    """Where checkpoints are written before they go to `folder`. It may not exist yet."""
    paths: Mapping[str, Path]
    """For each path in the settings of built-in data, its location on this node."""
    parent_desc: Mapping[str, Any]
    parent_weights: Path | None
    parent_folder: Path | None
    parent_group: str | None

    @property
    def fold(self) -> Fold | None:
        return Fold.of(self.desc)

    def seed_for_epoch(self, epoch: int) -> int:
        return derive_seed(self.seed, "epoch", epoch)

    def seed_for_scoring(self, split: str) -> int:
        """The same for all trials and epochs, so that they see the same random transforms."""
        return derive_seed(self.data_seed, "score", split)

    @classmethod
    def of(cls, trial: TrainerTrial) -> Job:
        parent = trial.parent if trial.start_from_parent else None
        return cls(
            info=TrialInfo.of(trial),
            desc=dict(trial.desc),
            trainer=Trainer.model_validate(trial.desc.get("trainer", {})),
            objectives=dict(trial.objectives or DEFAULT_OBJECTIVES),
            seed=trial.seed,
            data_seed=trial.data_seed,
            smoke=trial.smoke,
            pause_at=trial.pause_at,
            cpus=trial.cpus,
            gpus=trial.gpus,
            folder=trial.folder,
            scratch=trial.workspace / "checkpoints",
            paths=_paths(trial, trial.desc),
            parent_desc=dict(parent.desc) if parent else {},
            parent_weights=parent.weights_path if parent else None,
            parent_folder=parent.folder if parent else None,
            parent_group=trial.parent_group,
        )

    def for_member(self, member: Member, trial: TrainerTrial) -> Job:
        """The job of scoring one of several models: as it was trained, by this job's metrics."""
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
