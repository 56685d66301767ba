"""The settings, seeds and paths that the trainer reads from its trial."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain.spec.data import data_paths
from dasktrain.spec.trainer import Trainer
from dasktrain.spec.work import TrainerWork
from dasktrain.training.trial import TrainerTrial

DEFAULT_OBJECTIVES = TrainerWork.default_objectives


@dataclass(frozen=True, kw_only=True)
class Job:
    """A trial's inputs as picklable values, so that each rank of a parallel trial gets a copy."""

    desc: Mapping[str, Any]
    trainer: Trainer
    objectives: Mapping[str, str]
    seed: int
    data_seed: int
    smoke: bool
    has_first_rules: bool
    """Whether the step began under the first `TRAINER_RULES`, and so goes on by them."""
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

    @classmethod
    def of(cls, trial: TrainerTrial) -> Job:
        parent = trial.parent if trial.start_from_parent else None
        return cls(
            desc=dict(trial.desc),
            trainer=Trainer.model_validate(trial.desc.get("trainer", {})),
            objectives=dict(trial.objectives or DEFAULT_OBJECTIVES),
            seed=trial.seed,
            data_seed=trial.data_seed,
            smoke=trial.smoke,
            has_first_rules=trial.trainer_rules == 1,
            cpus=trial.cpus,
            gpus=trial.gpus,
            folder=trial.folder,
            scratch=trial.workspace / "checkpoints",
            paths={path: trial.locate(path) for _, path in data_paths(trial.desc["data"])},
            parent_desc=dict(parent.desc) if parent else {},
            parent_weights=parent.weights_path if parent else None,
            parent_folder=parent.folder if parent else None,
        )
