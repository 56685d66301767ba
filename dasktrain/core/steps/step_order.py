"""Which steps of a run may begin, as the steps that they wait for finish or fail."""

from __future__ import annotations

from collections.abc import Mapping

from dasktrain.spec.planning.plan import StepPlan


class StepOrder:
    """Hands out each step once, when the steps that it waits for have finished.

    Steps that an earlier master finished are handed out too: an update may have changed their
    parents.
    """

    def __init__(self, plans: Mapping[str, StepPlan]) -> None:
        self.not_begun = dict(plans)
        self.failures: dict[str, str] = {}
        """The message of each step that has failed. The steps that wait for one never begin."""
        self._finished: set[str] = set()

    def begin_ready(self) -> list[StepPlan]:
        """The steps that have nothing left to wait for, each once, in the pipeline's order."""
        ready = [n for n, plan in self.not_begun.items() if self._finished >= set(plan.waits_for)]
        return [self.not_begun.pop(name) for name in ready]

    def note_end(self, name: str, failure: str | None) -> None:
        if failure is None:
            self._finished.add(name)
        else:
            self.failures[name] = failure
