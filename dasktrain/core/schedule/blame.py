"""Telling faulty nodes from faulty trials.

A node that cannot run a step fails its trials at once, so it would take nearly all of them. A trial
that fails on a suspect node is therefore retried on another, to see which is at fault.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection

from dasktrain.core.slots import NodeState
from dasktrain.core.state.trial_state import TrialState

ERRORS_IN_A_ROW = 3
"""Errors in a row that make a node suspect. One is enough until a trial has reported there."""
CONVICTIONS = 2
"""A node is ruled out once this many trials have failed only there. A single one may be flaky."""


class Blame:
    """One step's record of which nodes have run its trials, and on which they have failed."""

    def __init__(self) -> None:
        self.has_worked: set[NodeState] = set()
        self._errors: Counter[NodeState] = Counter()
        self._convictions: Counter[NodeState] = Counter()
        self._retried: dict[TrialState, dict[NodeState, str]] = defaultdict(dict)
        """The trials that are being retried elsewhere, each with its error on each node so far."""

    def is_suspect(self, node: NodeState) -> bool:
        return self._errors[node] >= (ERRORS_IN_A_ROW if node in self.has_worked else 1)

    def note_error(self, node: NodeState, trial: TrialState, cause: str, *, can_move: bool) -> bool:
        """Count an error. Returns True if the trial is to be retried on another node."""
        is_confirmed = trial in self._retried and node in self.has_worked
        if is_confirmed and not self.is_suspect(node):
            self._errors -= Counter(self._retried.pop(trial).keys())
            return False
        self._errors[node] += 1
        if can_move and self.is_suspect(node):
            self._retried[trial][node] = cause
            return True
        self._retried.pop(trial, None)
        return False

    def note_success(self, node: NodeState, trial: TrialState) -> dict[NodeState, str]:
        """Count a success. Returns the nodes that it proves faulty, with the error on each."""
        self.has_worked.add(node)
        errors = self._retried.pop(trial, {})
        self._convictions.update(errors.keys())
        del self._errors[node], self._convictions[node]
        return {each: why for each, why in errors.items() if self._convictions[each] >= CONVICTIONS}

    def suspended(self) -> Collection[NodeState]:
        """The suspect nodes on which a trial has failed whose retry elsewhere is still pending."""
        for trial in [trial for trial in self._retried if trial.has_ended]:
            del self._retried[trial]
        return set(filter(self.is_suspect, (n for nodes in self._retried.values() for n in nodes)))
