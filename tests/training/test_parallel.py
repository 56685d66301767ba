"""Several processes on the CPU, with gloo."""

import json

import psutil
import pytest
import torch

from dasktrain.errors import TrialError
from dasktrain.runner.trial import Pruned
from tests.training.project import own
from tests.training.test_resume import assert_identical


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
    }
    one = trial(settings, data=data).run()
    two = trial(settings | {"processes": 2}, data=data).run()
    torch.testing.assert_close(two.weights, one.weights, atol=1e-6, rtol=1e-5)
    assert two.reports == [pytest.approx(row, rel=1e-5) for row in one.reports]
    assert json.loads((two.folder / "stats.json").read_text())["processes"] == 2


def test_resume_is_exact_after_a_stop_by_the_pruner(trial):
    settings = {"epochs": 3, "processes": 2, "checkpoint_seconds": 0, "transform": own("jitter")}
    model = own("net", noisy=True)
    whole = trial(settings, model=model).run()
    resumed = trial(settings, model=model, prune_at=2)
    with pytest.raises(Pruned):
        resumed.run()
    assert resumed.committed == 1
    resumed.prune_at, resumed.reports = None, resumed.reports[:1]
    assert_identical(resumed.run(), whole)


def test_the_failure_of_one_process_ends_all_with_its_traceback(trial):
    with pytest.raises(TrialError, match=r"(?s)in process 1 of 2.*the user's mistake"):
        trial({"processes": 2, "callbacks": [own("Fail", rank=1)]}).run()
