"""dasktrain beside its peers: the same trials on two slots, from a process's start to its exit."""

import statistics
from collections.abc import Sequence

from benchmarks.bench import Setup
from benchmarks.contestants import NAMES, Lap, Work, run_lap
from benchmarks.tables import progress, spread, table

_PEERS = ("pool", "optuna", "ray", "function")


class Race:
    def __init__(self, work: Work, setup: Setup, entrants: Sequence[str] = _PEERS) -> None:
        """The last of the `entrants` is the one that the others are compared with."""
        self._work, self._ours = work, entrants[-1]
        self._laps: dict[str, list[Lap]] = {who: [] for who in entrants if who in setup.contestants}
        # Contestants alternate, so that a slow period of the machine affects all of them.
        for _ in range(setup.runs):
            for who, laps in self._laps.items():
                laps.append(lap := run_lap(who, work))
                progress(f"{work.title}, {NAMES[who]}: {lap.cost.seconds:.2f} s")

    def _seconds(self, who: str) -> list[float]:
        return [lap.cost.seconds for lap in self._laps[who]]

    def _score(self, who: str) -> float:
        return statistics.median(lap.score for lap in self._laps[who])

    def _ratio(self, who: str, other: str) -> float | None:
        if not {who, other} <= self._laps.keys():
            return None
        return statistics.median(self._seconds(who)) / statistics.median(self._seconds(other))

    def table(self) -> str:
        ours = self._ours
        heading = [self._work.title, "seconds", f"time / ({NAMES[ours]})"]
        rows = []
        for who in self._laps:
            ratio = self._ratio(who, ours)
            row = [NAMES[who], spread(self._seconds(who)), "" if ratio is None else f"{ratio:.2f}"]
            rows.append([*row, f"{self._score(who):.4f}"] if self._work.is_digits else row)
        return table([*heading, "mean accuracy"] if self._work.is_digits else heading, rows)


def startup(setup: Setup) -> str:
    race = Race(Work(is_digits=False, trials=2), setup)
    return race.table()


def empty(setup: Setup) -> str:
    race = Race(Work(is_digits=False, trials=4 if setup.quick else 1000), setup)
    return race.table()


def digits(setup: Setup) -> str:
    race = Race(Work(is_digits=True, trials=2 if setup.quick else 32), setup, (*_PEERS, "trainer"))
    return race.table()
