"""Simulated slots on a clock. A tick is the time of one report, and a start takes a few ticks."""

import math
from dataclasses import dataclass
from typing import Protocol

from benchmarks.search_quality.curves import Row


@dataclass
class Training:
    """A trial, as its slot sees it."""

    number: int
    row: Row
    epoch: int = 0

    @property
    def loss(self) -> float:
        return self.row.curve[self.epoch - 1]

    @property
    def is_complete(self) -> bool:
        return self.epoch == len(self.row.curve)


class Tuner(Protocol):
    def start(self, slot: int, tick: int) -> Training | None:
        """What a free slot should train, if anything."""

    def report(self, training: Training, tick: int) -> bool:
        """Record an epoch, and say whether the trial keeps its slot."""

    def demand(self, tick: int) -> float:
        """How many slots the search holds on to. With 0 it is over."""


@dataclass
class Replayed:
    kept: list[tuple[int, float]]
    """The tick of each change of the best finished trial by its score, and that trial's regret."""
    ticks: int = 0
    starts: int = 0
    busy: int = 0
    """The ticks of all slots in which they started or trained a trial."""
    given_up: int = 0

    def regret_at(self, tick: float) -> float | None:
        return next((regret for at, regret in reversed(self.kept) if at <= tick), None)


def replay(tuner: Tuner, slots: int, start: int, most_ticks: float = math.inf) -> Replayed:
    """Run until the tuner is done, or is cut off at `most_ticks`. A start takes `start` ticks."""
    done, best = Replayed([]), math.inf
    busy: dict[int, tuple[Training, int]] = {}

    def fill(slot: int) -> None:
        if training := tuner.start(slot, done.ticks):
            busy[slot] = training, done.ticks + start
            done.starts += 1

    while done.ticks < most_ticks:
        for slot in (slot for slot in range(slots) if slot not in busy):
            fill(slot)
        if not (demand := tuner.demand(done.ticks)):
            break
        done.busy += len(busy)
        done.given_up += int(max(0, slots - max(demand, len(busy))))
        done.ticks += 1
        for slot, (training, ready) in list(busy.items()):
            if done.ticks <= ready:
                continue
            training.epoch += 1
            if not tuner.report(training, done.ticks):
                if training.is_complete and training.row.score < best:
                    best = training.row.score
                    done.kept.append((done.ticks, training.row.regret))
                del busy[slot]
                fill(slot)
    return done
