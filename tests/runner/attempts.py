"""A function's attempts in this process, with a real `RunningTrial` and a master that is a dict."""

import dataclasses
import shutil
from types import SimpleNamespace

from dasktrain.errors import Paused
from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.runner_messages import RunnerSetup, RunTrial
from dasktrain.runner.running_trial import RunningTrial


class Killed(BaseException):
    """Ends an attempt, of which only the last commit is left."""


class Master:
    def __init__(self, store):
        self.store, self.folder, self.history, self.commits = store, None, {}, []

    def report(self, report, awaits_decision):
        self.history[report.epoch] = report.metrics
        return False

    def commit(self, commit):
        shutil.rmtree(self.store, ignore_errors=True)
        shutil.copytree(self.folder, self.store)
        self.commits.append(commit.position.epoch)

    def listen(self, saves):
        pass

    def is_asked_to_stop(self):
        return False


def run(function, base, rungs=(), objective="loss", **keys):
    """Pauses at each rung, and gives each attempt a folder with another path."""
    base.mkdir(exist_ok=True)
    master, rungs, restarts = Master(base / "committed"), list(rungs), 0
    first = Assignment(
        token="", number=0, desc={"seed": 1, "data_seed": 1}, objectives={objective: "min"},
        evaluates=False, start_from_parent=False, timeout=None, awaits_decision=False, smoke=False,
        **keys,
    )  # fmt: skip
    for attempt in range(30):
        master.folder = folder = base / f"attempt-{attempt}"
        is_resumed = master.store.exists()
        shutil.copytree(master.store, folder) if is_resumed else folder.mkdir()
        files, rung = ("committed",) if is_resumed else (), rungs[0] if rungs else None
        job = RunTrial(dataclasses.replace(first, files=files, pause_at=rung), folder, base)
        trial = RunningTrial(job, RunnerSetup(code=None), master, {})
        try:
            outcome = trial.call(function)
        except Paused:
            rungs.pop(0)
            continue
        except Killed:
            continue
        finally:
            trial.end()
        if outcome.restart:
            shutil.rmtree(master.store)
            restarts += 1
            continue
        return SimpleNamespace(
            performance=outcome.performance or master.history[max(master.history)],
            epoch=outcome.scored_epoch,
            model=trial.saved_model() and folder / trial.saved_model(),
            folder=folder,
            master=master,
            restarts=restarts,
        )
    raise AssertionError("it makes no progress")
