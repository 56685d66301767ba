"""dasktrain alone: long runs, many slots, and what one master can feed.

Whether a slot is busy is read from the sleeping trials' own clocks. A nap counts for no more
than its stated length, so waking late and waiting in `report` both count as idle.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from benchmarks.bench import Cost, Unmeasurable, finished_records, fresh_project, measure
from benchmarks.contestants import Work, lap_in_project, run_lap
from benchmarks.races import Setup
from benchmarks.tables import Findings, Target, progress, spread, table
from tests.harness import Command, Project

# A worker passes reports on four times a second. Any quicker, and several would share a call
# to the master, which is cheaper than what many slots that report now and then would cost it.
_REPORT_SECONDS = 0.3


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
        return table([self._title, "measured"], rows)


def long_run(setup: Setup) -> Findings:
    few = Work(is_digits=False, trials=10 if setup.quick else 1000)
    many = Work(is_digits=False, trials=10 * few.trials)
    figures = Figures("a long run")
    names = f"{few.title}, s", f"{many.title}, s", "its master's peak memory, MB"
    for _ in range(setup.runs):
        figures.add(names[0], run_lap("function", few).cost.seconds)
        with lap_in_project("function", many) as (lap, project):
            figures.add(names[1], lap.cost.seconds)
            figures.add(names[2], lap.cost.peak_megabytes)
            for command in ("status", "resume"):
                cost = measure(functools.partial(project.start, command, project.out))
                figures.add(f"`{command}` on it once finished, s", cost.seconds)
    short, long, memory, status, resume = map(median, figures.values())
    return figures.table(), [
        Target(f"time of {many.title} / {few.title}", long / short, "at most", 11),
        Target(f"{many.title}: the master's peak memory", memory, "under", 400, "{:.0f} MB"),
        Target(f"{many.title}: time of `status` / the run", status / long, "at most", 0.25),
        Target(f"{many.title}: time of `resume` / the run", resume / long, "at most", 0.25),
    ]


@dataclass(frozen=True, kw_only=True)
class Sleepers:
    """Trials that take `naps` naps of `seconds`, and report after each."""

    trials: int
    naps: int
    seconds: float
    slots: int
    workers: int = 0
    """Processes that share the slots. With none, it is `dasktrain run`."""
    pruner: str | None = None

    def run(self) -> "Night":
        with fresh_project() as project:
            project.pipeline(
                {
                    "name": "search",
                    "type": "search",
                    "function": "sleeper:nap",
                    "params": {"naps": self.naps, "seconds": self.seconds},
                    "objectives": {"score": "max"},
                    "space": {"params.x": {"uniform": [0, 1]}},
                    "trials": self.trials,
                    "pruner": self.pruner,
                }
            )
            master = measure(lambda: self._start(project), patience=240)
            records = finished_records(project, self.trials)
        naps = sorted((nap["began"], nap["runner"]) for r in records for nap in r.history)
        if len(naps) != self.trials * self.naps:
            raise Unmeasurable(f"{len(naps)} of {self.trials * self.naps} reports were recorded")
        return Night(
            sleepers=self,
            master=master,
            naps=[began for began, _ in naps],
            first_naps=sorted({runner: began for began, runner in reversed(naps)}.values()),
            last_trial=max(record.history[0]["began"] for record in records),
        )

    def _start(self, project: Project) -> Command:
        if not self.workers:
            return project.start_run(cpus=self.slots)
        master = project.start_master()
        for _ in range(self.workers):
            project.start_worker(cpus=self.slots // self.workers)
        return master


@dataclass(frozen=True, kw_only=True)
class Night:
    """A run of sleepers. Times are those at which something began, in rising order."""

    sleepers: Sleepers
    master: Cost
    naps: list[float]
    first_naps: list[float]
    """One for each runner process, and so for each slot."""
    last_trial: float

    def busy_share(self, start: float, end: float) -> float:
        length = self.sleepers.seconds
        slept = sum(max(0, min(began + length, end) - max(began, start)) for began in self.naps)
        return slept / (self.sleepers.slots * (end - start))

    def overall_share(self) -> float:
        return self.busy_share(self.naps[0], self.naps[-1] + self.sleepers.seconds)

    def full_window(self) -> tuple[float, float]:
        """From the last slot's first nap to the last trial's: all are up, and work is waiting."""
        slots = self.sleepers.slots
        if len(self.first_naps) != slots or self.first_naps[-1] >= self.last_trial:
            raise Unmeasurable(
                f"{len(self.first_naps)} runners served {slots} slots, or the last came too late"
            )
        return self.first_naps[-1], self.last_trial

    def reports_per_cpu_second(self) -> float:
        """From the last slot's first nap on, so that starting slots is left out."""
        start, end = self.first_naps[-1], self.naps[-1]
        if not (used := self.master.cpu_between(start, end)):
            raise Unmeasurable("the master used too little CPU time to be read")
        return sum(start <= began + self.sleepers.seconds <= end for began in self.naps) / used


