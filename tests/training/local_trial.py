"""A `TrainerTrial` in this process, with a stand-in for the master that can be made to die."""

import io
import shutil
from pathlib import Path

import torch

from dasktrain.errors import Pruned
from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import Team
from dasktrain.protocol.wire import TRAINER_RULES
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
        self.desc, self.objectives = desc, objectives or {"val_loss": "min"}
        self.parent, self.start_from_parent = parent, parent is not None
        self.params, self.device, self.smoke, self.cpus, self.gpus = {}, "cpu", False, 1, 0
        self.cache = {} if cache is None else cache
        self.code = ProjectCode(REPOSITORY, REPOSITORY)
        self.trainer_rules, self.team = TRAINER_RULES, Team()
        self.kill_at = self.prune_at = None
        self.reports, self.committed, self.waiting = [], 0, None
        self.weights = self.performance = None
        vars(self).update(more)
        self.folder.mkdir()

    @property
    def folder(self):
        return self.root / "folder"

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
        self.waiting = (fill.position.epoch, fill)

    def save_model(self, model):
        if self.kill_at == "end":
            self._write()
            raise Killed
        file = io.BytesIO()
        torch.save(model, file)
        (self.root / "model.pt").write_bytes(file.getvalue())
        self.weights = torch.load(self.root / "model.pt", weights_only=True)

    def report(self, metrics, *, checkpoint=None, epoch=None):
        raise AssertionError("the trainer reports by report_epoch")

    def restore(self):
        raise AssertionError("the trainer reads its checkpoint from the folder")

    def _write(self):
        if self.waiting:
            (self.committed, write), self.waiting = self.waiting, None
            write(self.folder)

    def run(self, function=entry.train):
        check_desc(self.desc, evaluate=function is entry.evaluate, objectives=self.objectives)
        try:
            self.performance = function(self)
        finally:
            self._write()
        return self

    def run_with_kills(self, moments):
        """Die at each of `moments`, and start again from the last commit with a cold cache."""
        for self.kill_at in moments:
            try:
                self.run()
            except Killed:
                self.reports = [row for row in self.reports if row["epoch"] <= self.committed]
                self.cache = {}
            else:
                raise AssertionError(f"the trial ended before {self.kill_at}")
        self.kill_at = None
        return self.run()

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
