"""Which ended trials of a step still need their weights and checkpoints."""

from __future__ import annotations

from collections.abc import Collection

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, entry_of, keep_rule
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.search.contest import Contest
from dasktrain.spec.planning.plan import StepPlan


class Retention:
    """Drops an ended trial's weights and checkpoint as soon as it is certain not to be kept.

    A failed trial keeps them, since a retry resumes from its checkpoint.
    """

    def __init__(self, run: RunState, state: StepState, emit: events.Emit) -> None:
        self._run, self._state, self._emit = run, state, emit
        keep = keep_rule(self._plan)
        self._contest = None if keep == "all" else Contest(keep)
        self._in_doubt: set[int] = set()
        """The ended trials that still hold files, and may yet drop out of the kept ones."""
        self._version = state.version
        for trial in [trial for trial in state.trials.values() if trial.has_ended]:
            self.note_end(trial)

    @property
    def _plan(self) -> StepPlan:
        return self._run.inputs.plans[self._state.name]

    def note_end(self, trial: TrialState) -> None:
        self._forget_reopened()
        if not trial.holds_files:
            return
        entry = entry_of(self._plan, trial)
        if entry is None:
            if not trial.may_run_again:
                self._drop([trial.number])
        elif self._contest:
            self._in_doubt.add(trial.number)
            self._drop(self._contest.add(entry))

    def drop_all_but(self, kept: Collection[int]) -> None:
        self._drop(sorted(self._in_doubt.difference(kept)))

    def _forget_reopened(self) -> None:
        """Stop ranking the trials that train again: they have no result, and need checkpoints."""
        for trial in self._state.changed_since(self._version):
            if not trial.has_ended:
                self._forget(trial.number)
        self._version = self._state.version

    def _forget(self, number: int) -> None:
        if self._contest and number in self._in_doubt:
            self._in_doubt.remove(number)
            self._contest.withdraw(number)

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            self._forget(number)
            self._emit(events.WeightsDropped(number=number))
