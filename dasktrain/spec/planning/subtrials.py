"""Subtrials: the separate trainings of a trial with `folds`, or with `repeats` in a search."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

SUBTRIAL_KEYS = ("fold", "folds")
"""The keys that a subtrial's desc adds to its trial's: its fold index, and the step's `folds`."""


@dataclass(frozen=True)
class Subtrials:
    """The subtrials of a trial, one per fold and seed. The fold index changes fastest."""

    folds: dict[str, Any] | None = None
    seeds: int = 1

    @property
    def k(self) -> int:
        return int(self.folds["k"]) if self.folds else 1

    def __len__(self) -> int:
        """The number of subtrials, which is 0 for a trial with no folds and a single seed."""
        return self.k * self.seeds if self.folds or self.seeds > 1 else 0

    def repeat_of(self, index: int) -> int:
        return index // self.k

    def name_of(self, index: int) -> str:
        """A subtrial's name, such as `repeat_1_fold_3`, which is also the name of its folder."""
        repeat = [f"repeat_{self.repeat_of(index)}"] if self.seeds > 1 else []
        return "_".join(repeat + ([f"fold_{index % self.k}"] if self.folds else []))

    def desc_of(self, index: int, desc: Mapping[str, Any]) -> dict[str, Any]:
        fold = {"fold": index % self.k, "folds": dict(self.folds)} if self.folds else {}
        repeat = self.repeat_of(index)
        return {**desc, **fold, **({"seed": desc["seed"] + repeat} if repeat else {})}

    def __str__(self) -> str:
        seeds = [f"{self.seeds} seeds"] if self.seeds > 1 else []
        return " x ".join(([f"{self.k} folds"] if self.folds else []) + seeds)


def means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each metric that all `rows` have."""
    shared = (name for name in rows[0] if all(name in row for row in rows))
    return {name: sum(row[name] for row in rows) / len(rows) for name in shared}


def means_and_deviations(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each metric's mean over `rows`, and its sample standard deviation as `<metric>_std`."""
    found: dict[str, float] = {}
    for name, mean in means(rows).items():
        found.setdefault(name, mean)
        found[f"{name}_std"] = math.hypot(*(row[name] - mean for row in rows))
        found[f"{name}_std"] /= math.sqrt(len(rows) - 1)
    return found
