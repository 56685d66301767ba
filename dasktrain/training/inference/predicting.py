"""Predicting on new rows, with one saved model or by the mean of several."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch

from dasktrain.data.nested import tensors_in, weighted_sum
from dasktrain.data.source import UnknownCells
from dasktrain.data.splits import Arrays, Split, as_tensors
from dasktrain.data.tables.table import Table
from dasktrain.errors import InputError
from dasktrain.protocol.members import Member
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.spec.planning.layers import add_layer
from dasktrain.spec.schema.data import CsvData, ImagesData, builtin_data, builtin_model
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.trainer import MODEL_LOSS, Trainer
from dasktrain.training.building import load_model, read_model_file
from dasktrain.training.components import build_function
from dasktrain.training.devices import Replica
from dasktrain.training.forward import BatchAxis, Forward, weight_dtype
from dasktrain.training.loading.batches import Batches
from dasktrain.training.scoring.losses import takes_whole_outputs
from dasktrain.training.scoring.task import default_predictions, logits_of

_PLAIN_BATCH_ROWS = 1024
_CHUNK_ROWS = 16_384
_CHUNK_IMAGES = 256


class Predictor:
    """Predicts with saved models, which stay loaded across the chunks of a large file."""

    def __init__(self, members: Sequence[Member], *, probabilities: bool) -> None:
        self._models, self._probabilities = list(map(_Model, members)), probabilities
        first = self._models[0]
        self._kind, self._class_axis = first.about["task"], first.about.get("class_axis") or 1
        self.classes: list[Any] | None = first.about["classes"]
        if probabilities and self._kind in ("regression", "other"):
            raise InputError("this model predicts no classes, so it has no probabilities")
        predict = first.trainer.predict
        self._own_predict = predict and build_function("trainer.predict", predict)
        # A built-in model on a table takes far less time for each row in large batches.
        is_plain = all(model.is_plain for model in self._models)
        self._batch_size = _PLAIN_BATCH_ROWS if is_plain else first.trainer.batch_size_of("val")

    def predict(self, rows: Any) -> tuple[list[Any], list[Any]]:
        """Predict on `rows`, which are preprocessed like the `val` split.

        Returns a class or number for each row, and its class probabilities if they were requested.
        """
        streams = list(map(methodcaller("outputs", rows, self._batch_size), self._models))
        shares, classes = [model.member.share for model in self._models], self.classes
        answers: list[Any] = []
        chances: list[Any] = []
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            for of_each in zip(*streams, strict=True):
                outputs = weighted_sum(of_each, shares)
                answers += self._answers(outputs)
                if self._probabilities:
                    chances += _probabilities(self._kind, outputs, self._class_axis).tolist()
        if not isinstance(rows, Table):  # a Table is one chunk, and its caller warns at the end
            # A single in-memory row may well have a new category, so it only gets a warning.
            is_table = len(answers) > 1 or isinstance(rows, (str, os.PathLike))
            for line in self.about_unknown_cells(may_refuse=is_table):
                warnings.warn(line, stacklevel=3)
        named = [classes[each] if classes and isinstance(each, int) else each for each in answers]
        return named, [_by_class(row, classes) for row in chances]

    def about_unknown_cells(self, *, may_refuse: bool = True) -> list[str]:
        """Warnings about cells unseen in training. Raises if a column has only such cells."""
        columns: dict[str, UnknownCells] = {}
        for counts in (each for model in self._models for each in model.unknown.values()):
            rival = columns.get(counts.name, counts)
            columns[counts.name] = min(rival, counts, key=lambda each: each.unknown + each.empty)
        for counts in columns.values() if may_refuse else ():
            counts.refuse_if_all()
        return [line for counts in columns.values() for line in counts.lines()]

    def chunks_of(
        self, path: str, kept: Sequence[str], reading: Mapping[str, Any]
    ) -> Iterator[Table]:
        """Read a file or folder in chunks. `reading` overrides keys of `data` for this input."""
        from dasktrain.training.loading.builtin import source_of_new_rows

        for model in self._models:
            model.desc = add_layer(model.member.desc, {"data": dict(reading)})
        data = [builtin_data(model.desc["data"]) for model in self._models]
        if data[0] is None or len(set(map(type, data))) > 1:
            problem = "its data is your own, so dasktrain cannot prepare rows from a file"
            raise InputError(f"{problem}; give tensors to Record.predict")
        rows = _CHUNK_IMAGES if isinstance(data[0], ImagesData) else _CHUNK_ROWS
        # Use whole batches: a row's output depends, in its last digits, on its batch.
        size = max(1, rows // self._batch_size) * self._batch_size
        learned = [model.about["preprocessing"] for model in self._models]
        inputs = [each["inputs"] for each in learned]
        return source_of_new_rows(data[0], learned[0]).new_chunks(path, inputs, size, kept)

    def _answers(self, outputs: Any) -> Any:
        if self._own_predict:
            answers = self._own_predict(outputs)
        else:
            answers = default_predictions(self._kind, outputs, self._class_axis)
        if isinstance(answers, torch.Tensor):
            return (answers[:, 0] if answers.shape[1:] == (1,) else answers).tolist()
        return answers


class _Model:
    def __init__(self, member: Member) -> None:
        self.member, self.about = member, read_model_file(member.folder)
        self.desc: Mapping[str, Any] = member.desc
        self.unknown: dict[str, UnknownCells] = {}
        if not self.about:
            raise InputError(
                f"{member.folder / MODEL_FILE} is missing; it says how to prepare the rows"
            )
        trainer = Trainer.model_validate(member.desc.get("trainer", {})).by_stage()[-1]
        self.trainer = trainer.model_copy(update={"target_transform": {}})
        self._model = load_model(member.desc, member.weights, member.folder)
        has_own_code = (
            trainer.transform or trainer.loader or not builtin_model(member.desc["model"])
        )
        self.is_plain = isinstance(builtin_data(member.desc["data"]), CsvData) and not has_own_code

    def outputs(self, rows: Any, batch_size: int) -> Iterator[Any]:
        """Preprocess `rows` now, and return an iterator over the outputs for each batch."""
        trainer = self.trainer.with_batch_size(batch_size)
        if (samples := _as_samples(self.member.desc, trainer, rows)) is None:
            split = Split(self._as_arrays(rows))
        else:  # under `loss: model`, samples need no target
            split = Split(samples)
            trainer = trainer.model_copy(update={"loss": Component(type=MODEL_LOSS)})
        return self._run(split, trainer) if len(split) else iter(())

    def _as_arrays(self, rows: Any) -> Arrays:
        if settings := builtin_data(self.desc["data"]):
            from dasktrain.training.loading.builtin import encode_new_rows

            return encode_new_rows(settings, self.about["preprocessing"], rows, self.unknown)
        inputs = as_tensors(rows)
        return Arrays(inputs, torch.zeros(len(next(tensors_in(inputs)))))

    def _run(self, split: Split, trainer: Trainer) -> Iterator[Any]:
        cpu, has_logits = torch.device("cpu"), not takes_whole_outputs(self.trainer.loss)
        axis = BatchAxis(self.about.get("output_ndims"), has_own_loss=self.about["task"] == "other")
        forward = Forward(self._model, self._model, "fp32", cpu, axis)
        batches = Batches("val", split, trainer, Replica(cpu), weight_dtype(self._model))
        for batch in batches.read(None):
            outputs = forward(batch.inputs, batch.size)
            yield logits_of(outputs) if has_logits else outputs


def _as_samples(desc: Mapping[str, Any], trainer: Trainer, rows: Any) -> list[Any] | None:
    """`rows` as a list of dict samples, if the user's data had that form; otherwise `None`."""
    if builtin_data(desc["data"]):
        return None
    if isinstance(rows, list) and all(isinstance(each, Mapping) for each in rows):
        return rows
    if isinstance(rows, Mapping) and trainer.has_model_loss and trainer.loader_of("val").collate_fn:
        return [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    return None


def _by_class(row: list[Any], classes: list[Any] | None) -> Any:
    """A row's probabilities as a dict by class, or a list of such dicts for a sequence."""
    if isinstance(row[0], list):
        return [_by_class(each, classes) for each in row]
    return dict(zip(classes or range(len(row)), row, strict=True))


def _probabilities(kind: str, outputs: torch.Tensor, class_axis: int) -> torch.Tensor:
    if kind == "classes":
        return outputs.softmax(class_axis).movedim(class_axis, -1)
    positive = (outputs.sigmoid() if kind == "binary" else outputs).reshape(len(outputs), -1)
    return torch.cat([1 - positive, positive], dim=1) if positive.shape[1] == 1 else positive
