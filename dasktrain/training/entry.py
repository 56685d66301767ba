"""The trial functions of the built-in trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dasktrain import disk
from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.members import Member, has_members, members_of, save_members
from dasktrain.ranks import Group, Rank, run_ranks
from dasktrain.spec.planning.layers import add_layer
from dasktrain.spec.planning.subtrials import SUBTRIAL_KEYS
from dasktrain.spec.schema.data import builtin_data
from dasktrain.spec.work import TrainerWork
from dasktrain.training.building import read_model_file
from dasktrain.training.checkpoint.files import weights_of
from dasktrain.training.devices import count_processes, set_up_replica, switched, uses_cuda
from dasktrain.training.inference.ensemble import Averager, choose
from dasktrain.training.inference.evaluation import score
from dasktrain.training.job import Job, TrainerTrial
from dasktrain.training.loading.loading import load_data
from dasktrain.training.loop.loop import Loop
from dasktrain.training.scoring.goals import is_validated
from dasktrain.training.scoring.metrics import as_number
from dasktrain.training.setup import STATS_FILE, Setup, stats_json

_NO_SPLIT = "data: there is no split but train, so nothing can be evaluated"


def load_ahead(trial: TrainerTrial, *, evaluates: bool) -> None:
    """Preload the data into `trial.cache`, unless the trial has several processes or models."""
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        has_several = trial.candidates or (job.parent_weights and has_members(job.parent_weights))
        if has_several or trial.gang.nodes > 1 or (not evaluates and count_processes(job) > 1):
            return
        inherited = read_model_file(job.parent_folder) if job.parent_folder else {}
        if inherited or not (job.parent_folder or evaluates):
            with switched(job.trainer):
                load_data(job, trial.cache, inherited, evaluate=evaluates)


def train(trial: TrainerTrial) -> dict[str, float]:
    """Train the desc's model, and return the metrics of the weights that were saved."""
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        try:
            if (processes := count_processes(job)) * trial.gang.nodes > 1:
                return _train_in_processes(job, processes, trial)
            with switched(job.trainer):
                setup = Setup(job, set_up_replica(job), trial.cache, evaluate=False)
                return Loop(setup, trial, trial.listen).run()
        finally:
            trial.finish_commits()
            disk.remove(job.scratch)


def _train_in_processes(job: Job, processes: int, trial: TrainerTrial) -> dict[str, float]:
    """Train with `processes` ranks on each of the trial's nodes, and return the final metrics."""
    gpu_count = job.gpus if uses_cuda(job) else 0
    group = Group(
        gang=trial.gang, processes=processes, cpus=trial.cpus, gpu_count=gpu_count, code=trial.code
    )
    return run_ranks(group, functools.partial(_train_rank, job), trial)


def _train_rank(job: Job, rank: Rank) -> dict[str, float]:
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


def evaluate(trial: TrainerTrial) -> dict[str, float]:
    """Score the parent's weights on every split but `train`, or make an ensemble, on one node."""
    if trial.gang.node_rank:
        return {}
    with input_errors_as_trial_errors():
        job = Job.of(trial)
        with switched(job.trainer):
            if trial.candidates:
                return _evaluate_several(job, trial, choose(job, trial), is_validated)
            if job.parent_folder is None:
                raise TrialError("there are no weights to evaluate: the trial has no parent")
            if job.parent_weights and has_members(job.parent_weights):
                saved = members_of(job.parent_desc, job.parent_weights, job.parent_folder)
                members = [_with_layer(member, trial.assignment.layer) for member in saved]
                return _evaluate_several(job, trial, members, lambda split: True)
            return _evaluate(Setup(job, set_up_replica(job), trial.cache, evaluate=True), trial)


def _with_layer(member: Member, layer: dict[str, Any]) -> Member:
    """`member` with `layer` merged into its desc, and no subtrial keys if that changes its data."""
    desc = add_layer(member.desc, layer)
    sources = [getattr(builtin_data(d["data"]), "path", d["data"]) for d in (desc, member.desc)]
    dropped = () if sources[0] == sources[1] else SUBTRIAL_KEYS
    return dataclasses.replace(member, desc={k: v for k, v in desc.items() if k not in dropped})


def _evaluate_several(
    job: Job, trial: TrainerTrial, members: list[Member], wanted: Callable[[str], bool]
) -> dict[str, float]:
    if not TrainerWork(job.desc).averages_outputs:
        raise TrialError("with loss: model or an attack, several models cannot be scored as one")
    averager, started = Averager(job, trial, members[0], wanted), time.monotonic()
    (outputs,) = averager.outputs_of([members])
    if not outputs:
        raise TrialError(_NO_SPLIT)
    performance = averager.scores(outputs)
    stats = _log_and_stats(performance, averager.classes, started)
    stats["members"] = {member.name: member.share for member in members}
    (trial.folder / STATS_FILE).write_bytes(stats_json(stats))
    save_members(members, folder := trial.workspace / "members")
    trial.save_model(folder)
    disk.remove(folder)
    return performance


def _log_and_stats(
    performance: dict[str, float], classes: dict[str, Any], started: float
) -> dict[str, Any]:
    print(", ".join(f"{name} {value:.5g}" for name, value in performance.items()))
    seconds = round(time.monotonic() - started, 3)
    return {"performance": performance, "epochs": 0, "val_seconds": seconds, "classes": classes}


def _evaluate(setup: Setup, trial: TrainerTrial) -> dict[str, float]:
    stage = setup.job.trainer.by_stage()[-1]
    scored = setup.data.scored(len(setup.data.train))
    splits = {name: setup.batches(stage, name, split) for name, split in scored.items()}
    if not splits:
        raise TrialError(_NO_SPLIT)
    weights, task, started = weights_of(setup.model), setup.task(stage), time.monotonic()
    adversarial_names = setup.metrics.adversarial_names or ["adversarial_accuracy"]
    try:
        scores, classes = score(setup, task, splits, adversarial_names)
    finally:
        for batches in splits.values():
            batches.close()
    performance = {name: as_number(name, value) for name, value in scores.items()}
    stats = _log_and_stats(performance, classes, started)
    for name, content in setup.model_files(task.kind, task.class_axis, stats).items():
        (trial.folder / name).write_bytes(content)
    trial.save_model(weights)
    return performance


@contextlib.contextmanager
def input_errors_as_trial_errors() -> Iterator[None]:
    """Turn an `InputError` (a bad setting or data file) into a `TrialError`, with no traceback."""
    try:
        yield
    except InputError as error:
        raise TrialError(str(error)) from None
