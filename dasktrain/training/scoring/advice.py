"""Warnings about settings and data that are valid, but give a score that can mislead."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.scoring.metrics import binary_f1s

LARGE_SPREAD = 10
"""Targets whose standard deviation exceeds this give gradients too large for plain SGD."""
_SHOWN_CLASSES = 5


def about_f1(
    metrics: Mapping[str, Component] | None, classes: Sequence[Any] | None, label: int
) -> Iterator[str]:
    for name in binary_f1s(metrics):
        average = (metrics or {})[name].arguments.get("average")
        if classes is None:
            scored = f"class {label}" if average else f"class {label} if the classes are 0 and 1"
        elif average or len(classes) == 2:
            scored = f'the class "{classes[label]}"'
        else:
            continue
        yield f"{name} is the F1 of {scored}; to score another, write {{type: f1, positive: CLASS}}"


def about_missing_classes(
    split: str, present: Collection[int], expected: Collection[int], classes: Sequence[Any] | None
) -> Iterator[str]:
    missing = [classes[label] if classes else label for label in expected if label not in present]
    if missing:
        names = ", ".join(f'"{name}"' for name in missing[:_SHOWN_CLASSES])
        more = f" and {len(missing) - _SHOWN_CLASSES} more" if missing[_SHOWN_CLASSES:] else ""
        yield f"{split} has no row of the class {names}{more}, so its scores do not cover that"


def about_large_targets(trainer: Trainer, spread: float | None) -> Iterator[str]:
    uses_sgd = any(stage.optimizer.type.lower() in ("sgd", "asgd") for stage in trainer.by_stage())
    if uses_sgd and spread and spread > LARGE_SPREAD and not trainer.scale_targets:
        yield (
            f"the targets have a standard deviation of {spread:.3g}, which makes the gradients too "
            "large for SGD at an ordinary rate; set trainer.scale_targets to true"
        )


def about_streams(stage: Trainer, without_length: Collection[str]) -> Iterator[str]:
    """A warning for each split without a length, saying what happens if its stream is endless."""
    for split in without_length:
        start = f"data: {split} has no length; if it has no end,"
        if split != "train":
            yield f"{start} validation never ends"
        elif not stage.max_steps and not (stage.validate_steps and stage.early_stopping):
            yield f"{start} set trainer.max_steps"
        elif not stage.validate_steps:
            yield f"{start} it is validated only once, unless you set trainer.validate_steps"
