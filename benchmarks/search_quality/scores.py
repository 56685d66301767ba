"""Each method's score on a table of curves, and a file that saves repeating a search."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.search_quality.clock import Tuner, replay
from benchmarks.search_quality.curves import CurveTable


class Score(NamedTuple):
    regret: float
    ticks: int
    """How long the search took, in epochs of one slot."""


@dataclass(frozen=True)
class Method:
    name: str
    tuner: Callable[[CurveTable, int, int], Tuner]
    """The tuner's factory, which takes the table, a seed and the budget of epochs."""
    keeps_budget: bool = False
    """Whether the method plans for its budget and ends by itself. Any other is cut off."""
    is_aside: bool = False
    """Whether the method is secondary, and so runs on one slot and skips the longest budget."""
    is_slow: bool = False
    """Whether the method gets only half of the seeds, and only the shortest budget."""


class Scores:
    """Replays a search when its score is first asked for. With a `file`, scores are kept there."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        lines = file.read_text().splitlines() if file and file.exists() else []
        self._known = {key: Score(*score) for key, score in map(json.loads, lines)}

    def of(
        self, method: Method, table: CurveTable, slots: int, seed: int, budgets: Sequence[int]
    ) -> dict[int, Score]:
        keys = {b: f"{method.name}/{table.name}/{slots}/{seed}/{b}" for b in budgets}
        # The tasks share their settings, so with one seed they would share their luck too.
        own_seed = zlib.crc32(f"{table.name} {seed}".encode()) // 2
        while missing := [budget for budget, key in keys.items() if key not in self._known]:
            longest = max(missing)
            tuner = method.tuner(table, own_seed, longest)
            if method.keeps_budget:
                replayed, missing = replay(tuner, slots), [longest]
            else:  # without a budget, a shorter search is the beginning of a longer one
                replayed = replay(tuner, slots, longest)
            for budget in missing:
                last = min(budget, len(replayed.ticks)) - 1
                regret = table.regret(replayed.best_losses[last])
                self._keep(keys[budget], Score(regret, replayed.ticks[last]))
        return {budget: self._known[key] for budget, key in keys.items()}

    def _keep(self, key: str, score: Score) -> None:
        self._known[key] = score
        if self._file:
            with self._file.open("a") as file:
                print(json.dumps([key, score]), file=file)
