"""Several processes on the CPU, with gloo."""

import json
import shutil

import psutil
import pytest
import torch

from dasktrain.errors import Pruned, TrialError
from dasktrain.training.checkpoint.files import CHECKPOINT, SavedState
from tests.training.project import own


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


def test_two_processes_match_one(trial):
    # The last batch has one row, so the second process gets none of it.
    data = own("blobs", count=65)
    settings = {
        "epochs": 3,
        "batch_size": 16,
        "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.5},
        "scheduler": {"type": "plateau", "patience": 0, "threshold": 0.9},
        "accumulate": 2,
        "clip_norm": 0.5,
        "metrics": ["accuracy", "f1", own("errors")],
        "callbacks": [own("Thaw")],
    }
    one = trial(settings, model=own("frozen"), data=data).run()
    two = trial(settings | {"processes": 2}, model=own("frozen"), data=data).run()
    torch.testing.assert_close(two.weights, one.weights, atol=1e-6, rtol=1e-5)
    assert two.reports == [pytest.approx(row, rel=1e-5) for row in one.reports]
    assert json.loads((two.folder / "stats.json").read_text())["processes"] == 2


@pytest.mark.system
def test_resume_is_exact_and_the_pruner_stops_all_processes(trial):
    settings = {"epochs": 5, "processes": 2, "checkpoint_seconds": 0, "transform": own("jitter")}
    whole, resumed = (trial(settings, model=own("net", noisy=True), prune_at=4) for _ in range(2))
    commit = whole.commit

    def share_the_first(fill):
        commit(fill)
        whole.finish_commits()
        if whole.committed == 1:
            shutil.copytree(whole.folder, resumed.folder, dirs_exist_ok=True)

    whole.commit = share_the_first
    for each in (whole, resumed):
        with pytest.raises(Pruned):
            each.run()
        assert each.committed == 3
    assert resumed.reports == whole.reports[1:]
    weights = [SavedState.read(each.folder / CHECKPOINT).weights for each in (resumed, whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_failure_of_one_process_ends_all_with_its_traceback(trial):
    with pytest.raises(TrialError, match=r"(?s)in process 1 of 2.*the user's mistake"):
        trial({"processes": 2, "callbacks": [own("Fail", rank=1)]}).run()
