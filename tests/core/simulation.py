"""A master without a cluster or a disk: it plays trials in a seeded order, and can crash."""

import dataclasses
import itertools
import random
from pathlib import Path

from dasktrain.core import events, planning
from dasktrain.core.decisions import Slot, StepDecisions
from dasktrain.core.run_state import Inputs, RunState
from dasktrain.launch.admission import admit
from dasktrain.launch.request import UpdateFlags
from dasktrain.spec.document import Document
from dasktrain.spec.resolving import resolve_pipeline
from dasktrain.spec.validation import validate_plans
from dasktrain.store.layout import RunFolder

EPOCHS = 4


class Crash(Exception):
    pass


def bowl(desc, epoch):
    noise = random.Random(f"{desc['seed']} {epoch}").random()
    return {"loss": (desc["params"].get("x", 0) - 0.3) ** 2 + 0.05 * noise + 1 / epoch}


def search(**keys):
    space = {"params.x": {"uniform": [0, 1]}}
    return {"name": "search", "type": "search", "trials": 8, "space": space, **keys}


def pipeline(*steps, **keys):
    defaults = {"function": "m:f", "objectives": {"loss": "min"}}
    return {"name": "sim", "defaults": defaults, "steps": list(steps), **keys}


def inputs_of(data, code="one"):
    source = Document("pipeline", data)
    stored = events.PipelineStored(
        time=0.0,
        revision=1,
        pipeline=resolve_pipeline(source, "sim"),
        project="project",
        snapshot=code,
        sources={"m.py": code},
        files={},
        folders={},
    )
    validate_plans(Inputs(stored).plans, source)
    return Inputs(stored)


class Simulation:
    """`log` is all that outlives a master: pairs of a step's name, or `None`, and an event."""

    def __init__(self, data, metrics=bowl, objects=None):
        self.log = [(None, inputs_of(data).stored)]
        self.metrics = metrics
        self.objects = objects or {}
        self.clock = itertools.count(1.0, 0.125)

    def state(self):
        run = RunState.beginning(self.log[0][1])
        for step, event in self.log[1:]:
            (run if step is None else run.steps[step]).apply(event)
        return run

    def update(self, data, code="one", **choices):
        folder = RunFolder(Path("run"))
        stored = admit(self.state(), inputs_of(data, code), UpdateFlags(**choices), folder, 0.0)
        self.log += [(None, stored)] if stored else []
        return self

    def run(self, slots=1, seed=0, crash_after=None, losses=0.0):
        """Returns the state. A step that fails ends the run."""
        run, order = self.state(), random.Random(seed)
        last = None if crash_after is None else len(self.log) + crash_after

        def emit_in(name):
            def emit(event):
                self.log.append((name, event))
                run.steps[name].apply(event)
                if len(self.log) == last:
                    raise Crash

            return emit

        for name, plan in run.inputs.plans.items():
            if not planning.is_settled(run, plan):
                decisions = StepDecisions(
                    run, name, emit_in(name), self.objects.get, next(self.clock)
                )
                emit_in(name)(self._play(decisions, slots, order, losses))
                if run.steps[name].status != "finished":
                    break
        return run

    def _play(self, decisions, slots, order, losses):
        busy = {}
        while (ending := decisions.conclude(now := next(self.clock))) is None:
            slot = f"slot {order.randrange(slots)}"
            if slot in busy and busy[slot].status == "running":
                if order.random() < losses:
                    decisions.lose(busy.pop(slot), "blameless", "killed", now)
                    decisions.free_slot(slot)
                else:
                    self._advance(decisions, busy[slot], now)
            elif trial := decisions.next_trial(slot, now):
                busy = {name: other for name, other in busy.items() if other is not trial}
                decisions.start(trial, Slot(slot, "host"), now)
                busy[slot] = trial
        return ending

    def _advance(self, decisions, trial, now):
        if trial.epoch == EPOCHS:
            decisions.finish(trial, now, weights="model.pt")
            return
        epoch = trial.epoch + 1
        try:
            decisions.report(trial, epoch, self.metrics(trial.plan.desc, epoch), False, now)
        except ArithmeticError as error:
            decisions.finish(trial, now, error=str(error))
            return
        if trial.pruned_by:
            decisions.finish(trial, now)
        elif epoch % 2 == 0:
            decisions.checkpoint(trial, epoch, "delivery")

    def started(self, step, since=0):
        return [
            event.number
            for name, event in self.log[since:]
            if name == step and isinstance(event, events.AttemptStarted)
        ]


def outcome(run):
    """Everything about a run that must not depend on crashes."""
    return {
        name: (
            run.steps[name].status,
            run.steps[name].kept,
            [
                (
                    dataclasses.replace(t.plan, origin=""),
                    t.status,
                    t.performance,
                    t.history,
                    t.holds_files,
                )
                for t in run.steps[name].trials.values()
            ],
        )
        for name in run.inputs.plans
    }
