"""Published tables of learning curves, and looking a proposal up in one."""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[np.float64]

TASKSET = "TaskSet"
_LCBENCH_METRICS = {
    "LCBench accuracy": ("Train/val_accuracy", -1),
    "LCBench loss": ("Train/val_cross_entropy", 1),
}
_LCBENCH_LOGARITHMIC = ["batch_size", "learning_rate", "max_units", "momentum"]
_LCBENCH_LINEAR = ["max_dropout", "num_layers", "weight_decay"]


class UnusableCurves(Exception):
    """The folder's curves cannot be read, or are too few for a search."""


@dataclass(frozen=True)
class CurveTable:
    """One task: a row for each setting that was trained."""

    family: str
    """The group of tables over which results are averaged."""
    name: str
    points: Array
    """Each row's settings, scaled to 0..1."""
    losses: Array
    """Each row's validation loss after each epoch. An accuracy is negated."""

    @property
    def dimensions(self) -> int:
        return int(self.points.shape[1])

    @property
    def epochs(self) -> int:
        return int(self.losses.shape[1])

    def regret(self, loss: float) -> float:
        """A loss, scaled to 0 at the table's best loss and 1 at the best loss of its median row."""
        best, median = self._best_of_rows.min(), np.median(self._best_of_rows)
        return float((loss - best) / (median - best))

    @cached_property
    def _best_of_rows(self) -> Array:
        return np.where(np.isfinite(self.losses), self.losses, np.inf).min(axis=1)


class Lookup:
    """Gives each proposal of one search the curve of the nearest row that it has not used yet."""

    def __init__(self, table: CurveTable) -> None:
        self._table = table
        self._used = np.zeros(len(table.points), dtype=bool)

    def curve(self, point: Sequence[float]) -> list[float]:
        if self._used.all():
            raise UnusableCurves(f"a search has used every row of {self._table.name}")
        distances = ((self._table.points - point) ** 2).sum(axis=1)
        row = np.where(self._used, np.inf, distances).argmin()
        self._used[row] = True
        return [float(loss) for loss in self._table.losses[row]]


def read_tables(folder: Path) -> list[CurveTable]:
    tables = [_read_taskset(file) for file in sorted(folder.glob("taskset/*.json*"))]
    if (folder / "lcbench").is_dir():
        tables += _read_lcbench(folder / "lcbench")
    if not tables:
        raise UnusableCurves(f"{folder} has no curves in taskset/ or lcbench/")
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
        raise UnusableCurves("the LCBench table is in Parquet; install pyarrow") from error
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
