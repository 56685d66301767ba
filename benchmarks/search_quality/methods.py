"""The searches that are compared on tables of curves, and what one of them achieves."""

import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.search_quality.clock import Replayed, replay
from benchmarks.search_quality.curves import CurveTable
from benchmarks.search_quality.dasktrain_tuner import TICK_SECONDS, DasktrainTuner
from benchmarks.search_quality.optuna_tuner import OptunaTuner

OPTUNA = (("TPE", "halving"), ("random", "halving"), ("TPE", "Hyperband"), ("TPE", "median"))
_EARLIER_TRIALS = 100


@dataclass(frozen=True)
class Cell:
    """A machine and a budget. Times are in epochs."""

    slots: int
    start: int
    time: int


class Result(NamedTuple):
    regret: float
    """That of the kept model, and at most 1, as it is if no trial has finished."""
    time: float
    busy: float
    given_up: float


def dasktrain(
    table: CurveTable,
    seed: int,
    cell: Cell,
    *,
    as_function: bool,
    limit: dict[str, int] | None = None,
    earlier: CurveTable | None = None,
) -> Result:
    """`auto`, under the cell's `time_budget` or another `limit`, after a search of `earlier`."""
    keys: dict[str, Any] = {"sampler": "auto", "pruner": "auto"}
    keys |= limit or {"time_budget": cell.time * table.reports_per_epoch * TICK_SECONDS}
    keys |= {"learn_from": "earlier"} if earlier else {}
    tuner = DasktrainTuner(table, _seed(table, seed), as_function=as_function, **keys)
    if earlier:
        rows = np.random.default_rng(seed).permutation(len(earlier.points))[:_EARLIER_TRIALS]
        tuner.learn("earlier", [(earlier.points[row], earlier.row(row).score) for row in rows])
    done = replay(tuner, cell.slots, cell.start * table.reports_per_epoch)
    shares = (ticks / (done.ticks * cell.slots) for ticks in (done.busy, done.given_up))
    return Result(regret_at(done, math.inf), done.ticks / table.reports_per_epoch, *shares)


def optuna(table: CurveTable, seed: int, cell: Cell, sampler: str, pruner: str) -> Replayed:
    """A search that is cut off at the cell's time. Any shorter one is its beginning."""
    tuner, ticks = OptunaTuner(sampler, pruner, table, _seed(table, seed)), table.reports_per_epoch
    return replay(tuner, cell.slots, cell.start * ticks, cell.time * ticks)


def regret_at(done: Replayed, tick: float) -> float:
    regret = done.regret_at(tick)
    return 1 if regret is None else min(regret, 1)


def _seed(table: CurveTable, seed: int) -> int:
    """The tasks share their settings, so with one seed they would share their luck too."""
    return zlib.crc32(f"{table.name} {seed}".encode()) // 2
