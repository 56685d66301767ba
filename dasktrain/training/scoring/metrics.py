"""Metrics over a split, accumulated without synchronising the device after each batch."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dasktrain.data.nested import map_tensors, tensors_in
from dasktrain.errors import SettingError, TrialError
from dasktrain.spec.schema.settings import Component, suggest
from dasktrain.training.components import (
    build_function,
    check_function,
    parameters_of,
    unknown_name,
)
from dasktrain.training.devices import Replica
from dasktrain.training.scoring.task import Task, are_probabilities

CLASS_METRICS = ("accuracy", "balanced_accuracy", "f1", "adversarial_accuracy")
ERROR_METRICS = ("mae", "rmse")
DIRECTIONS = dict.fromkeys(CLASS_METRICS, "max") | dict.fromkeys(("loss", *ERROR_METRICS), "min")
_AVERAGES = ("binary", "macro", "weighted")
_MOST_BINS = 256
_MAX_HELD_BATCHES = 256
_MAX_HELD_VALUES = 1 << 22


def check_metric(key: str, metric: Component) -> None:
    if not metric.is_builtin:
        check_function(key, metric, positional=2)
        return
    if metric.type not in (*CLASS_METRICS, *ERROR_METRICS):
        raise unknown_name(key, metric.type, [*CLASS_METRICS, *ERROR_METRICS])
    for name, value in metric.arguments.items():
        if metric.type != "f1" or name not in ("average", "positive"):
            raise SettingError(f"{key}.{name}", f"{metric.type} has no such argument")
        if name == "average" and value not in _AVERAGES:
            problem = f"unknown value {value!r}; {suggest(value, _AVERAGES)}"
            raise SettingError(f"{key}.{name}", problem)
        if name == "positive" and metric.arguments.get("average", "binary") != "binary":
            raise SettingError(f"{key}.{name}", "has no effect on an average over all classes")


def positive_label(name: str, metric: Component, classes: Sequence[Any] | None) -> int | None:
    """The number of the class that an `f1` names as `positive`, if it names one."""
    if metric.type != "f1" or "positive" not in metric.arguments:
        return None
    positive = metric.arguments["positive"]
    if classes is None and isinstance(positive, int):
        return int(positive)
    # YAML makes a bool of `true`, and a number of `1`, where a table may have text.
    spelt = str(positive).lower() if isinstance(positive, bool) else str(positive)
    for label, each in enumerate(classes or ()):
        if each == positive or spelt in (str(each), str(each).lower()):
            return label
    advice = suggest(positive, map(str, classes)) if classes else "give the class's number"
    raise SettingError(
        f"trainer.metrics.{name}.positive", f'there is no class "{positive}"; {advice}'
    )


def binary_f1s(metrics: Mapping[str, Component] | None) -> list[str]:
    """The names of the F1 metrics whose positive class is chosen by `trainer.f1_class`."""
    return [
        name
        for name, each in (metrics or {}).items()
        if each.type == "f1"
        and "positive" not in each.arguments
        and each.arguments.get("average", "binary") == "binary"
    ]


class Builtin(NamedTuple):
    type: str
    average: str | None = None
    positive: int | None = None
    of_two: int = 1
    """The positive class of a binary `f1` that does not set `positive`."""


@dataclass
class Totals:
    """The running sums and per-class counts, on the CPU, from which metrics are computed.

    The totals of several processes can be added up with `absorb`.
    """

    sums: Counter[str] = field(default_factory=Counter)
    actual: Counter[int] = field(default_factory=Counter)
    predicted: Counter[int] = field(default_factory=Counter)
    correct: Counter[int] = field(default_factory=Counter)
    kept: list[tuple[Any, Any]] = field(default_factory=list)
    """Predictions and targets, for the user's metrics."""

    def absorb(self, other: Totals) -> None:
        for name in ("sums", "actual", "predicted", "correct"):
            getattr(self, name).update(getattr(other, name))
        self.kept += other.kept

    def by_class(self, names: Sequence[Any] | None) -> dict[str, dict[str, int]]:
        return {
            str(names[label] if names and 0 <= label < len(names) else label): {
                "rows": self.actual[label],
                "predicted": self.predicted[label],
                "correct": self.correct[label],
            }
            for label in sorted(self.actual | self.predicted)
        }

    def score(self, builtin: Builtin) -> float:
        metric = builtin.type
        if metric == "mae":
            return _ratio(self.sums["absolute"], self.sums["values"])
        if metric == "rmse":
            return math.sqrt(_ratio(self.sums["squared"], self.sums["values"]))
        if metric == "balanced_accuracy":
            recalls = [self.correct[label] / rows for label, rows in sorted(self.actual.items())]
            return _ratio(sum(recalls), len(recalls))
        if metric == "f1":
            return self._f1(builtin.average, builtin.positive, builtin.of_two)
        return _ratio(self.correct.total(), self.actual.total())

    def _f1(self, average: str | None, positive: int | None, of_two: int) -> float:
        both = self.actual + self.predicted
        scores = {label: 2 * self.correct[label] / both[label] for label in sorted(both)}
        if positive is not None:
            return scores.get(positive, 0.0)
        if average == "binary" or (average is None and set(scores) <= {0, 1}):
            return scores.get(of_two, 0.0)
        weights = self.actual if average == "weighted" else Counter(scores.keys())
        return _ratio(sum(f1 * weights[label] for label, f1 in scores.items()), weights.total())


