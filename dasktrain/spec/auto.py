"""What `sampler: auto` and `pruner: auto` stand for. docs/search-quality.md has the evidence.

A run stores the settled value, so a change here reaches only new runs.
"""

from __future__ import annotations

from typing import Any

AUTO = "auto"


def best_pruner(*, can_pause: bool) -> dict[str, Any]:
    return {"type": "asha", "pause": True} if can_pause else {"type": "asha"}


def best_sampler(*, pauses: bool, objectives: int) -> dict[str, Any]:
    if objectives > 1:
        return {"type": "tpe"}
    # Most values of a search that pauses are from one epoch, and too rough to refine a point by.
    return {"type": "gp", "refine": False} if pauses else {"type": "gp"}
