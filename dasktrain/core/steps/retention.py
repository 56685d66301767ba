"""Which ended trials of a step still need their weights and checkpoints.

With several objectives the current ranking is not final, since a new result can push a
better-ranked entry to a later Pareto front. Only entries that dominate another stay ahead of it.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Literal

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, entry_of, keep_rule
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.search.ranking import Entry, dominates

_COSTS = attrgetter("costs")


class Retention:
    """Drops an ended trial's weights and checkpoint as soon as it is certain not to be kept.

    A failed trial keeps them, since a retry resumes from its checkpoint.
    """

    def __init__(self, run: RunState, state: StepState, emit: events.Emit) -> None:
        self._run, self._state, self._emit = run, state, emit
        keep = keep_rule(run.inputs.plans[state.name])
        self._contest = None if keep == "all" else Contest(keep)
        """The results that may yet be among the best `keep`; `None` under `keep: all`."""
        self._version = state.version
        for trial in [trial for trial in state.trials.values() if trial.has_ended]:
            self.note_end(trial)

    def note_end(self, trial: TrialState) -> None:
        # Stop ranking the trials that train again: they have no result, and need checkpoints.
        for changed in self._state.changed_since(self._version):
            if self._contest and not changed.has_ended:
                self._contest.withdraw(changed.number)
        self._version = self._state.version
        if not trial.holds_files:
            return
        entry = entry_of(self._run.inputs.plans[self._state.name], trial)
        if entry is None and not trial.may_run_again:
            self._drop([trial.number])
        elif entry and self._contest:
            self._drop(self._contest.add(entry))

    def drop_all_but(self, kept: Collection[int]) -> None:
        if self._contest:
            self._drop(sorted(self._contest.entries.keys() - kept))

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            if self._contest:
                self._contest.withdraw(number)
            self._emit(events.WeightsDropped(number=number))


class Contest:
    """The results that may yet be kept. A new result is compared only with these."""

    def __init__(self, keep: int | Literal["front"]) -> None:
        self._keep = keep
        self.entries: dict[int, Entry] = {}
        self._layers: list[_Layer] = []
        """With several objectives, the entries in groups of which none dominates another."""

    def add(self, entry: Entry) -> list[int]:
        """Add a result, remove those that can no longer be kept, and return their numbers."""
        self.withdraw(entry.number)
        self.entries[entry.number] = entry
        if len(entry.costs) < 2:
            lost = self.entries.keys() - ranking.kept(list(self.entries.values()), self._keep)
        elif self._is_hopeless(entry):
            lost = {entry.number}  # whatever this entry dominates has already been removed
        else:
            beaten = [other for layer in self._layers for other in layer.behind(entry)]
            self._place(entry)
            lost = {other.number for other in beaten if self._is_hopeless(other)}
        for number in lost:
            self.withdraw(number)
        return sorted(lost)

    def withdraw(self, number: int) -> None:
        """Forget the entry with this number, if there is one."""
        if entry := self.entries.pop(number, None):
            for layer in self._layers:
                layer.discard(entry)
            self._layers = [layer for layer in self._layers if layer.entries]

    def _place(self, entry: Entry) -> None:
        for layer in self._layers:
            if not any(layer.ahead(entry)) and not any(layer.behind(entry)):
                bisect.insort(layer.entries, entry)
                return
        self._layers.append(_Layer(entry))

    def _is_hopeless(self, entry: Entry) -> bool:
        points = set()
        for layer in self._layers:
            for other in layer.ahead(entry):
                points.add(other.point)
                if other.point == entry.point or self._keep in ("front", len(points)):
                    return True
        return False


class _Layer:
    """Sorted entries, of which none dominates another.

    With two objectives the second cost falls as the first rises. The entries that dominate a given
    one therefore lie just before its position, and those that it dominates just after.
    """

    def __init__(self, first: Entry) -> None:
        self.entries = [first]

    def discard(self, entry: Entry) -> None:
        place = bisect.bisect_left(self.entries, entry)
        if self.entries[place : place + 1] == [entry]:
            del self.entries[place]

    def ahead(self, entry: Entry) -> Iterator[Entry]:
        """The entries that dominate `entry`."""
        end = bisect.bisect_left(self.entries, entry.costs, key=_COSTS)
        earlier = map(self.entries.__getitem__, reversed(range(end)))
        select = itertools.takewhile if len(entry.costs) == 2 else filter
        return select(lambda other: dominates(other, entry), earlier)

    def behind(self, entry: Entry) -> Iterator[Entry]:
        """The entries that `entry` dominates."""
        start = bisect.bisect_right(self.entries, entry.costs, key=_COSTS)
        later = map(self.entries.__getitem__, range(start, len(self.entries)))
        select = itertools.takewhile if len(entry.costs) == 2 else filter
        return select(lambda other: dominates(entry, other), later)
