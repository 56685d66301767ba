"""The trainer in several processes, with DistributedDataParallel."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from dasktrain.ranks import Group, Rank, run_ranks
from dasktrain.training.devices import set_up_replica, switched, uses_cuda
from dasktrain.training.job import Job
from dasktrain.training.loop.loop import Loop
from dasktrain.training.setup import Setup
from dasktrain.training.trial import TrainerTrial


def train_in_processes(job: Job, processes: int, trial: TrainerTrial) -> dict[str, float]:
    """Train with `processes` ranks on each of the trial's nodes, and return the final metrics."""
    gpu_count = job.gpus if uses_cuda(job) else 0
    group = Group(
        gang=trial.gang, processes=processes, cpus=job.cpus, gpu_count=gpu_count, code=trial.code
    )
    return run_ranks(group, functools.partial(_train, job), trial)


def _train(job: Job, rank: Rank) -> dict[str, float]:
    with switched(job.trainer):
        replica = set_up_replica(job, rank.number, rank.group.world_size, gpu=rank.local)
        sink = None if rank.number else _RunnerSink(rank, job.scratch)
        return Loop(Setup(job, replica, {}, evaluate=False), sink, rank.listen).run()


class _RunnerSink:
    """Rank 0's `Sink`, which forwards each call to the runner's trial."""

    def __init__(self, rank: Rank, scratch: Path) -> None:
        self._call, self._scratch = rank.call, scratch

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def save_model(self, model: Any) -> None:
        """Pass the model through a file, since a message would take several copies in memory."""
        path = self._scratch / "model.pt"
        with path.open("wb") as file:  # given a path, torch would store the file's name inside it
            torch.save(model, file)
        self._call("save_model", path)
