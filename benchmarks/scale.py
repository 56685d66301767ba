"""dasktrain alone: long runs, many slots, and what one master can feed.

Whether a slot is busy is read from the sleeping trials' own clocks. A nap counts for no more
than its stated length, so waking late and waiting in `report` both count as idle.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.bench import (
    Cost,
    Setup,
    Unmeasurable,
    finished_records,
    fresh_project,
    measure,
    on_cores,
)
from benchmarks.contestants import Work, run_lap, write_pipeline
from benchmarks.project.work import SLOTS
from benchmarks.tables import progress, spread, table
from tests.harness import Command, Project, wait_until
from tests.stock_dask import StockCluster

_TRIALS_LEFT = 100


class Figures(defaultdict[str, list[float]]):
    """Each figure's values, one from each run."""

    def __init__(self, title: str, form: str = "{:.2f}") -> None:
        super().__init__(list)
        self._title, self._form = title, form

    def add(self, name: str, value: float) -> None:
        self[name].append(value)
        progress(f"{self._title}, {name}: {self._form.format(value)}")

    def table(self) -> str:
        rows = ([name, spread(values, self._form)] for name, values in self.items())
        return table([self._title, ""], rows)


def long_run(setup: Setup) -> str:
    few = Work(is_digits=False, trials=100 if setup.quick else 1000)
    many = Work(is_digits=False, trials=10 * few.trials)
    figures = Figures("a long run")
    short, long, memory = f"{few.title}, s", f"{many.title}, s", "its master's peak memory, MB"
    status, resume = "`status` after a kill -9 near its end, s", "`resume` from there to the end, s"
    for _ in range(setup.runs):
        figures.add(short, run_lap("function", few).cost.seconds)
        cost = run_lap("function", many).cost
        figures.add(long, cost.seconds)
        figures.add(memory, cost.peak_megabytes)
        with fresh_project() as project, on_cores(SLOTS):
            _kill_near_the_end(project, many)
            for name, command in ((status, "status"), (resume, "resume")):
                cost = measure(functools.partial(project.start, command, project.out))
                figures.add(name, cost.seconds)
            if project.open()["search"].status != "finished":
                raise Unmeasurable("`resume` did not finish the run")
    return figures.table()


def _kill_near_the_end(project: Project, work: Work) -> None:
    write_pipeline("function", work, project)
    master = project.start_run(cpus=SLOTS)
    nearly_last = project.out / "workers" / "search" / str(work.trials - _TRIALS_LEFT)
    wait_until(lambda: nearly_last.exists() or not master.running, seconds=1200)
    master.kill()
    project.assert_no_process_is_left()
    if project.open()["search"].status == "finished":
        raise Unmeasurable("the run ended before it could be killed")


