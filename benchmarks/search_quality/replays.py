"""Replaying tables of learning curves by the clock, with `auto` and with Optuna."""

import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

from benchmarks.search_quality import methods
from benchmarks.search_quality.curves import TASKSET, CurveTable
from benchmarks.search_quality.methods import OPTUNA, Cell, Result
from benchmarks.tables import progress, table

Found = TypeVar("Found")

_TIMES = {1: 500, 8: 150, 32: 100}
"""The time budget on each number of slots, in epochs, for trials of 50."""
_STARTS = (0, 2, 10)
_HEADLINE = (8, 2)
_MORE_SEEDS = {1: 3, 8: 1, 32: 0.5, _HEADLINE: 5}
"""Factors on the number of seeds, as some searches are quick to replay, and one matters most."""
_LIMITS = ({"trials": 100}, {"epoch_budget": 500})


class Mean(NamedTuple):
    value: float
    error: float
    """The standard error over seeds, given the tables."""

    @classmethod
    def of(cls, by_table: Sequence[Sequence[float]]) -> "Mean":
        variances = (statistics.variance(values) / len(values) for values in by_table)
        value = statistics.fmean(map(statistics.fmean, by_table))
        return cls(value, math.sqrt(sum(variances)) / len(by_table))

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.error:.3f}"


def compare_on_curves(tables: Sequence[CurveTable], seeds: int, *, quick: bool) -> str:
    """Every second TaskSet task, by name, was used for tuning, and is left out here."""
    of_taskset = [each for each in tables if each.family == TASKSET]
    tuned_on, tasks = of_taskset[::2], of_taskset[1::2]
    others = [[each] for each in tables if each.family != TASKSET]
    with ProcessPoolExecutor() as pool:
        replays, parts = _Replays(pool, seeds), []
        if quick:
            return replays.grid(tasks or tables, [(8, 10)])
        if tasks:
            parts += [
                replays.grid(tasks, itertools.product(_TIMES, _STARTS)),
                replays.learning(tasks, tuned_on),
            ]
        noisy = [[each.with_noise() for each in tasks]] if tasks else []
        return "\n\n".join([*parts, replays.variants(tasks, [*others, *noisy])])


@dataclasses.dataclass
class _Replays:
    pool: ProcessPoolExecutor
    seeds: int

    def grid(self, tasks: Sequence[CurveTable], machines: Iterable[tuple[int, int]]) -> str:
        rows = []
        for slots, start in machines:
            seeds = math.ceil(self.seeds * _MORE_SEEDS.get((slots, start), _MORE_SEEDS[slots]))
            cell = _cell(slots, start, tasks[0])
            ours = [self._ours(tasks, seeds, cell, as_function=kind) for kind in (False, True)]
            rows.append([slots, start, cell.time, *self._beside_optuna(tasks, cell, ours)])
            progress(" | ".join(map(str, rows[-1])))
        heading = ["slots", "a start", "budget", "the trainer", "a function"]
        return table([*heading, *_SHARED_COLUMNS], rows)

    def variants(self, tasks: Sequence[CurveTable], others: Sequence[Sequence[CurveTable]]) -> str:
        """A function on eight slots, with starts of two epochs, on other curves or limits."""
        searches: list[tuple[Sequence[CurveTable], dict[str, int] | None]] = []
        searches += [(each, None) for each in others]
        searches += [(tasks, limit) for limit in _LIMITS if tasks]
        rows = []
        for tables, limit in searches:
            cell, seeds = _cell(*_HEADLINE, tables[0]), self.seeds * (3 if len(tables) == 1 else 2)
            ours = self._ours(tables, seeds, cell, as_function=True, limit=limit)
            if limit:
                cell = dataclasses.replace(cell, time=0)
            name = ", ".join([tables[0].family, *(f"{k}: {v}" for k, v in (limit or {}).items())])
            rows.append([name, *self._beside_optuna(tables, cell, [ours])])
        return table(["curves", "a function", *_SHARED_COLUMNS], rows)

    def learning(self, tasks: Sequence[CurveTable], related: Sequence[CurveTable]) -> str:
        """The trainer on one slot, after 100 random trials of another task."""
        sources = {
            "none": [None] * len(tasks),
            "a related task": related,
            "the same task, ranked in reverse": [each.reversed() for each in tasks],
        }
        rows = []
        for name, earlier in sources.items():
            progress(f"learn_from: {name}")
            rows.append([name])
            for share in (0.4, 1):
                cell = _cell(1, 2, tasks[0])
                cell = dataclasses.replace(cell, time=round(share * cell.time))
                found = [
                    self._ours([task], self.seeds * 2, cell, as_function=False, earlier=source)[0]
                    for task, source in zip(tasks, earlier, strict=False)
                ]
                rows[-1].append(str(_regret(found)))
        return table(["`learn_from`", "4 trials' time", "10 trials' time"], rows)

    def _ours(
        self, tables: Sequence[CurveTable], seeds: int, cell: Cell, **keys: Any
    ) -> list[list[Result]]:
        progress(f"{tables[0].family}: {cell}")
        return self._each(functools.partial(methods.dasktrain, cell=cell, **keys), tables, seeds)

    def _each(
        self, search: Callable[..., Found], tables: Sequence[CurveTable], seeds: int
    ) -> list[list[Found]]:
        found = [[self.pool.submit(search, t, seed) for seed in range(seeds)] for t in tables]
        return [[future.result() for future in of_table] for of_table in found]

    def _beside_optuna(
        self, tables: Sequence[CurveTable], cell: Cell, ours: Sequence[list[list[Result]]]
    ) -> list[object]:
        """Optuna gets the cell's time or, seed by seed, the time that `auto` took if longer."""
        times = [
            [
                max(cell.time, *(each.time for each in of_seed))
                for of_seed in zip(*of_table, strict=True)
            ]
            for of_table in zip(*ours, strict=True)
        ]
        longest = dataclasses.replace(cell, time=math.ceil(max(map(max, times))))
        theirs = {}
        for sampler, pruner in OPTUNA:
            search = functools.partial(methods.optuna, cell=longest, sampler=sampler, pruner=pruner)
            regrets = [
                [
                    methods.regret_at(done, time * each.reports_per_epoch)
                    for done, time in zip(*pairs, strict=True)
                ]
                for each, *pairs in zip(
                    tables, self._each(search, tables, len(times[0])), times, strict=True
                )
            ]
            theirs[f"{sampler}, {pruner}"] = Mean.of(regrets)
        best = min(theirs, key=theirs.__getitem__)
        results = [result for found in ours for of_table in found for result in of_table]
        ended = f"{max(r.time for r in results) / cell.time:.0%}" if cell.time else ""
        shares = [f"{statistics.fmean(each):.0%}" for each in list(zip(*results, strict=True))[2:]]
        return [*map(_regret, ours), theirs[best], best, ended, *shares]


_SHARED_COLUMNS = ("Optuna's best", "which is", "latest end", "busy", "given up")


def _cell(slots: int, start: int, like: CurveTable) -> Cell:
    epochs = like.reports // like.reports_per_epoch
    return Cell(slots, start, _TIMES[slots] * epochs // 50)


def _regret(found: Iterable[Sequence[Result]]) -> Mean:
    return Mean.of([[result.regret for result in of_table] for of_table in found])
