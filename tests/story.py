"""A run's state from real events, for runs that would take too long to carry out."""

import functools
import random

from dasktrain.core import planning
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, best_of
from dasktrain.results.report.page import write_report
from dasktrain.store.journal import JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import Describer

SEARCH = {
    "name": "search",
    "type": "search",
    "function": "work:train",
    "trials": 5000,
    "objectives": {"loss": "min"},
    "space": {"params.x": {"uniform": [0, 1]}},
}
BEGINNING = 1_700_000_000.0


class Story:
    def __init__(self, root, *steps, name="story"):
        self.folder, self.time = RunFolder(root), BEGINNING
        stored = events.PipelineStored(
            time=self.time,
            revision=1,
            pipeline={"name": name, "steps": list(steps or [SEARCH])},
            project=".",
            snapshot="code",
            sources={},
            files={},
            folders={},
        )
        self.run = RunState.beginning(stored)
        self.run.apply(events.MasterStarted(time=self.time, host="head", home=0, options={}))

    def open(self, name="search"):
        """Open a step, and return its planned trials. A search plans none in advance."""
        self.step, self.plan = self.run.steps[name], self.run.inputs.plans[name]
        self.step.apply(events.StepOpened(time=self.time, revision=1))
        if self.plan.step.type != "search":
            parents = planning.parents_of(self.run, self.plan)
            for number, child in enumerate(planning.children(self.run, self.plan, parents)):
                self.step.apply(events.TrialPlanned(**vars(child) | {"number": number}))
        return list(self.step.trials.values())

    def propose(self, **params):
        number, hps = self.step.next_number, {f"params.{k}": v for k, v in params.items()}
        self.step.apply(planning.search_trial(self.plan, number, number, hps))
        return self.step.trials[number]

    def tell(self, kind, trial, **fields):
        self.step.apply(kind(number=trial.number, time=self.time, **fields))

    def start(self, trial, slot="a", host="node", devices=()):
        place = {"host": host, "devices": list(devices), "slot": slot}
        self.tell(events.AttemptStarted, trial, **place, snapshot="code", fingerprint="")
        return trial

    def report(self, trial, epoch, **metrics):
        self.time += 1
        self.tell(events.Reported, trial, epoch=epoch, metrics=metrics)

    def checkpoint(self, trial):
        self.step.apply(events.CheckpointSaved(number=trial.number, epoch=trial.epoch, delivery=""))

    def lose(self, trial, why="its process died of SIGKILL"):
        self.tell(events.AttemptLost, trial, loss="process", message=why)

    def end(self, trial, status="finished", message=None, **performance):
        self.time += 1
        self.tell(events.TrialEnded, trial, status=status, performance=performance, message=message)

    def close(self):
        kept = [trial.number for trial in best_of(self.plan, list(self.step.trials.values()))]
        self.step.apply(
            events.StepEnded(time=self.time, status="finished", message=None, kept=kept)
        )

    def describer(self):
        return Describer(self.folder, self.run, alive=False)

    def write_report(self):
        return write_report(self.describer())


class StoredStory(Story):
    """A story whose events also go to the run folder's journals, for other processes to read."""

    def __init__(self, root, *steps, **more):
        super().__init__(root, *steps, **more)
        root.mkdir(parents=True)
        self._append = {None: JournalWriter(self.folder.reports, "run", 0).append}
        for event in (self.run.inputs.stored, self.run.master):
            self._append[None](event)
        for name, step in self.run.steps.items():
            self.folder.step_output(name).mkdir(parents=True)
            self._append[name] = JournalWriter(self.folder.step_reports(name), "step", 0).append
            step.apply = functools.partial(self._record, name, step.apply)

    def _record(self, name, apply, event):
        self._append[name](event)
        apply(event)


def large_search(root, trials=5000, kind=Story):
    """A search with two objectives and each kind of parameter, whose trials are mostly pruned."""
    space = {
        "params.lr": {"loguniform": [1e-5, 1]},
        "params.depth": {"int": [1, 12]},
        "params.optimizer": {"choice": ["adam", "sgd", None]},
        "params.momentum": {"uniform": [0, 1], "when": {"params.optimizer": ["sgd"]}},
    }
    story = kind(root, SEARCH | {"space": space, "objectives": {"loss": "min", "speed": "max"}})
    story.open()
    chance = random.Random(0)
    for _ in range(trials):
        add_random_trial(story, chance)
    if kind is Story:
        story.close()
    return story


def add_random_trial(story, chance):
    number = story.step.next_number
    power, depth = chance.uniform(-5, 0), chance.randint(1, 12)
    optimizer = chance.choice(["adam", "sgd", None])
    extra = {"momentum": chance.random()} if optimizer == "sgd" else {}
    trial = story.propose(lr=10**power, depth=depth, optimizer=optimizer, **extra)
    story.start(trial, slot=str(number % 4), host=f"node{number % 2}", devices=[str(number % 4)])
    floor, speed = (power + 3) ** 2 / 9 + 1 / depth + chance.random() / 5, 90 / depth
    epochs = 3 if number % 3 else 9
    for epoch in range(1, epochs + 1):
        story.report(trial, epoch, loss=floor + 1 / epoch)
    if number % 100 == 99:
        story.end(trial, "error", f"Traceback:\n  train()\nMemoryError: {depth} layers")
    else:
        status = "finished" if epochs == 9 else "pruned"
        story.end(trial, status, loss=floor + 1 / epochs, speed=speed + chance.random() * 5)
