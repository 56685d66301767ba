"""Which ended trials of a step still need their weights and checkpoints."""

from __future__ import annotations

from collections.abc import Collection

from dasktrain.core import events
from dasktrain.core.run_state import RunState, entry_of, keep_rule
from dasktrain.core.step_state import StepState
from dasktrain.core.trial_state import TrialState
from dasktrain.search import ranking
from dasktrain.spec.plan import StepPlan


def retries_failures(plan: StepPlan) -> bool:
    """Whether a failed trial fails its step. It is then retried on resume, from its checkpoint."""
    return plan.step.type != "search" and not plan.step.allow_failures


class Retention:
    """Drops an ended trial's weights and checkpoint as soon as it is certain not to be kept."""

    def __init__(self, run: RunState, state: StepState, emit: events.Emit) -> None:
        self._run, self._name, self._emit = run, state.name, emit
        self._in_doubt = {n: t for n, t in state.trials.items() if t.has_ended and t.holds_files}
        """The ended trials that hold files, and may yet lose them."""
        self._drop_needless()

    def note_end(self, trial: TrialState) -> None:
        if trial.holds_files:
            self._in_doubt[trial.number] = trial
            self._drop_needless()

    def drop_all_but(self, kept: Collection[int]) -> None:
        self._drop(sorted(self._in_doubt.keys() - kept))

    def _drop_needless(self) -> None:
        plan = self._run.inputs.plans[self._name]
        keep, entries, unranked = keep_rule(plan), [], []
        for number, trial in list(self._in_doubt.items()):
            entry = entry_of(plan, trial)
            if entry is None and not (trial.status == "error" and retries_failures(plan)):
                unranked.append(number)
            elif entry is None or keep == "all":
                del self._in_doubt[number]
            else:
                entries.append(entry)
        self._drop(unranked + ranking.hopeless(entries, keep))

    def _drop(self, numbers: list[int]) -> None:
        for number in numbers:
            del self._in_doubt[number]
            self._emit(events.WeightsDropped(number=number))
