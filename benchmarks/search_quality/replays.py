"""Replaying tables of learning curves with every method."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.search_quality import syne_tuner
from benchmarks.search_quality.curves import TASKSET, CurveTable
from benchmarks.search_quality.methods import AUTO, OPTUNA, SYNE_TUNE, VARIANTS
from benchmarks.search_quality.scores import Method, Scores
from benchmarks.tables import progress, table

SLOTS = (1, 8)
_MORE_SEEDS_ALONE = 3
"""The factor on the number of seeds for a family that has only one table."""


class Mean(NamedTuple):
    regret: float
    error: float
    """The standard error over seeds, given the tables."""
    ticks: float

    def __str__(self) -> str:
        return f"{self.regret:.3f} ± {self.error:.3f}"


Means = dict[tuple[str, int, int], Mean]
"""The mean results, by method name, number of slots and budget."""


def compare_on_curves(
    tables: Sequence[CurveTable], seeds: int, budgets: Sequence[int], scores: Scores
) -> str:
    methods, parts = [AUTO, *VARIANTS, *OPTUNA], []
    if syne_tuner.is_installed():
        methods.append(SYNE_TUNE)
    else:
        parts.append("Syne Tune is not installed, so it is left out.")
    for family in dict.fromkeys(each.family for each in tables):
        members = [each for each in tables if each.family == family]
        count = seeds * (_MORE_SEEDS_ALONE if len(members) == 1 else 1)
        means: Means = {}
        for method in methods:
            if family == TASKSET or not method.is_aside:
                progress(f"{family}: {method.name}")
                means |= _measure(method, members, count, budgets, scores)
        parts += [f"{family}, {count} seeds on each table:", _table(means, budgets)]
        if family == TASKSET:
            parts += ["Their time, in epochs of one slot:", _table_of_times(means, budgets)]
    return "\n\n".join(parts)


def _measure(
    method: Method, tables: Sequence[CurveTable], seeds: int, budgets: Sequence[int], scores: Scores
) -> Means:
    if method.is_slow:
        seeds, budgets = math.ceil(seeds / 2), budgets[:1]
    elif method.is_aside:
        budgets = budgets[:-1]
    means = {}
    for slots, budget in itertools.product(SLOTS[:1] if method.is_aside else SLOTS, budgets):
        # A method that keeps a budget needs a search for each, and the longest is slow.
        is_halved = method.keeps_budget and not method.is_aside and budget == budgets[-1]
        own_seeds = range(math.ceil(seeds / 2) if is_halved else seeds)
        together = [budget] if method.keeps_budget else budgets
        found = [
            [scores.of(method, each, slots, seed, together)[budget] for seed in own_seeds]
            for each in tables
        ]
        regrets = [[score.regret for score in of_table] for of_table in found]
        means[method.name, slots, budget] = Mean(
            statistics.fmean(map(statistics.fmean, regrets)),
            _standard_error(regrets),
            statistics.fmean(score.ticks for of_table in found for score in of_table),
        )
    return means


def _standard_error(by_table: Sequence[Sequence[float]]) -> float:
    variances = (statistics.variance(values) / len(values) for values in by_table)
    return math.sqrt(sum(variances)) / len(by_table)


def _table(means: Means, budgets: Sequence[int]) -> str:
    searches = sorted(dict.fromkeys(key[:2] for key in means), key=lambda search: search[1])
    rows = [[*search, *(means.get((*search, b), "") for b in budgets)] for search in searches]
    return table(["method", "slots", *(f"{budget:,} epochs" for budget in budgets)], rows)


def _table_of_times(means: Means, budgets: Sequence[int]) -> str:
    slots = SLOTS[-1]
    rows = [
        [method.name, slots, *(f"{means[method.name, slots, b].ticks:.0f}" for b in budgets)]
        for method in (AUTO, OPTUNA[0])
    ]
    return table(["method", "slots", *(f"{budget:,} epochs" for budget in budgets)], rows)
