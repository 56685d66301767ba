"""Rebuilding a finished model from its record, without the data, and predicting with it."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.members import Member
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.spec.data import builtin_data
from dasktrain.spec.settings import Component
from dasktrain.spec.trainer import MODEL_LOSS, Trainer
from dasktrain.training.components import build_function
from dasktrain.training.data.batches import Batches
from dasktrain.training.data.facts import facts_asked_by
from dasktrain.training.data.splits import Arrays, Split, as_tensors
from dasktrain.training.devices import Replica
from dasktrain.training.forward import BatchAxis, Forward, weight_dtype
from dasktrain.training.models import build_model, model_factory
from dasktrain.training.nested import tensors_in, weighted_sum
from dasktrain.training.scoring.losses import takes_whole_outputs
from dasktrain.training.scoring.model_outputs import logits_of
from dasktrain.training.scoring.task import default_predictions


def read_model_file(folder: Path) -> dict[str, Any]:
    """The contents of `model.json`. Empty if it is missing, as for weights from other code."""
    path = folder / MODEL_FILE
    about: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    return about


def load_weights(model: nn.Module, path: Path) -> None:
    weights = torch.load(path, map_location="cpu", weights_only=True)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise TrialError(f"the weights in {path.name} do not fit the model: {error}") from None


def load_model(desc: Mapping[str, Any], weights: Path, folder: Path) -> nn.Module:
    """The model of a record, on the CPU and in evaluation mode."""
    about = read_model_file(folder)
    if not about and any(facts_asked_by(*model_factory(desc["model"])).values()):
        raise InputError(f"{folder / MODEL_FILE} is missing; the model cannot be made without it")
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        model = build_model(desc["model"], about.get("facts", {}))
    load_weights(model, weights)
    return model.cpu().eval()


def predict(members: Sequence[Member], rows: Any, *, probabilities: bool = False) -> list[Any]:
    """A class or a number for each of `rows`, which are prepared as the `val` rows were.

    With `probabilities`, a mapping from each class to its probability instead.
    """
    about, trainer = _about(members[0]), _last_stage(members[0])
    kind, classes, class_axis = about["task"], about["classes"], about.get("class_axis") or 1
    if probabilities and kind in ("regression", "other"):
        raise InputError("this model predicts no classes, so it has no probabilities")
    custom_predict = trainer.predict and build_function("trainer.predict", trainer.predict)
    outputs_of = functools.partial(_outputs, rows=rows, batch_size=trainer.batch_size_of("val"))
    streams = list(map(outputs_of, members))
    results: list[Any] = []
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for of_each in zip(*streams, strict=True):
            outputs = weighted_sum(of_each, [member.share for member in members])
            if probabilities:
                results += _probabilities(kind, outputs, class_axis).tolist()
                continue
            predictions = (
                custom_predict(outputs)
                if custom_predict
                else default_predictions(kind, outputs, class_axis)
            )
            if isinstance(predictions, torch.Tensor):
                predictions = (
                    predictions[:, 0] if predictions.shape[1:] == (1,) else predictions
                ).tolist()
            results += predictions
    if probabilities:
        return [_by_class(row, classes) for row in results]
    return [classes[each] if classes and isinstance(each, int) else each for each in results]


def _about(member: Member) -> dict[str, Any]:
    if about := read_model_file(member.folder):
        return about
    raise InputError(f"{member.folder / MODEL_FILE} is missing; it says how to prepare the rows")


def _last_stage(member: Member) -> Trainer:
    return Trainer.model_validate(member.desc.get("trainer", {})).by_stage()[-1]


def _outputs(member: Member, rows: Any, batch_size: int) -> Iterator[Any]:
    """One model's outputs for `rows`, batch by batch."""
    about, trainer = _about(member), _last_stage(member).with_batch_size(batch_size)
    trainer = trainer.model_copy(update={"target_transform": {}})
    model, cpu = load_model(member.desc, member.weights, member.folder), torch.device("cpu")
    batch_axis = BatchAxis(about.get("output_ndims"), has_own_loss=about["task"] == "other")
    forward = Forward(model, "fp32", cpu, batch_axis)
    has_logits = not takes_whole_outputs(trainer.loss)
    if (samples := _as_samples(member.desc, trainer, rows)) is None:
        split = Split(_as_arrays(member.desc, about, rows))
    else:  # under `loss: model`, samples need no target
        split = Split(samples)
        trainer = trainer.model_copy(update={"loss": Component(type=MODEL_LOSS)})

    def read() -> Iterator[Any]:
        for batch in Batches("val", split, trainer, Replica(cpu), weight_dtype(model)).read(None):
            outputs = forward(batch.inputs, batch.size)
            yield logits_of(outputs) if has_logits else outputs

    return read() if len(split) else iter(())


def _as_samples(desc: Mapping[str, Any], trainer: Trainer, rows: Any) -> list[Any] | None:
    """`rows` as a dict for each, if that is what the user's data gave to the `collate_fn`."""
    if builtin_data(desc["data"]):
        return None
    if isinstance(rows, list) and all(isinstance(each, Mapping) for each in rows):
        return rows
    if isinstance(rows, Mapping) and trainer.has_model_loss and trainer.loader_of("val").collate_fn:
        return [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    return None


def _as_arrays(desc: Mapping[str, Any], about: Mapping[str, Any], rows: Any) -> Arrays:
    if settings := builtin_data(desc["data"]):
        from dasktrain.training.data.builtin.loading import encode_new_rows

        return encode_new_rows(settings, about["preprocessing"], rows)
    inputs = as_tensors(rows)
    return Arrays(inputs, torch.zeros(len(next(tensors_in(inputs)))))


def _by_class(row: list[Any], classes: list[Any] | None) -> Any:
    """A row's probabilities by class; for a sequence, a list of those."""
    if isinstance(row[0], list):
        return [_by_class(each, classes) for each in row]
    return dict(zip(classes or range(len(row)), row, strict=True))


def _probabilities(kind: str, outputs: torch.Tensor, class_axis: int) -> torch.Tensor:
    if kind == "classes":
        return outputs.softmax(class_axis).movedim(class_axis, -1)
    positive = (outputs.sigmoid() if kind == "binary" else outputs).reshape(len(outputs), -1)
    return torch.cat([1 - positive, positive], dim=1) if positive.shape[1] == 1 else positive
