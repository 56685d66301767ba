"""Whether bookkeeping grows faster than the job: with the trials of a search, or a folder's files.

The trials do no work, which is the worst case for these ratios.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.bench import (
    Cost,
    Setup,
    Unmeasurable,
    finished_records,
    fresh_project,
    measure,
    on_cores,
)
from benchmarks.project.work import SLOTS
from benchmarks.scale import Figures

_SPACE = {
    "params.x": {"uniform": [0, 1]},
    "params.rate": {"loguniform": [1e-5, 1e-1]},
    "params.width": {"choice": [16, 32, 64]},
}
_PRUNED = {"function": "growing:curve", "objectives": {"loss": "min"}, "pruner": "asha"}
_ON_THE_FRONT = {"function": "growing:trade_off", "objectives": {"loss": "min", "size": "min"}}


@dataclass(frozen=True)
class Search:
    title: str
    few: int
    """The trials of the smaller run. The larger has ten times as many."""
    keys: Mapping[str, Any]

    def run(self, trials: int) -> Cost:
        with fresh_project() as project, on_cores(SLOTS):
            step = {"name": "search", "type": "search", "space": _SPACE, "trials": trials}
            project.pipeline({**step, **self.keys})
            cost = measure(lambda: project.start_run(cpus=SLOTS))
            result = project.open()["search"]
            pruned = sum(record.status == "pruned" for record in result.records)
            finished_records(project, trials - pruned)
            if "pruner" in self.keys and not pruned:
                raise Unmeasurable("no trial was pruned")
            if "pruner" not in self.keys and len(result.kept) != trials:
                raise Unmeasurable(f"{len(result.kept)} of {trials} trials are on the front")
        return cost


SEARCHES = (
    Search("random with ASHA", 500, _PRUNED),
    Search("TPE with ASHA", 300, _PRUNED | {"sampler": "tpe"}),
    Search("all on the Pareto front", 100, _ON_THE_FRONT),
)


def checkpoint_seconds(files: int) -> float:
    """How long a trial waits for a checkpoint, by its own clock, with so many unchanged files."""
    with fresh_project() as project, on_cores(SLOTS):
        step = {"name": "search", "type": "train", "function": "growing:many_files"}
        project.pipeline(step | {"params": {"files": files, "checkpoints": 10}})
        measure(lambda: project.start_run(cpus=1))
        (record,) = finished_records(project, 1)
        return record.performance["seconds"]


def growth(setup: Setup) -> str:
    figures = Figures("ten times the trials")
    for search in SEARCHES:
        few = 12 if setup.quick else search.few
        names = {trials: f"{search.title}, {trials:,} trials" for trials in (few, 10 * few)}
        for _ in range(setup.runs):
            for trials, name in names.items():
                cost = search.run(trials)
                figures.add(f"{name}, s", cost.seconds)
                figures.add(f"{name}, the master's CPU time, s", max(cost.cpu_by_time.values()))
        short, long = (median(figures[f"{name}, s"]) for name in names.values())
        figures.add(f"{search.title}: time of {10 * few:,} trials / {few:,}", long / short)
    checkpoints = Figures("a checkpoint, ms", "{:,.0f}")
    for _ in range(setup.runs):
        for files in (0, 100 if setup.quick else 10_000):
            checkpoints.add(f"with {files:,} unchanged files", 1000 * checkpoint_seconds(files))
    return f"{figures.table()}\n\n{checkpoints.table()}"
