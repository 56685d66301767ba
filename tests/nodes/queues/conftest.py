import contextlib
import json

import pytest

from tests.harness import Project
from tests.nodes.queues.site import Site

TRIALS = """
    import json, os, pathlib, random, time

    def train(trial):
        '''An epoch ends once its gate is open. Until then a note says where the trial is.'''
        gates = pathlib.Path(trial.params["gates"])
        state = trial.restore() or {"epoch": 0, "loss": random.Random(trial.seed).random()}
        while state["epoch"] < trial.params["epochs"]:
            note = gates / f"{trial.id}-{state['epoch']}-{os.getpid()}.tmp"
            note.write_text(json.dumps({"epoch": state["epoch"], **os.environ}))
            note.rename(note.with_suffix(".json"))
            while not any((gates / str(name)).exists() for name in ("all", state["epoch"])):
                time.sleep(0.05)
            state = {"epoch": state["epoch"] + 1, "loss": state["loss"] * trial.params["x"]}
            trial.report({"loss": state["loss"]}, checkpoint=state)
        (trial.folder / "weights").write_text(repr(state))
        trial.save_model(trial.folder / "weights")
"""


class Gated(Project):
    """A project whose trials wait for the test at each epoch."""

    def __init__(self, base):
        super().__init__(base)
        self.gates = base / "gates"
        self.gates.mkdir()
        self.write("trials.py", TRIALS)

    def search(self, trials, epochs=1, **keys):
        return {
            "name": "search",
            "type": "search",
            "function": "trials:train",
            "params": {"gates": str(self.gates), "epochs": epochs},
            "space": {"params.x": {"uniform": [0.5, 1]}},
            "objectives": {"loss": "min"},
            "trials": trials,
            "keep": "all",
            **keys,
        }

    def open_gate(self, epoch="all"):
        (self.gates / str(epoch)).touch()

    def at(self, epoch):
        """The environment of each attempt that has come to `epoch`."""
        notes = (json.loads(path.read_text()) for path in self.gates.glob("*.json"))
        return [note for note in notes if note["epoch"] == epoch]


@pytest.fixture
def project(tmp_path):
    """Every path has in it what a shell, or a queue, might take for something else."""
    with contextlib.closing(Gated(tmp_path / 'it\'s "my" $PATH; 100%j')) as made:
        made.env["TMPDIR"] = str(tmp_path)
        yield made


@pytest.fixture
def slurm(project):
    with contextlib.closing(Site("slurm", project)) as site:
        yield site


@pytest.fixture
def sge(project):
    with contextlib.closing(Site("sge", project)) as site:
        yield site
