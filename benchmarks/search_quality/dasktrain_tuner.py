"""A search of dasktrain's own `core` on a table of curves, with no cluster and no disk."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchmarks.search_quality.clock import Training
from benchmarks.search_quality.curves import CurveTable, Lookup
from dasktrain.core.slots import Gang, NodeState, ResourceRequest, Slot
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import ending_of
from dasktrain.protocol.attempt_types import Outcome, Position
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.document import Document
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.planning.auto import settled

_STEP = "search"
_NOW = 0.0
TICK_SECONDS = 10


class DasktrainTuner:
    """Does for `StepDecisions` what the master and its nodes do in a run.

    A trainer's desc states how long a trial is. A function's does not, so the search must learn it.
    """

    def __init__(
        self, table: CurveTable, seed: int, *, as_function: bool = False, **keys: Any
    ) -> None:
        work: dict[str, Any] = {"function": "curves:train", "score": "best"}
        if not as_function:
            work = {
                "model": "curves:Net",
                "data": "curves:load",
                "trainer": {"epochs": table.reports},
            }
        section = "params" if as_function else "model"
        self._keys = [f"{section}.x{index}" for index in range(table.dimensions)]
        space = {key: {"uniform": [0, 1]} for key in self._keys}
        self.decisions = open_search(seed, space=space, **work, **keys)
        self._lookup = Lookup(table)
        self._trainings: dict[int, Training] = {}

    def learn(self, name: str, results: Iterable[tuple[Iterable[float], float]]) -> None:
        """Copy in the points and scores of an earlier search, which `learn_from` names."""
        named = [(dict(zip(self._keys, map(float, x), strict=True)), cost) for x, cost in results]
        self.decisions.state.apply(events.EarlierRunCopied(name=name, results=named))

    def start(self, slot: int, tick: int) -> Training | None:
        trial = self.decisions.next_trial(None, now := tick * TICK_SECONDS)
        if trial is None:
            return None
        self.decisions.start(trial, any_slot(f"slot {slot}"), now)
        if trial.number not in self._trainings:
            row = self._lookup.row([trial.plan.hps[key] for key in self._keys])
            self._trainings[trial.number] = Training(trial.number, row)
        training = self._trainings[trial.number]
        training.epoch = trial.epoch  # 0 if its checkpoint has been dropped
        return training

    def report(self, training: Training, tick: int) -> bool:
        decisions, now = self.decisions, tick * TICK_SECONDS
        trial = decisions.state.trials[training.number]
        if trial.status != "running":
            training.epoch = 0
            return False
        is_last = training.is_complete and trial.work.marks_last_report
        decisions.report(trial, training.epoch, {"val_loss": training.loss}, is_last, now)
        if decisions.asks_at_rungs and not training.is_complete:
            decisions.at_rung(trial, now)
        if trial.pruned_by:
            training.epoch = 0
            decisions.end(trial, ending_of(decisions.plan, trial, Outcome(), now))
        elif training.is_complete:
            outcome = Outcome(performance={"val_loss": training.row.score})
            decisions.end(trial, ending_of(decisions.plan, trial, outcome, now))
        elif trial.until and training.epoch >= trial.until:
            decisions.checkpoint(trial, Checkpoint("saved", Position(training.epoch), {}))
            decisions.pause(trial, now)
        else:
            return True
        return False

    def demand(self, tick: int) -> float:
        if self.decisions.conclude(now := tick * TICK_SECONDS):
            return 0
        demand = self.decisions.demand(now)
        return math.inf if demand is None else max(demand, 1)


def open_search(seed: int, **keys: Any) -> StepDecisions:
    """The decisions of a new run, whose one step is a search with these keys."""
    step = {"name": _STEP, "type": "search", "objectives": {"val_loss": "min"}, **keys}
    source = Document("pipeline", {"name": "replay", "seed": seed, "steps": [step]})
    stored = events.PipelineStored(
        time=_NOW,
        revision=1,
        pipeline=resolve_pipeline(source, "replay"),
        project="project",
        snapshot="none",
        sources={},
        files={},
        folders={},
    )
    plans = Inputs(stored).plans
    validate_plans(plans, source)
    pipeline, choices = settled(stored.pipeline, plans)
    run = RunState.beginning(dataclasses.replace(stored, pipeline=pipeline, settled=choices))
    return StepDecisions(run, _STEP, run.steps[_STEP].apply, _refuse_import, _NOW)


def run_at_once(search: StepDecisions, loss_of: Callable[[Mapping[str, float]], float]) -> float:
    """Run the next trial of a function that reports no curve, and return its loss."""
    trial = search.next_trial(None, _NOW)
    assert trial is not None
    search.start(trial, any_slot(), _NOW)
    loss = loss_of(trial.plan.desc["params"])
    search.end(trial, ending_of(search.plan, trial, Outcome(performance={"val_loss": loss}), _NOW))
    return loss


def _refuse_import(name: str) -> Any:
    raise LookupError(f"a replay has no project to import {name} from")


def any_slot(name: str = "slot") -> Slot:
    """A stand-in for a slot, since the decisions only record a slot's name and host."""
    request = ResourceRequest(1, 0)
    gang = Gang(_STEP, request, 0, late_at=math.inf, queued_at=math.inf, fresh_process=False)
    return Slot(name, gang, NodeState("node", Offer("host", 1, ())), gpu_ids=())
