"""dasktrain beside its peers: the same trials on two slots, from a process's start to its exit."""

import dataclasses
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.contestants import NAMES, TRAINERS, Lap, Work, run_lap
from benchmarks.tables import Findings, Target, progress, spread, table

# Without reuse Ray Tune starts a process for each trial, and 1,000 would take half an hour.
_MOST_WITHOUT_REUSE = 40
_PEERS = ("pool", "optuna", "ray-reuse", "ray-default", "function")


@dataclass(frozen=True, kw_only=True)
class Setup:
    runs: int
    quick: bool
    contestants: Sequence[str]


class Race:
    def __init__(self, work: Work, setup: Setup, entrants: Sequence[str] = _PEERS) -> None:
        """The last of the `entrants` is the one that the others are compared with."""
        self._work, self._ours = work, entrants[-1]
        self._laps: dict[str, list[Lap]] = {who: [] for who in entrants if who in setup.contestants}
        # In turns, so that a slow spell of the machine falls on all of them.
        for _ in range(setup.runs):
            for who, laps in self._laps.items():
                laps.append(lap := run_lap(who, self._work_of(who)))
                progress(f"{self._work_of(who).title}, {NAMES[who]}: {lap.cost.seconds:.2f} s")

    def _work_of(self, who: str) -> Work:
        if who == "ray-default" and self._work.trials > _MOST_WITHOUT_REUSE:
            return dataclasses.replace(self._work, trials=_MOST_WITHOUT_REUSE)
        return self._work

    def _seconds(self, who: str) -> list[float]:
        return [lap.cost.seconds for lap in self._laps[who]]

    def _score(self, who: str) -> float:
        return statistics.median(lap.score for lap in self._laps[who])

    def _ratio(self, who: str, other: str) -> float | None:
        if not {who, other} <= self._laps.keys() or self._work_of(who) != self._work_of(other):
            return None
        return statistics.median(self._seconds(who)) / statistics.median(self._seconds(other))

    def target(self, who: str, other: str, relation: str, bound: float) -> Target:
        what = f"{self._work.title}: time of ({NAMES[who]}) / ({NAMES[other]})"
        return Target(what, self._ratio(who, other), relation, bound)

    def accuracy_target(self) -> Target:
        """The trainer draws its own seeds, so its accuracy is the loop's only up to chance."""
        loops = [self._score(who) for who in self._laps if who not in TRAINERS]
        gap = max(loops) - self._score(self._ours) if loops and self._ours in self._laps else None
        what = f"{self._work.title}: accuracy of the usual loop less ({NAMES[self._ours]})"
        return Target(what, gap, "at most", 0.005, "{:.4f}")

    def table(self) -> str:
        ours = self._ours
        heading = [self._work.title, "seconds", f"time / ({NAMES[ours]})"]
        rows = []
        for who in self._laps:
            ratio, work = self._ratio(who, ours), self._work_of(who)
            name = NAMES[who] if work == self._work else f"{NAMES[who]} (only {work.title})"
            row = [name, spread(self._seconds(who)), "" if ratio is None else f"{ratio:.2f}"]
            rows.append([*row, f"{self._score(who):.4f}"] if work.is_digits else row)
        return table([*heading, "mean accuracy"] if self._work.is_digits else heading, rows)


def startup(setup: Setup) -> Findings:
    race = Race(Work(is_digits=False, trials=2), setup)
    return race.table(), [race.target("ray-reuse", "function", "at least", 5)]


def empty(setup: Setup) -> Findings:
    race = Race(Work(is_digits=False, trials=4 if setup.quick else 1000), setup)
    return race.table(), [
        race.target("ray-reuse", "function", "at least", 12),
        race.target("optuna", "function", "over", 1),
    ]


def digits(setup: Setup) -> Findings:
    race = Race(Work(is_digits=True, trials=2 if setup.quick else 32), setup, (*_PEERS, "trainer"))
    return race.table(), [
        race.target("pool", "trainer", "at least", 1.3),
        race.target("ray-reuse", "trainer", "at least", 2.2),
        race.accuracy_target(),
        race.target("function", "pool", "at most", 1.15),
    ]
