"""Measuring the facts about the data, such as `num_classes`, that a model factory asks for."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dasktrain.data.nested import tensors_in
from dasktrain.data.splits import Data
from dasktrain.errors import TrialError
from dasktrain.spec.schema.trainer import MODEL_LOSS, Trainer
from dasktrain.training.devices import Replica
from dasktrain.training.job import Job
from dasktrain.training.loading.batches import Batches
from dasktrain.training.loading.loading import validated_splits
from dasktrain.training.scoring.goals import implied_task
from dasktrain.training.scoring.losses import Reduction, build_loss, kind_of_loss

_STREAM_BATCHES = 1000
"""The most batches that are read to measure a stream that may be endless."""


def find_facts(names: Iterable[str], job: Job, data: Data) -> dict[str, Any]:
    """The value of each fact in `names`, as plain data. Facts that the data lacks are left out."""
    found = {name: _fact(name, job, data) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def _fact(name: str, job: Job, data: Data) -> Any:
    if name == "num_classes":
        classes = _fact("classes", job, data)
        return classes and len(classes)
    if name == "num_outputs":
        classes, width = _fact("num_classes", job, data), _width(job, data)
        if not classes or width > 1:
            return width
        one_logit = kind_of_loss(job.trainer.by_stage()[0].loss) in ("binary", "probability")
        return 1 if one_logit and classes == 2 else classes
    if name == "input_shape":
        return _measure("inputs", job, data)
    if name in ("target_mean", "target_std") and job.trainer.target_transform:
        return None if data.facts.get(name) is None else _measure("spread", job, data)[name]
    if data.preprocessing and not (name == "classes" and job.trainer.target_transform):
        return data.facts.get(name)
    source = [*data.train, *data.others.values()][0].source
    if name in ("classes", "vocabulary") and not job.trainer.target_transform:
        listed = getattr(source, name, None)
        if listed is not None:
            return listed.tolist() if hasattr(listed, "tolist") else list(listed)
    if name == "classes":
        targets, task = _measure("targets", job, data), implied_task(job.trainer, job.objectives)
        if task == "classification" or (task is None and targets["whole"]):
            highest = targets["highest"]
            if highest == _ignored_label(job):
                highest = targets.get("second", highest)
            return list(range(max(2, _width(job, data), int(highest) + 1)))
    return None


def rarer_class(job: Job, data: Data) -> int:
    """The binary class that is rarer outside `test`. 1 for a tie, or for more than two classes."""
    return int(_measure("rarer", job, data))


def _ignored_label(job: Job) -> int | None:
    stage = job.trainer.by_stage()[0]
    criterion = build_loss(stage.loss) if stage.loss and not stage.has_model_loss else None
    return Reduction(criterion).ignored_label


def _width(job: Job, data: Data) -> int:
    """The number of outputs that a row's targets need. A sequence of classes counts as one."""
    targets, loss = _measure("targets", job, data), job.trainer.by_stage()[0].loss
    is_named = loss and loss.type != MODEL_LOSS
    has_classes = kind_of_loss(loss) == "classes" if is_named else targets["highest"] > 1
    has_classes |= bool(loss and "ignore_index" in loss.arguments)
    is_sequence = targets["whole"] and (has_classes or job.trainer.class_axis)
    return 1 if is_sequence else int(targets["width"])


def _measure(part: str, job: Job, data: Data) -> Any:
    """Measure the data after its transforms, and cache the result in `data.measured`.

    `part` is `inputs` for their shape, `spread` for the targets' mean and standard deviation,
    `rarer` for `rarer_class`, or `targets` for their width, their two highest values and whether
    they are whole numbers.
    """
    trainer = job.trainer.by_stage()[0]
    every_row = {"shuffle": None, "drop_last": None, "sampler": None}
    loader = {name: each.model_copy(update=every_row) for name, each in trainer.loader.items()}
    trainer = trainer.model_copy(update={"loader": loader})
    relevant_settings = trainer.model_dump(include={"transform", "target_transform", "loader"})
    key = json.dumps([part, relevant_settings], sort_keys=True)
    if key not in data.measured:
        data.measured[key] = _read_and_measure(part, job, data, trainer)
    return data.measured[key]


def _read_and_measure(part: str, job: Job, data: Data, trainer: Trainer) -> Any:
    splits = [("train", split) for split in data.train]
    if part != "spread":
        splits += validated_splits(data, 0).items()
    replica = Replica(torch.device("cpu"))
    has_own_end = trainer.max_steps or (trainer.validate_steps and trainer.early_stopping)
    may_be_endless = [split.source for split in data.train if split.is_stream and has_own_end]
    batches = (
        batch
        for name, split in splits or data.others.items()
        for batch in itertools.islice(
            Batches(name, split, trainer, replica, torch.float32).read(job.data_seed),
            _STREAM_BATCHES if any(split.source is each for each in may_be_endless) else None,
        )
    )
    first = next(batches)
    if part == "inputs":
        shapes = [list(tensor.shape[1:]) for tensor in tensors_in(first.inputs)]
        return shapes[0] if len(shapes) == 1 else shapes
    if not isinstance(first.targets, Tensor):
        raise TrialError("model: classes and outputs can only be counted when targets are tensors")
    if part == "spread":
        values = torch.cat([batch.targets for batch in (first, *batches)]).double()
        mean, std = float(values.mean()), float(values.std(correction=0)) or 1.0
        return {"target_mean": mean, "target_std": std}
    targets = (batch.targets for batch in itertools.chain([first], batches))
    if part == "rarer":
        return _rarer(targets, job)
    highest: list[float] = []
    for each in targets if not data.preprocessing or trainer.target_transform else [first.targets]:
        values = each.double()
        top = values.max()
        highest = sorted(
            {*highest, float(top), float(values.where(values < top, values.min()).max())}
        )
        del highest[:-2]
    return {
        "whole": not first.targets.is_floating_point(),
        "width": first.targets.shape[1] if first.targets.ndim == 2 else 1,
        "highest": highest[-1],
        "second": highest[0],
    }


def _rarer(batches: Iterable[Tensor], job: Job) -> int:
    ignored, lead = _ignored_label(job), 0
    has_scores = kind_of_loss(job.trainer.by_stage()[0].loss) == "classes"
    for targets in batches:
        if has_scores and targets.is_floating_point() and targets.ndim > 1 and targets.shape[1] > 1:
            targets = targets.argmax(job.trainer.class_axis or 1)
        labels = targets.double().round()
        if ((labels > 1) & (labels != ignored)).any():
            return 1
        lead += int((labels == 1).sum() - (labels == 0).sum())
    return 0 if lead > 0 else 1
