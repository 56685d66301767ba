"""What `sampler: auto` and `pruner: auto` stand for. docs/search-quality.md has the evidence.

A run stores the settled value, so a change here reaches only new runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dasktrain.spec.schema.algorithms import MOST_EPOCHS_OF_A_SHORT_TRIAL, AshaSettings
from dasktrain.spec.work import Work

AUTO = "auto"


def best_rungs(works: Sequence[Work]) -> dict[str, Any]:
    """ASHA's arguments for trials that state their epochs, or else show them only by running."""
    if any(work.epochs is None for work in works):
        return {"adaptive": True}
    epochs = min(1 if work.may_end_early else work.epochs or 1 for work in works)
    rung = 1
    while rung * MOST_EPOCHS_OF_A_SHORT_TRIAL < epochs:
        rung *= AshaSettings().reduction_factor
    return {"first_rung": rung} if rung > 1 else {}


def best_pruner(*, can_pause: bool) -> dict[str, Any]:
    return {"type": "asha", "pause": True} if can_pause else {"type": "asha"}


def best_sampler(*, pauses: bool, objectives: int) -> dict[str, Any]:
    if objectives > 1:
        return {"type": "tpe"}
    # Most values of a search that pauses are from one epoch, and too rough to refine a point by.
    return {"type": "gp", "refine": False} if pauses else {"type": "gp"}
