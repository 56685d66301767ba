"""A search of dasktrain's own `core` on a table of curves, with no cluster and no disk."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.search_quality.clock import Training
from benchmarks.search_quality.curves import CurveTable, Lookup
from dasktrain.core.slots import Gang, NodeState, ResourceRequest, Slot
from dasktrain.core.state import events
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import ending_of
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.document import Document
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.planning.auto import settled

_STEP = "search"
_NOW = 0.0
"""A fixed time, since no decision of a search without a `time_budget` depends on it."""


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
                "trainer": {"epochs": table.epochs},
            }
        section = "params" if as_function else "model"
        self._keys = [f"{section}.x{index}" for index in range(table.dimensions)]
        space = {key: {"uniform": [0, 1]} for key in self._keys}
        self._decisions = open_search(seed, space=space, **work, **keys)
        self._lookup = Lookup(table)
        self._trainings: dict[int, Training] = {}
        self._slot = any_slot()

    def start(self) -> Training | None:
        trial = self._decisions.next_trial(None, _NOW)
        if trial is None:
            self._check_ending()
            return None
        self._decisions.start(trial, self._slot, _NOW)
        if trial.number not in self._trainings:
            curve = self._lookup.curve([trial.plan.hps[key] for key in self._keys])
            self._trainings[trial.number] = Training(trial.number, curve)
        return self._trainings[trial.number]

    def report(self, training: Training) -> bool:
        decisions = self._decisions
        trial = decisions.state.trials[training.number]
        is_last = training.is_complete and trial.work.marks_last_report
        decisions.report(trial, training.epoch, {"val_loss": training.loss}, is_last, _NOW)
        if trial.pruned_by:
            decisions.end(trial, ending_of(decisions.plan, trial, Outcome(), _NOW))
        elif training.is_complete:
            best = min(filter(math.isfinite, training.curve), default=math.nan)
            outcome = Outcome(performance={"val_loss": best})
            decisions.end(trial, ending_of(decisions.plan, trial, outcome, _NOW))
        elif trial.until and training.epoch >= trial.until:
            decisions.pause(trial, _NOW)
        else:
            return True
        return False

    def _check_ending(self) -> None:
        if not self._decisions.state.running:
            ending = self._decisions.conclude(_NOW)
            if ending is None or ending.status != "finished":
                raise RuntimeError(f"the search has no trial to run, and did not finish: {ending}")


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


def any_slot() -> Slot:
    """A stand-in for every slot, since the decisions only record a slot's name and host."""
    request = ResourceRequest(1, 0)
    gang = Gang(_STEP, request, 0, late_at=math.inf, queued_at=math.inf, fresh_process=False)
    return Slot("slot", gang, NodeState("node", Offer("host", 1, ())), gpu_ids=())
