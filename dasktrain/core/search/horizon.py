"""The trials of a search that pauses, as a choice may see them: up to some turn, the horizon."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dasktrain.core.search.epochs import epochs_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.standings import Standings
from dasktrain.search.view import SearchTrial


class Horizon:
    """A trial is *at rest* if all its turns are seen to be over. Totals count only those."""

    def __init__(
        self,
        step: StepState,
        shown: Callable[[TrialState], SearchTrial],
        is_at_target: Callable[[TrialState], bool],
    ) -> None:
        self._step, self._shown, self._is_at_target = step, shown, is_at_target
        self._version = 0
        self._unsettled: dict[int, TrialState] = {}
        """By index, the trials that may look different from the next horizon."""
        self._spent: dict[int, float] = {}
        """In the order of the indexes, on which the rounding of their sum depends."""
        self._lengths: dict[int, int] = {}
        self.trials: Standings[SearchTrial] = Standings()
        self.heading_for: dict[int, int | None] = {}
        """For each trial that is not at rest, the epoch at which it will pause."""
        self.at_target: set[int] = set()

    def move_to(self, position: int, *, lowest: int) -> None:
        """Turns from `position` on are taken to be under way, even if they are over.

        No later call may ask for a position below `lowest`.
        """
        for trial in self._step.changed_since(self._version):
            assert trial.plan.index is not None
            self._unsettled[trial.plan.index] = trial
        self._version, self.heading_for = self._step.version, {}
        for index, live in sorted(self._unsettled.items()):
            trial = live.earlier_result or live
            self._show(index, trial, position)
            if index not in self.heading_for and all(t.position < lowest for t in trial.turns):
                del self._unsettled[index]

    @property
    def longest(self) -> int:
        """The epochs of the longest finished trial, or 0."""
        return max(self._lengths.values(), default=0)

    def spent(self, length: int | None) -> float:
        """The epochs that are taken or promised, if a whole trial has `length`."""
        promised = (
            max(until or length or 0, next(reversed(list(self.trials[index].curve)), 1))
            for index, until in self.heading_for.items()
        )
        return sum(self._spent.values()) + sum(promised)

    def _show(self, index: int, trial: TrialState, position: int) -> None:
        unseen = [turn for turn in trial.turns if turn.position >= position]
        if trial.status in ("unstarted", "running"):
            unseen = unseen or list(trial.turns[-1:])
        shown = self._shown(trial)
        if unseen:
            before = unseen[0].before
            shown = dataclasses.replace(shown, status="running", performance={}, curve=before)
            self.heading_for[index] = unseen[-1].until
        self.trials.put(shown)
        fills_a_gap = index not in self._spent and index < next(reversed(self._spent), 0)
        self._spent[index] = 0 if unseen else epochs_of(trial)
        if fills_a_gap:
            self._spent = dict(sorted(self._spent.items()))
        self._lengths.pop(index, None)
        self.at_target.discard(index)
        if shown.status == "finished":
            self._lengths[index] = trial.epoch or 1
            if self._is_at_target(trial):
                self.at_target.add(index)
