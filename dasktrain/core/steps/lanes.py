"""The order of a train or evaluate step's trials. `units` with the same `lane` run one by one."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan


class Lanes:
    """Runs the trials that share a `lane` key in order, and on one slot while that slot is open."""

    def __init__(self, plan: StepPlan, state: StepState) -> None:
        self._state = state
        self._by_unit = {u.name: u.lane for u in plan.step.units or () if u.lane is not None}
        self._slots: dict[str | int, str] = {}
        """The slot that each lane has begun on."""

    def width(self) -> int:
        """How many of the unfinished trials could run at once."""
        waiting, running = self._state.waiting, self._state.running
        if not self._by_unit:
            return len(waiting) + len(running)
        trials = itertools.chain(waiting.values(), running.values())
        return len({self._by_unit.get(trial.plan.unit or "", trial) for trial in trials})

    def next_trial(self, slot: str | None, passed: Collection[TrialState]) -> TrialState | None:
        """The next trial for `slot`. `passed` trials need a larger slot, and block their lanes."""
        waiting = self._state.waiting
        if not self._by_unit:
            # A trial that has lost an attempt is the last in `waiting`, but runs before new ones.
            last = next(reversed(waiting.values()), None)
            first = [last] if last and last.attempts else []
            return next(
                (t for t in itertools.chain(first, waiting.values()) if t not in passed), None
            )
        busy = {self._lane_of(trial) for trial in self._state.running.values()}
        held_up = {self._lane_of(trial) for trial in passed} - {None}
        unbound = None
        for _, trial in sorted(waiting.items()):
            lane = self._lane_of(trial)
            if trial in passed or lane in held_up:
                continue
            if lane is None or lane not in self._slots:
                unbound = unbound or trial
            elif lane not in busy and self._slots[lane] == slot:
                return trial
        return unbound

    def note_start(self, trial: TrialState, slot: str) -> None:
        if (lane := self._lane_of(trial)) is not None:
            self._slots[lane] = slot

    def note_closed(self, slot: str) -> None:
        self._slots = {lane: name for lane, name in self._slots.items() if name != slot}

    def _lane_of(self, trial: TrialState) -> str | int | None:
        return self._by_unit.get(trial.plan.unit or "")
