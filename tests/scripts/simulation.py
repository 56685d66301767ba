"""Runs a script in this process under a real `Monitor`, with stand-ins for its hooks and master."""

import builtins
import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

from dasktrain.errors import Paused
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.scripts.monitor import Monitor
from dasktrain.scripts.saving.history import Restart
from dasktrain.scripts.scores.values import LineReader, Values
from dasktrain.scripts.workspace import Workspace
from dasktrain.spec.work import CommandWork

OBJECTIVES = {"val_loss": "min"}


class Killed(BaseException):
    pass


class PlainSandbox(Sandbox):
    def __init__(self, folder):
        self.root = self._first_root = self.top = self.project = self.folder = folder
        self._writable = []

    reset = _announce = _move = _roots_for = None  # each attempt has a new folder

    def written(self):
        return {str(p.relative_to(self.folder)): (str(p), p.stat()) for p in self.folder.rglob("*") if p.is_file()}  # fmt: skip


class Master:
    """One trial of a search with rungs at 1, 3 and 9, in which it is always promoted."""

    def __init__(self, root, text, command, *, score="saved", pauses=True, is_python=True):
        self.root, self.code = root, compile(text, "train.py", "exec")
        self.work = CommandWork({"command": {"run": "python train.py", **command}})
        self.score, self.is_python = score, is_python
        self.rungs = [1, 3, 9] if pauses else []
        self.history, self.checkpoint, self.ends = {}, None, []

    def run(self, dice, kills=0):
        """Returns the scored report and what the kept model holds."""
        for number in range(30):
            kill_at = dice.randrange(25) if self.ends.count("killed") < kills else None
            attempt = _Attempt(self, self.root / str(number), dice, kill_at)
            try:
                return attempt.run()
            except Killed:
                self.ends.append("killed")
            except Paused:
                self.ends.append("paused")
                self.rungs = [rung for rung in self.rungs if rung > max(self.history)]
            except Restart as restart:
                self.ends.append(str(restart))
                self.history, self.checkpoint = {}, None
                self.rungs = [] if restart.blames_script or "paused" in self.ends else self.rungs
        raise AssertionError(f"it never ends: {self.ends}")


class _Attempt:
    objectives = OBJECTIVES

    def __init__(self, master, root, dice, kill_at):
        self.master, self.dice, self.kill_at = master, dice, kill_at
        self.folder, self.workspace, self.sandbox = root / "kept", root, root / "view"
        self.sandbox.mkdir(parents=True)
        self.folder.mkdir()
        if master.checkpoint:
            shutil.copytree(master.checkpoint, self.folder, dirs_exist_ok=True)
        facts = {"score": master.score, "progress": None, "is_searched": True, "smoke": False}
        self.job = SimpleNamespace(assignment=SimpleNamespace(**facts))
        self.is_at_its_rung = False
        self.rows, self.opened, self.waits = [], set(), 0
        self.reader, self.clock = LineReader(OBJECTIVES, {}), itertools.count(10**6 * len(master.ends) + 1)  # fmt: skip

    # The master's side

    def report_epoch(self, metrics, epoch, *, last):
        history = self.master.history
        self.master.history = {e: v for e, v in history.items() if e < epoch} | {epoch: metrics["val_loss"]}  # fmt: skip
        self.is_at_its_rung |= any(epoch >= rung for rung in self.master.rungs[:1])

    def commit_and_wait(self, position):
        copy = self.workspace / f"checkpoint-{next(self.clock)}"
        self.master.checkpoint = shutil.copytree(self.folder, copy)

    def run(self):
        work = self.master.work
        workspace = Workspace(PlainSandbox(self.sandbox), work.paths.values(), self.folder)
        monitor = self.monitor = Monitor(work, self, workspace, self._read, self._open_files)
        with contextlib.closing(monitor.checkpointer), contextlib.chdir(self.sandbox):
            monitor.begin()
            if monitor.stored.outcome is None:
                resume = monitor.stored.checkpoint
                self._run_script(["--x=0", *([f"--resume={resume}"] if resume else [])])
                monitor.note_success()
                monitor.checkpointer.close()
                scored = monitor.keep_the_model()
                outcome = {"epoch": scored.epoch, "metrics": scored.metrics}
                if monitor.holds_reports:
                    monitor.checkpointer.store_outcome(outcome)
                    raise Paused
            outcome = monitor.stored.outcome or outcome
        (model,) = self.folder.glob(".dasktrain/model*")
        parts = [
            json.loads(p.read_text()) for p in (model.iterdir() if model.is_dir() else [model])
        ]
        assert len(parts) == (2 if model.is_dir() else 1) and parts[0] == parts[-1]
        return outcome, parts[0]

    def _read(self):
        rows, self.rows = self.rows, []
        return rows

    def _open_files(self, paths):
        return [str(path) for path in paths if path in self.opened]

    # The script's side

    def _run_script(self, words):
        step = SimpleNamespace(step=self._step)
        writer = SimpleNamespace(add_scalar=self._log)
        modules = {
            "sys": SimpleNamespace(argv=["train.py", *words]),
            "os": SimpleNamespace(path=os.path, makedirs=os.makedirs, replace=self._replace),
            "json": json,
            "world": SimpleNamespace(wait=self._wait, make_optimizer=lambda: step, make_writer=lambda: writer),
        }  # fmt: skip
        own = {
            "print": self._print,
            "open": self._open,
            "__import__": lambda name, *_: modules[name],
        }
        self.variables = {"__builtins__": vars(builtins) | own}
        exec(self.master.code, self.variables)

    def _wait(self, seconds):
        """The runner looks at least once in a long gap, and perhaps in a short one."""
        self.waits += 1
        if seconds > 0.1 or self.dice.random() < 0.2 + 10 * seconds:
            self.monitor.read()
            self.monitor.poll(quiet_seconds=0 if self.master.is_python or seconds > 0.1 else 1e9)
            self.monitor.checkpointer.close()
        if self.waits - 1 == self.kill_at:
            raise Killed

    def _step(self):
        if self.master.is_python:
            self.monitor.is_about_to_train(lambda: None)

    def _print(self, line):
        self._score(self.reader.read(line))

    def _log(self, name, value, step):
        self._score(Values({name: value}, step=step, source="tensorboard"))

    def _score(self, values):
        if self.master.is_python:
            values.loop = self.variables["epoch"]
            self.monitor.seal_saves()
            self.monitor.has_scored([values])
        else:
            self.rows.append(values)

    def _announce(self, name):
        if self.master.is_python and not name.endswith(".tmp"):
            self.monitor.is_about_to_write(self.sandbox / name, self.variables.get("epoch"))

    def _replace(self, old, new):
        self._announce(new)
        os.replace(old, new)

    def _open(self, name, mode="r"):
        if mode == "r":
            return SimpleNamespace(read=Path(name).read_text)
        return self._writing(name)

    @contextlib.contextmanager
    def _writing(self, name):
        self._announce(name)
        self.opened.add(self.sandbox / name)
        with open(name, "w") as file:
            yield file
        self.opened.clear()
        os.utime(name, (0, next(self.clock)))  # so that no test waits for the clock's next tick