class Metrics:
    """The metrics that a trial reports. With `settings` of `None`, its task's default metrics."""

    def __init__(
        self,
        settings: Mapping[str, Component] | None,
        classes: Sequence[Any] | None = None,
        *,
        are_listed: bool = False,
        f1_class: int = 1,
    ) -> None:
        """`are_listed` means that `classes` are the data's own, and not padded with extra ones."""
        self._settings = settings
        self.custom: dict[str, Callable[..., Any]] = {}
        self.taking_outputs: set[str] = set()
        self.adversarial_names: list[str] = []
        self._builtin: dict[str, Builtin] = {}
        # With three classes or more, f1 is an average even for a split that has only 0 and 1.
        default_average = "macro" if are_listed and classes and len(classes) > 2 else None
        for name, metric in (settings or {}).items():
            if not metric.is_builtin:
                self.custom[name] = build_function(f"trainer.metrics.{name}", metric)
                if next(iter(parameters_of(self.custom[name]) or ()), None) == "outputs":
                    self.taking_outputs.add(name)
            elif metric.type == "adversarial_accuracy":
                self.adversarial_names.append(name)
            else:
                average = metric.arguments.get("average", default_average)
                positive = positive_label(name, metric, classes)
                self._builtin[name] = Builtin(metric.type, average, positive, f1_class)

    def builtin(self, task: Task) -> dict[str, Builtin]:
        """The built-in metrics by name, except adversarial accuracy."""
        if self._settings is None:
            defaults = {"regression": ERROR_METRICS, "other": ()}.get(task.kind, ("accuracy",))
            return {name: Builtin(name) for name in defaults}
        return self._builtin


