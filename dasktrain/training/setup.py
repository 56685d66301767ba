"""The common start of training and evaluation: loading the data and building the model."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

import torch

from dasktrain.data.splits import Split
from dasktrain.errors import TrialError
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.seeds import seed_all
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.building import (
    build_model,
    copy_vectors,
    facts_asked_by,
    load_weights,
    model_factory,
    read_model_file,
)
from dasktrain.training.checkpoint.files import CHECKPOINT, read_measured
from dasktrain.training.devices import Replica
from dasktrain.training.forward import BatchAxis, Forward, weight_dtype
from dasktrain.training.job import Job
from dasktrain.training.loading.batches import Batches
from dasktrain.training.loading.facts import find_facts, rarer_class
from dasktrain.training.loading.loading import (
    evidence_of,
    inherited_from_desc,
    load_data,
    refuse_trained_rows,
)
from dasktrain.training.scoring import advice
from dasktrain.training.scoring.goals import implied_task
from dasktrain.training.scoring.losses import kind_of_loss
from dasktrain.training.scoring.metrics import Metrics, Totals, binary_f1s
from dasktrain.training.scoring.task import Task

STATS_FILE = "stats.json"
_SMOKE_BATCHES = 3


class Setup:
    """A trial's data, model and metrics, loaded and ready for training or evaluation."""

    def __init__(
        self,
        job: Job,
        replica: Replica,
        cache: dict[str, Any],
        *,
        evaluate: bool,
        quiet: bool = False,
    ) -> None:
        self._is_quiet = quiet or bool(replica.rank)
        self.job, self.replica, self._trains = job, replica, not evaluate
        self.max_batches = _SMOKE_BATCHES if job.assignment.smoke else None
        inherited = read_model_file(job.parent_folder) if job.parent_folder else {}
        if not inherited and "data" in job.parent_desc:
            inherited = inherited_from_desc(job)
            self.log(f"data: the parent has no {MODEL_FILE}; the rows are divided as its desc says")
        self.data = load_data(job, cache, inherited, evaluate=evaluate)
        self._trained_rows = inherited.get("trained_rows")
        if self._trained_rows:
            refuse_trained_rows(job, self.data, inherited)
        self.data.measured.update(read_measured(job.folder / CHECKPOINT))
        for note in self.data.notes:
            self.log(f"data: {note}")
        self._facts = self._facts_for_model(inherited.get("facts", {}))
        self._rarer_class = inherited.get("rarer_class") if evaluate else None
        f1_class = 1
        if job.trainer.f1_class == "rarer" and binary_f1s(job.trainer.metrics):
            if self._rarer_class is None:
                self._rarer_class = rarer_class(job, self.data)
            f1_class = self._rarer_class

        seed_all(job.seed, replica.device)
        self.model = build_model(job.desc["model"], self._facts)
        if job.parent_folder:
            if job.parent_weights is None:
                raise TrialError("the parent has no weights to start from")
            load_weights(self.model, job.parent_weights)
        elif self.data.vectors:
            copy_vectors(self.model, len(self.data.facts["vocabulary"]), *self.data.vectors)
        self.model.to(replica.device)
        as_trained = inherited if evaluate else {}
        self._class_axis = as_trained.get("class_axis")
        has_own_loss = any(s.loss and not kind_of_loss(s.loss) for s in job.trainer.by_stage())
        axis = BatchAxis(as_trained.get("output_ndims"), has_own_loss=has_own_loss)
        self.forward = Forward(self.model, self.model, job.trainer.precision, replica.device, axis)
        self.metrics = Metrics(
            job.trainer.metrics,
            self._classes_for_metrics(),
            are_listed="classes" in self.data.facts,
            f1_class=f1_class,
        )
        self._labels_seen: set[int] = set()
        self._splits_noted: set[str] = set()
        for line in advice.about_f1(job.trainer.metrics, self.classes, f1_class):
            self.log(line)

    @property
    def classes(self) -> list[Any] | None:
        """The name of each class, or `None` if the data does not provide them."""
        known = None if self.job.trainer.target_transform else self.data.facts.get("classes")
        classes: list[Any] | None = self._facts.get("classes", known)
        return classes

    def _classes_for_metrics(self) -> list[Any] | None:
        """The class names. They are read from the data if only a metric's `positive` needs them."""
        named = (
            each.arguments.get("positive") for each in (self.job.trainer.metrics or {}).values()
        )
        if self.classes is None and any(isinstance(each, str) for each in named):
            return find_facts(["classes"], self.job, self.data).get("classes")
        return self.classes

    def note_classes(self, split: str, totals: Totals, task: Task) -> None:
        """Warn once if a single-label split has no row of some class."""
        is_whole = not self.max_batches and totals.actual.total() == totals.sums["rows"] > 0
        if is_whole and split not in self._splits_noted:
            self._splits_noted.add(split)
            self._labels_seen.update(totals.actual)
            listed = self.classes and "classes" in self.data.facts
            labels = range(len(self.classes or ())) if listed else sorted(self._labels_seen)
            expected = [label for label in labels if label != task.reduction.ignored_label]
            for line in advice.about_missing_classes(split, totals.actual, expected, self.classes):
                self.log(line)

    def log(self, line: str) -> None:
        if not self._is_quiet:
            # Escape what stdout cannot encode, or a non-ASCII column name would fail the trial on a
            # node whose locale is ASCII.
            encoding = sys.stdout.encoding or "utf-8"
            print(line.encode(encoding, "backslashreplace").decode(encoding))

    def task(self, stage: Trainer) -> Task:
        wants_classes = implied_task(self.job.trainer, self.job.objectives) == "classification"
        task = Task(stage, wants_classes, self.replica.device)
        task.class_axis = task.class_axis or self._class_axis
        return task

    def batches(self, stage: Trainer, name: str, split: Split) -> Batches:
        dtype = weight_dtype(self.model)
        return Batches(name, split, stage, self.replica, dtype, has_grace=self._trains)

    def model_files(
        self, kind: str, class_axis: int | None, stats: Mapping[str, Any]
    ) -> dict[str, bytes]:
        """The files that describe the finished model."""
        about = {
            "facts": self._facts,
            "preprocessing": self.data.preprocessing,
            "data": self.job.desc["data"],
            "data_seed": self.job.data_seed,
            "val_split": self.data.val_split,
            "stratify": self.data.stratified,
            "trained_rows": evidence_of(self.data) if self._trains else self._trained_rows,
            "classes": self.classes,
            "rarer_class": self._rarer_class,
            "task": kind,
            "class_axis": class_axis,
            "output_ndims": self.forward.batch_axis.ndims,
        }
        initialised = [
            (name, each)
            for name, each in self.model.named_parameters()
            if not torch.nn.parameter.is_lazy(each)
        ]
        count = sum(each.numel() for _, each in initialised)
        shapes = "".join(f"{name} {list(each.shape)}\n" for name, each in initialised)
        stats = {**stats, "parameters": count, "device": self.replica.device.type}
        return {
            MODEL_FILE: json.dumps(about).encode(),
            STATS_FILE: stats_json(stats),
            "graph.txt": f"{self.model}\n\n{shapes}\n{count:,} parameters\n".encode(),
        }

    def _facts_for_model(self, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """The data facts that the model factory asks for. `inherited` are the parent's facts."""
        asked = facts_asked_by(*model_factory(self.job.desc["model"]))
        facts = {name: inherited[name] for name in asked if name in inherited}
        if not facts:  # inherited facts win: the parent's weights only fit a model built from them
            facts = find_facts(asked, self.job, self.data)
        for name, required in asked.items():
            if required and name not in facts:
                raise TrialError(f"model: it asks for {name}, which this data does not have")
        return facts


def stats_json(stats: Mapping[str, Any]) -> bytes:
    """`stats` as strict JSON, which has `null` in place of NaN."""
    strict = json.loads(json.dumps(stats), parse_constant=lambda name: None)
    return json.dumps(strict, indent=2).encode()
