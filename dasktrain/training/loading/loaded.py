"""A trial's data, once it is loaded and divided."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from dasktrain.data.splits import Split
from dasktrain.spec.schema.data import Stratify


@dataclass(frozen=True, kw_only=True)
class Data:
    train: list[Split]
    """The training split of each stage, or a single one that all stages share."""
    others: dict[str, Split]
    """The loaded splits besides `train`, by name."""
    held_out: list[Split] = field(default_factory=list)
    """Each stage's `val`, when that was taken from its training rows."""
    val_split: float | None = None
    stratified: Stratify = False
    """Whether `trainer.stratify` had `val` taken from each class on its own."""
    declared_splits: tuple[str, ...] = ()
    """The names of all splits of built-in data, including those that this step does not load."""
    preprocessing: dict[str, Any] | None = None
    """What a built-in data type learned from the training rows, as plain data."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The facts for a model factory (see `facts.py`) that built-in data knows from loading."""
    vectors: tuple[torch.Tensor, torch.Tensor] | None = None
    """Positions in the vocabulary, and the pretrained vectors of those words."""
    notes: tuple[str, ...] = ()
    """How the data was read, for the log."""
    measured: dict[str, Any] = field(default_factory=dict)
    """Facts that took a pass over the rows, kept for the runner's next trials."""

    def scored(self, stage: int) -> dict[str, Split]:
        """Every split but `train`."""
        if not self.held_out:
            return self.others
        return {"val": self.held_out[min(stage, len(self.held_out) - 1)], **self.others}
