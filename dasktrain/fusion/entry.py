"""What a runner calls to train a group of trials."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from dasktrain import disk
from dasktrain.fusion.loop import Coroutine, FusedLoop, Written
from dasktrain.fusion.stack import Chore, run_together
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.devices import set_up_replica
from dasktrain.training.entry import input_errors_as_trial_errors
from dasktrain.training.job import Job
from dasktrain.training.setup import Setup
from dasktrain.training.switches import switched
from dasktrain.training.trial import TrainerTrial


@contextlib.contextmanager
def switched_for_a_group(trainer: Trainer) -> Iterator[None]:
    """Apply the trainer's torch settings, with one thread: more would make results vary by slot."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with switched(trainer):
            yield
    finally:
        torch.set_num_threads(threads)


def training_of(trial: TrainerTrial, written: Written) -> Coroutine:
    """Train as `FusedLoop` describes, and return the metrics of the weights that were saved."""
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        try:
            setup = Setup(job, set_up_replica(job), _data_cache(trial, job), evaluate=False)
            stacks = trial.cache.setdefault("stacks", {})
            loop = FusedLoop(setup, trial, trial.listen, stacks, trial.code, written)
            return (yield from loop.coroutine())
        finally:
            disk.remove(trial.workspace)


def _data_cache(trial: TrainerTrial, job: Job) -> dict[str, Any]:
    """The cache for the job's fold. A cache holds one split, and a group may run all folds."""
    if job.fold is None:
        return trial.cache
    caches: dict[int, dict[str, Any]] = trial.cache.setdefault("folds", {})
    return caches.setdefault(job.fold.number, dict(next(iter(caches.values()), {})))


def do_next(wanted: Sequence[list[Chore]]) -> list[int]:
    """Compute the pending batches of some of the trials, and return those trials' indexes.

    Training comes first, so that a trial with fewer batches waits to be scored with the others.
    """
    training = [position for position, chores in enumerate(wanted) if chores[0].step.trains]
    chosen = training or list(range(len(wanted)))
    run_together([wanted[position] for position in chosen])
    return chosen
