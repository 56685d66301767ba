"""What `sampler: auto` and `pruner: auto` stand for. docs/search-quality.md has the evidence.

A run stores the settled value, so a change here reaches only new runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dasktrain.spec.algorithms import MOST_EPOCHS_OF_A_SHORT_TRIAL, AshaSettings
from dasktrain.spec.work import Work

AUTO = "auto"


def first_rung_for(works: Sequence[Work]) -> int | None:
    """The first rung for trials that state their epochs, or `None` if only running shows those."""
    if any(work.epochs is None for work in works):
        return None
    epochs = min(1 if work.may_end_early else work.epochs or 1 for work in works)
    rung = 1
    while rung * MOST_EPOCHS_OF_A_SHORT_TRIAL < epochs:
        rung *= AshaSettings().reduction_factor
    return rung


def best_pruner(*, can_pause: bool, first_rung: int | None) -> dict[str, Any]:
    pruner: dict[str, Any] = {"type": "asha", "pause": True} if can_pause else {"type": "asha"}
    if first_rung is None:
        return pruner | {"adaptive": True}
    return pruner if first_rung == 1 else pruner | {"first_rung": first_rung}


def best_sampler(*, pauses: bool, objectives: int) -> dict[str, Any]:
    if objectives > 1:
        return {"type": "tpe"}
    # Most values of a search that pauses are from one epoch, and too rough to refine a point by.
    return {"type": "gp", "refine": False} if pauses else {"type": "gp"}
