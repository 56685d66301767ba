"""Simulated slots on a clock: at each tick, every busy slot trains its trial for one epoch."""

import math
from dataclasses import dataclass
from typing import Protocol


@dataclass
class Training:
    """A trial, as its slot sees it."""

    number: int
    curve: list[float]
    epoch: int = 0

    @property
    def loss(self) -> float:
        return self.curve[self.epoch - 1]

    @property
    def is_complete(self) -> bool:
        return self.epoch == len(self.curve)


class Tuner(Protocol):
    def start(self) -> Training | None:
        """What a free slot should train, if anything."""

    def report(self, training: Training) -> bool:
        """Record an epoch, and say whether the trial keeps its slot."""


@dataclass(frozen=True)
class Replayed:
    best_losses: list[float]
    """The best loss seen, after each epoch of the search."""
    ticks: list[int]
    """The time at which each of those epochs ended."""


def replay(tuner: Tuner, slots: int, most_epochs: float = math.inf) -> Replayed:
    """Run until the tuner has nothing more to train, or is cut off at `most_epochs`."""
    replayed, best, tick = Replayed([], []), math.inf, 0
    busy: list[Training] = []
    while True:
        while len(busy) < slots and (training := tuner.start()):
            busy.append(training)
        if not busy:
            return replayed
        tick += 1
        for training in list(busy):
            training.epoch += 1
            if math.isfinite(training.loss):
                best = min(best, training.loss)
            replayed.best_losses.append(best)
            replayed.ticks.append(tick)
            if not tuner.report(training):
                busy.remove(training)
            if len(replayed.ticks) >= most_epochs:
                return replayed
