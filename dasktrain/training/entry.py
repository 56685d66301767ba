"""The trial functions of the built-in trainer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from dasktrain import disk
from dasktrain.errors import InputError, TrialError
from dasktrain.training.copies import weights_of
from dasktrain.training.devices import count_processes, set_up_replica
from dasktrain.training.evaluation import score
from dasktrain.training.job import Job
from dasktrain.training.loop import Loop
from dasktrain.training.parallel import train_in_processes
from dasktrain.training.scoring.metrics import as_number
from dasktrain.training.setup import Setup
from dasktrain.training.switches import switched
from dasktrain.training.trial import TrainerTrial


def train(trial: TrainerTrial) -> dict[str, float]:
    """Train the desc's model, and return the metrics of the weights that were saved."""
    with _input_errors_as_trial_errors():
        job = Job.of(trial)
        try:
            if (processes := count_processes(job)) * trial.team.nodes > 1:
                return train_in_processes(job, processes, trial)
            with switched(job.trainer):
                setup = Setup(job, set_up_replica(job), trial.cache, evaluate=False)
                return Loop(setup, trial, trial.listen).run()
        finally:
            trial.finish_commits()
            disk.remove(job.scratch)


def evaluate(trial: TrainerTrial) -> dict[str, float]:
    """Score the parent's weights on every split but `train`. One process does that."""
    if trial.team.node_rank:
        return {}
    with _input_errors_as_trial_errors():
        job = Job.of(trial)
        if job.parent_folder is None:
            raise TrialError("there are no weights to evaluate: the trial has no parent")
        with switched(job.trainer):
            return _evaluate(Setup(job, set_up_replica(job), trial.cache, evaluate=True), trial)


def _evaluate(setup: Setup, trial: TrainerTrial) -> dict[str, float]:
    stage = setup.job.trainer.by_stage()[-1]
    splits = setup.batches(stage, setup.data.scored(len(setup.data.train)))
    if not splits:
        raise TrialError("data: there is no split but train, so nothing can be evaluated")
    weights, task, started = weights_of(setup.model), setup.task(stage), time.monotonic()
    adversarial_names = setup.metrics.adversarial_names or ["adversarial_accuracy"]
    try:
        scores, classes = score(setup, task, splits, adversarial_names)
    finally:
        for batches in splits.values():
            batches.close()
    performance = {name: as_number(name, value) for name, value in scores.items()}
    print(", ".join(f"{name} {value:.5g}" for name, value in performance.items()))
    stats = {
        "performance": performance,
        "epochs": 0,
        "val_seconds": round(time.monotonic() - started, 3),
        "classes": classes,
    }
    for name, content in setup.model_files(task.kind, task.class_axis, stats).items():
        (trial.folder / name).write_bytes(content)
    trial.save_model(weights)
    return performance


@contextlib.contextmanager
def _input_errors_as_trial_errors() -> Iterator[None]:
    """Turn an `InputError` (a bad setting or data file) into a `TrialError`, with no traceback."""
    try:
        yield
    except InputError as error:
        raise TrialError(str(error)) from None
