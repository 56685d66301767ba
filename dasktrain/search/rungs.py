"""The rungs of a search that pauses its trials: who has reached each, and who waits there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dasktrain.search.view import SearchTrial

_AT_REST = ("paused", "pruned")


@dataclass(frozen=True, kw_only=True)
class Rung:
    """Nothing here changes when a paused trial that is not `waiting` is pruned."""

    epoch: int
    ranked: Sequence[SearchTrial]
    """The trials that have come this far, best first. Of two equal ones, the later loses."""
    waiting: Sequence[SearchTrial]
    """The best of those that are paused here and have not diverged, best first."""
    passed: int
    """How many trials have gone on from here."""

    def first_waiting(self, places: int) -> SearchTrial | None:
        """The best waiting trial, if it is among the first `places` of all that came here."""
        best = self.waiting[0] if self.waiting else None
        return best if any(trial is best for trial in self.ranked[:places]) else None


def rank_rungs(
    trials: Sequence[SearchTrial], epochs: Sequence[int], direction: str, most_waiting: int
) -> list[Rung]:
    """A rung for each of `epochs`. A trial rests at the highest one that it has reached."""
    sign = 1 if direction == "min" else -1
    rungs = []
    arrived = [trial for trial in trials if trial.curve]
    reached = {trial.number: epoch_of(trial) for trial in arrived}
    for epoch, above in zip(epochs, [*epochs[1:], math.inf], strict=True):
        ranked = sorted(arrived, key=lambda trial: _cost_at(trial, epoch, sign))
        resting = [t for t in ranked if t.status in _AT_REST and reached[t.number] < above]
        waiting = [
            t for t in resting if t.status == "paused" and math.isfinite(t.curve[reached[t.number]])
        ]
        passed = len(ranked) - len(resting)
        rungs.append(
            Rung(epoch=epoch, ranked=ranked, waiting=waiting[:most_waiting], passed=passed)
        )
        arrived = [trial for trial in arrived if reached[trial.number] >= above]
    return rungs


def epoch_of(trial: SearchTrial) -> int:
    return max(trial.curve) if trial.curve else 0


def _cost_at(trial: SearchTrial, rung: int, sign: int) -> float:
    """The best value up to the first report at or after the rung, so one bad epoch does no harm."""
    best = math.inf
    for epoch, value in trial.curve.items():
        is_finite = math.isfinite(value)
        if is_finite and sign * value < best:
            best = sign * value
        if epoch >= rung:
            return best if is_finite else math.inf
    return best
