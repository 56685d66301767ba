"""Repeating the analyses of a growing step only as often as a small share of a core allows."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from dasktrain.core.state.run_state import RunState
from dasktrain.results.report.contents import Analyses
from dasktrain.results.report.importance import Evidence, Importance, evidence_of
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.threads import in_daemon_thread

_SHARE_OF_A_CORE = 0.02
_LEAST_SECONDS = 3
"""The pause between two estimates of importance, which one more trial hardly changes."""


@dataclass
class _Paced:
    value: Any = None
    version: int = -1
    phase: tuple[int, int, str] | None = None
    due: float = 0.0
    pending: asyncio.Future[list[Importance]] | None = None

    def begins(self, run: RunState, name: str) -> bool:
        """Whether to compute the value now. A new phase, such as the step's end, does not wait."""
        step = run.steps[name]
        phase = run.revision, step.revision, step.status
        if phase == self.phase and (step.version == self.version or time.monotonic() < self.due):
            return False
        self.phase, self.version = phase, step.version
        return True

    def rest(self, cpu_seconds: float, at_least: float = 0) -> None:
        self.due = time.monotonic() + max(at_least, cpu_seconds / _SHARE_OF_A_CORE)


class PacedAnalyses(Analyses):
    def __init__(self) -> None:
        self._standings: dict[str, _Paced] = defaultdict(_Paced)
        self._importances: dict[str, _Paced] = defaultdict(lambda: _Paced([]))

    def standings(self, run: RunState, plan: StepPlan) -> dict[str, Any]:
        paced, began = self._standings[plan.name], time.thread_time()
        if paced.begins(run, plan.name):
            paced.value = super().standings(run, plan)
            paced.rest(time.thread_time() - began)
        return dict(paced.value)

    def importances(self, run: RunState, plan: StepPlan) -> list[Importance]:
        """The last estimate. The next is made in a thread, so that it holds up no update."""
        paced = self._importances[plan.name]

        def estimate(evidence: list[Evidence]) -> list[Importance]:
            began = time.thread_time()
            found = [each.importance() for each in evidence]
            paced.rest(time.thread_time() - began, _LEAST_SECONDS)
            return found

        if paced.pending and paced.pending.done():
            pending, paced.pending = paced.pending, None
            paced.value = pending.result()
        if paced.phase and paced.phase[0] != run.revision:
            paced.value = []  # an update may have changed the objectives
        if not paced.pending and paced.begins(run, plan.name):
            evidence = evidence_of(plan, list(run.steps[plan.name].trials.values()))
            paced.pending = in_daemon_thread(lambda: estimate(evidence))
        return list(paced.value)