class Tally:
    """Accumulates the metrics of one pass over one split.

    Batches are held on their device and summed many at a time, since each copy to the CPU has to
    wait for the device. Which batches are summed together decides the last bits of a result, so a
    checkpoint holds the unsummed ones as they are.
    """

    def __init__(self, task: Task, metrics: Metrics) -> None:
        self.totals = Totals()
        self._task = task
        self._metrics = metrics
        self._losses: list[Tensor] = []
        self._divisors: list[float] = []
        self._fill = 0
        """The number of output values held. At `_MAX_HELD_VALUES`, the batches are summed."""
        self._held: list[tuple[Any, Any, int]] = []
        """The (outputs, targets, row count) of each batch that is not yet counted in the totals."""
        self._nested_values = 0

    def add(self, loss: Tensor, outputs: Any, targets: Any, rows: int) -> None:
        if not rows:
            return
        self._losses.append(loss.detach())
        self._held.append((map_tensors(Tensor.detach, outputs), targets, rows))
        if isinstance(outputs, Tensor):
            self._fill += outputs.numel()
        else:
            self._fill += _MAX_HELD_VALUES // 16
            self._nested_values += sum(each.numel() for each in tensors_in(outputs))
        if len(self._losses) >= _MAX_HELD_BATCHES or self._fill >= _MAX_HELD_VALUES:
            self.sum_up()
        elif self._nested_values >= _MAX_HELD_VALUES:
            self._count_held()

    def add_blocks(self, blocks: Sequence[tuple[Tensor, Any, Any, int]]) -> None:
        """Add blocks of batches, and sum up. A block is `add`'s arguments, stacked by batch."""
        parts = [part for block in blocks for part in block[1:3]]
        if self._task.has_custom_predict or not all(
            isinstance(part, Tensor) and part.ndim > 1 for part in parts
        ):
            for losses, outputs, targets, rows in blocks:
                for index in range(len(losses)):
                    one = map_tensors(operator.itemgetter(index), (losses, outputs, targets))
                    self.add(*one, rows)  # type: ignore[call-arg]
            self.sum_up()
            return
        reduction, soft = self._task.reduction, are_probabilities(parts[1], parts[0])
        for losses, _, targets, rows in blocks:
            divisors = reduction.divisors(targets, [rows] * len(losses), soft)
            loss, divisor = reduction.add_up(losses.tolist(), divisors)
            sums: dict[str, Any] = {"loss": loss, "divisor": divisor, "rows": rows * len(losses)}
            self.totals.sums.update(sums)
        flat = [part.flatten(0, 1) for part in parts]
        self._count_batches(flat[::2], flat[1::2])

    def sum_up(self) -> None:
        if not self._losses:
            return
        self._count_held()
        losses = torch.stack(self._losses).tolist()
        loss, divisor = self._task.reduction.add_up(losses, self._divisors)
        self._losses, self._divisors, self._fill = [], [], 0
        sums: dict[str, Any] = {"loss": loss, "divisor": divisor}
        self.totals.sums.update(sums)

    def state_dict(self) -> dict[str, Any]:
        if not all(isinstance(part, Tensor) for held in self._held for part in held[:2]):
            self._count_held()  # nested batches are counted singly, so this changes no bits
        unsummed = (self._losses, self._divisors, self._fill, self._held)
        return {"totals": vars(self.totals), "unsummed": unsummed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.totals = Totals(**state["totals"])
        self._losses, self._divisors, self._fill, self._held = state["unsummed"]

    def _count_held(self) -> None:
        if not self._held:
            return
        outputs, targets, rows = zip(*self._held, strict=True)
        self._held, self._nested_values = [], 0
        soft = are_probabilities(targets[0], outputs[0])
        self._divisors += self._task.reduction.divisors(targets, rows, soft)
        self.totals.sums.update(rows=sum(rows))
        self._count_batches(outputs, targets)

    def _count_batches(self, outputs: Sequence[Any], targets: Sequence[Any]) -> None:
        types = {each.type for each in self._metrics.builtin(self._task).values()}
        if not types and not self._metrics.custom:
            return
        chunks = [(_concatenated(outputs), _concatenated(targets))]
        if self._task.has_custom_predict or any(isinstance(x, _Uneven) for x in chunks[0]):
            chunks = list(zip(outputs, targets, strict=True))
        for some_outputs, some_targets in chunks:
            self._count(types, some_outputs, some_targets)

    def scores(self, replica: Replica) -> dict[str, float]:
        """The metrics over the rows of all processes. Every process must call this exactly once."""
        self.sum_up()
        self.totals, *others = replica.gather(self.totals)
        for other in others:
            self.totals.absorb(other)
        sums = self.totals.sums
        is_sum = bool(sums["rows"]) and self._task.reduction.is_sum
        scores = {"loss": sums["loss"] if is_sum else _ratio(sums["loss"], sums["divisor"])}
        for name, builtin in self._metrics.builtin(self._task).items():
            count = self._task.class_count
            if count and builtin.positive is not None and not 0 <= builtin.positive < count:
                raise TrialError(
                    f"trainer.metrics.{name}.positive: there is no class {builtin.positive}; "
                    f"the model predicts 0 to {count - 1}"
                )
            scores[name] = self.totals.score(builtin)
        if self._metrics.custom:
            found, targets = (_concatenated(part) for part in zip(*self.totals.kept, strict=True))
            for name, function in self._metrics.custom.items():
                given = found["outputs" if name in self._metrics.taking_outputs else "predictions"]
                scores[name] = as_number(name, function(given, targets))
        return scores

    def _count(self, types: set[str], outputs: Any, targets: Any) -> None:
        """Add outputs and targets to the totals. `types` are the built-in metrics to compute."""
        task = self._task
        predictions = task.predictions(outputs)
        if task.kind == "classes" and are_probabilities(targets, outputs):
            targets = targets.argmax(task.class_axis)
        tensors = isinstance(predictions, Tensor) and isinstance(targets, Tensor)
        comparable = tensors and predictions.numel() == targets.numel()
        if comparable:
            predictions = predictions.reshape(targets.shape)
        if self._metrics.custom:
            found = {"predictions": predictions}
            found |= {"outputs": outputs} if self._metrics.taking_outputs else {}
            self.totals.kept.append(map_tensors(Tensor.cpu, (found, targets)))
        if not types:
            return
        if not comparable:
            raise TrialError(
                f"{', '.join(sorted(types))} needs one prediction for each target; set "
                "trainer.predict to a function of the outputs, or trainer.metrics to []"
            )
        predicted_values, target_values = (
            each.cpu().double().flatten().numpy() for each in (predictions, targets)
        )
        if task.kind == "classes" or types & set(CLASS_METRICS):
            counted = target_values != task.reduction.ignored_label
            predicted_values, target_values = predicted_values[counted], target_values[counted]
        if types & set(ERROR_METRICS):
            errors = np.abs(predicted_values - target_values)
            sums = {"absolute": errors.sum(), "squared": (errors * errors).sum()}
            self.totals.sums.update(
                {name: float(x) for name, x in sums.items()}, values=len(target_values)
            )
        if types & set(CLASS_METRICS):
            if not task.predicts_classes:
                raise TrialError(
                    "the outputs are numbers, not classes, so there is no accuracy or f1; "
                    "use mae or rmse, or set trainer.predict"
                )
            predicted_values, target_values = (
                each.round().astype(int) for each in (predicted_values, target_values)
            )
            self.totals.actual.update(_occurrences(target_values))
            self.totals.predicted.update(_occurrences(predicted_values))
            hits = target_values[target_values == predicted_values]
            self.totals.correct.update(_occurrences(hits))


def _occurrences(labels: np.ndarray) -> dict[int, int]:
    if labels.size and labels.view(np.uint64).max() < _MOST_BINS:  # small, non-negative labels
        return {label: n for label, n in enumerate(np.bincount(labels).tolist()) if n}
    distinct, counts = np.unique(labels, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def as_number(name: str, value: Any) -> float:
    """`value` as a finite float or NaN."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TrialError(f'the metric "{name}" must be one number, not {value!r:.60}') from None
    return number if math.isfinite(number) else math.nan


class _Uneven(list[Any]):
    """The rows of batches that have different shapes, such as padded sequences."""


def _concatenated(parts: Sequence[Any]) -> Any:
    """Concatenate batches, keeping the structure of their mappings and tuples."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _concatenated([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(_concatenated(column) for column in zip(*parts, strict=True))
    if isinstance(first, Tensor):
        if not first.ndim:
            return torch.stack(list(parts))
        if len(parts) == 1:
            return first
        if all(part.shape[1:] == first.shape[1:] for part in parts):
            return torch.cat(list(parts))
    if isinstance(first, (Tensor, list, np.ndarray)):
        return _Uneven(row for part in parts for row in part)
    return list(parts)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
