"""A `TrainerTrial` in this process, with a stand-in for the master that can be made to die."""

import dataclasses
import io
import shutil
from pathlib import Path

import torch

from dasktrain.errors import Pruned
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.attempt_types import Assignment, TrialInfo
from dasktrain.protocol.runner_messages import GangInfo
from dasktrain.record import Record
from dasktrain.runner.trial import Trial
from dasktrain.training import entry
from dasktrain.training.checks import check_desc

REPOSITORY = Path(__file__).parents[2]


class Killed(BaseException):
    pass


class LocalTrial(Trial):
    """Commits are written late, as by a slow thread: at the next report, or at the end."""

    def __init__(self, root, desc, *, objectives=None, parent=None, seed=7, cache=None, **more):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.id, self.seed, self.data_seed = 0, seed, 11
        self.info = TrialInfo(run_name="run", step_name="step")
        self.desc, self.objectives = desc, objectives or {"val_loss": "min"}
        self.parent, self.start_from_parent = parent, parent is not None
        self.params, self.device, self.smoke, self.cpus, self.gpus = {}, "cpu", False, 1, 0
        self.cache = {} if cache is None else cache
        self.code = ProjectCode(REPOSITORY, REPOSITORY)
        self.gang, self.parent_group = GangInfo(), None
        self.pause_at, self.layer, self.candidates = None, {}, {}
        self.kill_at = self.kill_at_step = self.prune_at = None
        self.reports, self.committed, self.waiting = [], 0, None
        self.committed_step, self.progress = 0, []
        self.weights = self.performance = self.flaw = None
        vars(self).update(more)
        self.folder.mkdir()

    @property
    def assignment(self):
        return Assignment(
            token="",
            number=self.id,
            desc=self.desc,
            objectives=self.objectives,
            evaluates=False,
            start_from_parent=self.start_from_parent,
            timeout=None,
            awaits_decision=False,
            smoke=self.smoke,
            parent_group=self.parent_group,
            pause_at=self.pause_at,
            layer=self.layer,
            info=dataclasses.replace(self.info, desc=self.desc),
        )

    @property
    def folder(self):
        return self.root / "folder"

    @property
    def workspace(self):
        return self.root / "workspace"

    @property
    def stopping(self):
        raise AssertionError("the trainer listens for the signal itself")

    def listen(self, saves=True):
        self.saves_on_request = saves

    def report_progress(self, progress):
        self.progress.append(progress)

    def save_checkpoint(self, state, step=0):
        raise AssertionError("the trainer saves by commit")

    def locate(self, path):
        return Path(path)

    def report_epoch(self, metrics, epoch, *, last):
        self._write()
        if epoch == self.kill_at:
            raise Killed
        self.reports.append({"epoch": epoch, "last": last, **metrics})
        if epoch == self.prune_at and not last:
            raise Pruned

    def commit(self, fill):
        self.waiting = fill
        if self.kill_at_step:
            self._write()
            if self.committed_step >= self.kill_at_step:
                raise Killed

    def finish_commits(self):
        self._write()

    def save_model(self, model):
        self._write()
        if self.kill_at == "end":
            raise Killed
        if isinstance(model, Path):
            model = torch.load(model, weights_only=True)
        file = io.BytesIO()
        torch.save(model, file)
        (self.root / "model.pt").write_bytes(file.getvalue())
        self.weights = torch.load(self.root / "model.pt", weights_only=True)

    def report(self, metrics, *, checkpoint=None, epoch=None):
        raise AssertionError("the trainer reports by report_epoch")

    def restore(self):
        raise AssertionError("the trainer reads its checkpoint from the folder")

    def _write(self):
        fill, self.waiting = self.waiting, None
        if fill and (position := fill(self.folder)):
            self.committed, self.committed_step, self.flaw = position

    def run(self, function=entry.train):
        check_desc(self.desc, evaluate=function is entry.evaluate, objectives=self.objectives)
        self.performance = function(self)
        return self

    def run_with_kills(self, moments, at="kill_at"):
        """Die at each of `moments`, and start again from the last commit with a cold cache."""
        for moment in moments:
            setattr(self, at, moment)
            try:
                self.run()
            except Killed:
                self.reports = [row for row in self.reports if row["epoch"] <= self.committed]
                self.cache = {}
            else:
                raise AssertionError(f"the trial ended before {moment}")
        setattr(self, at, None)
        return self.run()

    def run_with_kills_at_steps(self, steps):
        return self.run_with_kills(steps, at="kill_at_step")

    def record(self):
        """As a child sees it: without the checkpoints."""
        folder = self.root / "record"
        shutil.copytree(
            self.folder, folder, ignore=shutil.ignore_patterns("*.zip"), dirs_exist_ok=True
        )
        return Record(
            step_name="step",
            worker_id=0,
            status="finished",
            desc=self.desc,
            hps={},
            performance=self.performance,
            folder=folder,
            weights_path=self.root / "model.pt",
        )

    def evaluate(self, **changes):
        root = self.root / f"child{len(list(self.root.glob('child*')))}"
        child = LocalTrial(root, self.desc | changes, parent=self.record(), gpus=self.gpus)
        return child.run(entry.evaluate)