@dataclass(frozen=True, kw_only=True)
class Sleepers:
    """Trials that take `naps` naps of `seconds`, and report after each."""

    trials: int
    naps: int
    seconds: float
    slots: int
    workers: int = 0
    """The worker processes that share the slots. With 0, `dasktrain run` is used."""
    is_external: bool = False
    """Whether the workers are those of a stock Dask cluster."""
    pruner: str | None = None
    checkpoint_bytes: int = 0

    def run(self) -> "SleeperRun":
        with fresh_project() as project:
            project.pipeline(
                {
                    "name": "search",
                    "type": "search",
                    "function": "sleeper:nap",
                    "params": {
                        "naps": self.naps,
                        "seconds": self.seconds,
                        "checkpoint_bytes": self.checkpoint_bytes,
                    },
                    "objectives": {"score": "max"},
                    "space": {"params.x": {"uniform": [0, 1]}},
                    "trials": self.trials,
                    "pruner": self.pruner,
                }
            )
            master = measure(lambda: self._start(project))
            records = finished_records(project, self.trials)
        naps = sorted((nap["began"], nap["runner"]) for r in records for nap in r.history)
        if len(naps) != self.trials * self.naps:
            raise Unmeasurable(f"{len(naps)} of {self.trials * self.naps} reports were recorded")
        first_naps = {runner: began for began, runner in reversed(naps)}
        if len(first_naps) != self.slots:
            raise Unmeasurable(f"{len(first_naps)} runners served {self.slots} slots")
        return SleeperRun(
            sleepers=self,
            master=master,
            naps=[began for began, _ in naps],
            first_naps=sorted(first_naps.values()),
            last_trial=max(record.history[0]["began"] for record in records),
        )

    def _start(self, project: Project) -> Command:
        if not self.workers:
            return project.start_run(cpus=self.slots)
        if self.is_external:
            cluster = StockCluster(project)
            cluster.start_workers(*[{}] * self.workers, threads=self.slots // self.workers)
            return cluster.start_master()
        master = project.start_master()
        for _ in range(self.workers):
            project.start_worker(cpus=self.slots // self.workers)
        return master


@dataclass(frozen=True, kw_only=True)
class SleeperRun:
    """The timings of a run of sleepers. Each list holds start times, in rising order."""

    sleepers: Sleepers
    master: Cost
    naps: list[float]
    first_naps: list[float]
    """The first nap of each runner process, and so of each slot."""
    last_trial: float

    def busy_share(self, start: float, end: float) -> float:
        length = self.sleepers.seconds
        slept = sum(max(0, min(began + length, end) - max(began, start)) for began in self.naps)
        return slept / (self.sleepers.slots * (end - start))

    def overall_share(self) -> float:
        return self.busy_share(self.naps[0], self.naps[-1] + self.sleepers.seconds)

    def full_window(self) -> tuple[float, float]:
        """The interval in which all slots are up and trials are still waiting."""
        if self.first_naps[-1] >= self.last_trial:
            raise Unmeasurable("the last slot came up only for the last trial")
        return self.first_naps[-1], self.last_trial

    def master_load(self) -> float:
        """The share of a core that the master used in the full window."""
        start, end = self.full_window()
        return self.master.cpu_between(start, end) / (end - start)

    def report_rate(self) -> float:
        start, end = self.full_window()
        return sum(start <= began < end for began in self.naps) / (end - start)


def bookkeeping(setup: Setup) -> str:
    sleepers = Sleepers(trials=32 if setup.quick else 1000, naps=1, seconds=1, slots=16)
    title = f"{sleepers.trials:,} one-second trials on {sleepers.slots} slots"
    figures, name = Figures(title, "{:.1%}"), "busy from the first start to the last end"
    for _ in range(setup.runs):
        figures.add(name, sleepers.run().overall_share())
    return figures.table()


def cluster(setup: Setup) -> str:
    slots, workers, rounds, naps = (8, 2, 2, 5) if setup.quick else (256, 16, 8, 10)
    sleepers = Sleepers(trials=rounds * slots, naps=naps, seconds=1, slots=slots, workers=workers)
    title = f"{slots} slots on {workers} workers, {naps}-second trials that report once a second"
    figures = Figures(title, "{:.1f}")
    name = "busy from the start of the last slot's first trial to that of the last trial, %"
    for _ in range(setup.runs):
        run = sleepers.run()
        start, end = run.full_window()
        figures.add(name, 100 * run.busy_share(start, end))
        figures.add("length of that window, s", end - start)
        figures.add("the master's CPU use in it, % of a core", 100 * run.master_load())
        figures.add("busy from the first start to the last end, %", 100 * run.overall_share())
    return figures.table()


def saturation(setup: Setup) -> str:
    """The rates that the master reaches when slots call it again as soon as it has answered."""
    size = 1 if setup.quick else 10
    flood = functools.partial(Sleepers, seconds=0, slots=8, workers=1)
    loads = {
        # With a pruner each report is a call of its own, as it is from slots that report rarely.
        "reports": flood(trials=40 * size, naps=50, pruner="asha"),
        "trials of one report": flood(trials=500 * size, naps=1),
        "checkpoints of 1 MB": flood(trials=16 * size, naps=10, checkpoint_bytes=10**6),
    }
    figures = Figures("a master that is flooded", "{:,.0f}")
    for _ in range(setup.runs):
        cost = []
        for name, sleepers in loads.items():
            run = sleepers.run()
            figures.add(f"{name} a second", run.report_rate())
            figures.add(f"its CPU use for {name}, % of a core", 100 * run.master_load())
            cost.append(1 / run.report_rate())
        report, trial, checkpoint = cost
        name = "computed: slots with one-minute trials that report once a second"
        figures.add(name, 1 / (report + trial / 60))
        name = "computed: the same, with a 1 MB checkpoint every ten seconds"
        figures.add(name, 1 / (report + trial / 60 + checkpoint / 10))
    return figures.table()