def bookkeeping(setup: Setup) -> Findings:
    sleepers = Sleepers(trials=32 if setup.quick else 1000, naps=1, seconds=1, slots=16)
    title = f"{sleepers.trials:,} one-second trials on {sleepers.slots} slots"
    figures, name = Figures(title, "{:.1%}"), "busy from the first start to the last end"
    for _ in range(setup.runs):
        figures.add(name, sleepers.run().overall_share())
    busy = median(figures[name])
    return figures.table(), [Target(f"{title}: busy", busy, "at least", 0.97, "{:.1%}")]


def cluster(setup: Setup) -> Findings:
    slots, workers, rounds = (8, 2, 2) if setup.quick else (256, 16, 5)
    sleepers = Sleepers(trials=rounds * slots, naps=5, seconds=1, slots=slots, workers=workers)
    title = f"{slots} slots on {workers} workers, five-second trials that report once a second"
    figures = Figures(title, "{:.1f}")
    name = "busy from the start of the last slot's first trial to that of the last trial, %"
    for _ in range(setup.runs):
        night = sleepers.run()
        start, end = night.full_window()
        figures.add(name, 100 * night.busy_share(start, end))
        figures.add("length of that window, s", end - start)
        load = night.master.cpu_between(start, end) / (end - start)
        figures.add("the master's CPU use in it, % of a core", 100 * load)
        figures.add("busy from the first start to the last end, %", 100 * night.overall_share())
    what = f"{slots} slots on {workers} workers: busy once all are up, while trials wait"
    return figures.table(), [Target(what, median(figures[name]), "at least", 95, "{:.1f}%")]


def saturation(setup: Setup) -> Findings:
    """The rates at which the master's process would use one whole core, from its CPU time."""
    slots, naps, trials = (8, 12, 600) if setup.quick else (128, 20, 3000)
    paced = {"trials": slots, "naps": naps, "seconds": _REPORT_SECONDS, "slots": slots}
    loads = {
        "plain reports a second": Sleepers(**paced, workers=2),
        "reports a second that wait for ASHA": Sleepers(**paced, workers=2, pruner="asha"),
        "trials a second, of one report each": Sleepers(
            trials=trials, naps=1, seconds=0, slots=4, workers=1
        ),
    }
    figures = Figures("the master saturates at", "{:,.0f}")
    for _ in range(setup.runs):
        rates = [sleepers.run().reports_per_cpu_second() for sleepers in loads.values()]
        for name, rate in zip(loads, rates, strict=True):
            figures.add(name, rate)
        plain, judged, of_trials = rates
        for pruner, rate in (("no pruner", plain), ("ASHA", judged)):
            name = f"slots with one-minute trials that report once a second, {pruner}"
            figures.add(name, 1 / (1 / rate + 1 / (60 * of_trials)))
    return figures.table(), []
