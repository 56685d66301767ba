"""A run without a cluster or a disk. Its masters play trials in a seeded order, and can crash."""

import dataclasses
import random
from collections import Counter
from pathlib import Path

from dasktrain.core.state import events
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.launch.admission import admit
from dasktrain.launch.request import UpdateFlags
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.document import Document
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.planning.auto import settled
from dasktrain.store.layout import RunFolder
from tests.core.simulated_master import Crash, SimulatedMaster

__all__ = ["Crash", "Simulation", "bowl", "inputs_of", "outcome", "pipeline", "search"]


def bowl(desc, epoch):
    noise = random.Random(f"{desc['seed']} {epoch}{desc.get('fold', '')}").random()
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
    validate_plans(plans := Inputs(stored).plans, source)
    final, choices = settled(stored.pipeline, plans)
    return Inputs(dataclasses.replace(stored, pipeline=final, settled=choices))


class Simulation:
    """`log` is all that outlives a master: pairs of a step's name, or `None`, and an event."""

    def __init__(self, data, metrics=bowl, objects=None):
        self.log = [(None, inputs_of(data).stored)]
        self.metrics = metrics
        self.objects = objects or {}
        self.now = 1.0
        self.faults = Counter()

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

    def run(self, slots=1, seed=0, **conditions):
        """One master's life. Returns the state. `slots` is the size of the one node, unless
        `conditions`, which go to `SimulatedMaster`, have `nodes`."""
        conditions.setdefault("nodes", [Offer("host", slots, ())])
        return SimulatedMaster(self, random.Random(seed), **conditions).serve()

    def steering(self):
        """For `stop` and `set` while the run has no master."""
        return SimulatedMaster(self, None, nodes=[]).steering()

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
                    [(part.status, part.history) for part in t.parts if t.status != "error"],
                )
                for t in run.steps[name].trials.values()
            ],
        )
        for name in run.inputs.plans
    }
