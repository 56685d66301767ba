"""Published tables of learning curves, and looking a proposal up in one."""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.bench import Unmeasurable

Array = NDArray[np.float64]

TASKSET = "TaskSet"
_LCBENCH_METRICS = {
    "LCBench accuracy": ("Train/val_accuracy", -1),
    "LCBench loss": ("Train/val_cross_entropy", 1),
}
_LCBENCH_LOGARITHMIC = ["batch_size", "learning_rate", "max_units", "momentum"]
_LCBENCH_LINEAR = ["max_dropout", "num_layers", "weight_decay"]
_NOISY_REPORTS_PER_EPOCH, _SCORED_REPORTS = 6, 10
_NOISE = 0.5
"""The deviation of a noisy report, in units of regret."""


class Row(NamedTuple):
    """One setting's training."""

    curve: list[float]
    score: float
    """What the trial returns if it finishes. A diverged trial has no finite score."""
    regret: float
    """Its true loss, scaled to 0 at the table's best row and 1 at its median row."""


@dataclass(frozen=True)
class CurveTable:
    """One task: a row for each setting that was trained."""

    family: str
    """The group of tables over which results are averaged."""
    name: str
    points: Array
    """Each row's settings, scaled to 0..1."""
    losses: Array
    """Each row's validation loss at each report. An accuracy is negated."""
    without_noise: Array | None = None

    @property
    def dimensions(self) -> int:
        return int(self.points.shape[1])

    @property
    def reports(self) -> int:
        return int(self.losses.shape[1])

    @property
    def reports_per_epoch(self) -> int:
        return 1 if self.without_noise is None else _NOISY_REPORTS_PER_EPOCH

    def row(self, index: int) -> Row:
        true = self._true_losses
        regret = (true[index] - self._best) / (self._median - self._best)
        return Row(self.losses[index].tolist(), float(self._scores[index]), float(regret))

    def with_noise(self) -> "CurveTable":
        """The same trainings, with several noisy reports for each epoch."""
        clean = np.repeat(self.losses, _NOISY_REPORTS_PER_EPOCH, axis=1)
        deviation = _NOISE * (self._median - self._best)
        noisy = clean + np.random.default_rng(0).normal(0, deviation, clean.shape)
        return CurveTable(f"{self.family}, noisy", f"{self.name}, noisy", self.points, noisy, clean)

    def reversed(self) -> "CurveTable":
        """A task on which the best settings of this one are the worst."""
        return CurveTable(self.family, self.name, self.points, -self._scores[:, None])

    @cached_property
    def _scores(self) -> Array:
        return self._scored(self.losses)

    @cached_property
    def _true_losses(self) -> Array:
        return self._scored(self.losses if self.without_noise is None else self.without_noise)

    @cached_property
    def _best(self) -> float:
        return float(self._true_losses.min())

    @cached_property
    def _median(self) -> float:
        return float(np.median(self._true_losses))

    def _scored(self, losses: Array) -> Array:
        """Each row's best loss or, if reports are noisy, the mean of its last few."""
        losses = np.where(np.isfinite(losses), losses, np.inf)
        is_noisy = self.without_noise is not None
        return np.asarray(losses[:, -_SCORED_REPORTS:].mean(1) if is_noisy else losses.min(1))


class Lookup:
    """Gives each proposal of one search the nearest of the rows that it has used least often."""

    def __init__(self, table: CurveTable) -> None:
        self._table = table
        self._used = np.zeros(len(table.points), dtype=bool)

    def row(self, point: Sequence[float]) -> Row:
        self._used &= not self._used.all()
        distances = ((self._table.points - point) ** 2).sum(axis=1)
        index = int(np.where(self._used, np.inf, distances).argmin())
        self._used[index] = True
        return self._table.row(index)


def read_tables(folder: Path) -> list[CurveTable]:
    tables = [_read_taskset(file) for file in sorted(folder.glob("taskset/*.json*"))]
    if (folder / "lcbench").is_dir():
        tables += _read_lcbench(folder / "lcbench")
    if not tables:
        raise Unmeasurable(f"{folder} has no curves in taskset/ or lcbench/")
    return tables


def _read_taskset(file: Path) -> CurveTable:
    stored = file.read_bytes()
    rows = json.loads(gzip.decompress(stored) if file.suffix == ".gz" else stored)
    settings = pd.DataFrame([row["hp"] for row in rows])
    betas = [key for key in settings if str(key).startswith("beta")]
    settings[betas] = 1 - settings[betas]
    # The first loss of a curve is from before training.
    losses = np.array([row["valid"]["loss"][1:] for row in rows], dtype=float)
    return CurveTable(TASKSET, file.name.split(".")[0], _scaled(np.log(settings.values)), losses)


def _read_lcbench(folder: Path) -> list[CurveTable]:
    try:
        settings = pd.read_parquet(folder / "config.parquet.gzip")
        metrics = pd.read_parquet(folder / "metrics.parquet.gzip")
    except ImportError as error:
        raise Unmeasurable("the LCBench table is in Parquet; install pyarrow") from error
    columns = [np.log(settings[_LCBENCH_LOGARITHMIC].values), settings[_LCBENCH_LINEAR].values]
    points = _scaled(np.hstack(columns))
    return [
        CurveTable(
            name, name, points, sign * metrics[key].unstack().loc[settings.index, 1:50].values
        )
        for name, (key, sign) in _LCBENCH_METRICS.items()
    ]


def _scaled(columns: Array) -> Array:
    low, high = columns.min(axis=0), columns.max(axis=0)
    return np.asarray((columns - low) / (high - low), dtype=float)
