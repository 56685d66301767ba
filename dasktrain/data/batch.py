"""A batch, as the data gives it and as the model and the loss take it."""

from __future__ import annotations

from typing import Any, NamedTuple

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
"""The names under which a sample has its target, and a model's `forward` takes its labels."""


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    rows: int
    """How many rows of the batch belong to this process.

    0 marks a filler batch, which the process runs only to stay in step with the other ranks.
    """
    total: int
    """How many rows the batch has across all processes."""

    @property
    def size(self) -> int:
        """How many rows `inputs` holds."""
        return self.rows or self.total
