"""A trial that is killed and resumed ends exactly as one that is not."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import psutil
import pytest
import torch

from dasktrain.errors import TrialError
from dasktrain.training.checkpoint import files as checkpoint
from dasktrain.training.checkpoint.files import thaw
from tests.training.local_trial import Killed
from tests.training.project import own

BASE = {"epochs": 4, "batch_size": 16, "checkpoint_seconds": 0, "optimizer": {"lr": 0.05}}
NOISY = own("net", noisy=True)
JITTER = {"transform": own("jitter")}
WARM_THEN_COSINE = {"type": "sequential", "schedulers": ["linear", "cosine"], "milestones": [2]}

OPTIONS = {
    "defaults": {},
    "last": {"weights": "last"},
    "momentum": {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9}},
    "lbfgs": {"optimizer": {"type": "lbfgs", "max_iter": 2, "lr": 0.05}},
    "step": {"scheduler": {"type": "step", "step_size": 1, "gamma": 0.5}},
    "one_cycle": {"scheduler": "one_cycle"},
    "sequential": {"scheduler": WARM_THEN_COSINE},
    "lambda": {"scheduler": {"type": "lambda", "lr_lambda": "tests.training.project:halving"}},
    "plateau": {"scheduler": {"type": "plateau", "patience": 1, "threshold": 0.9}},
    "accumulate_and_clip": {"accumulate": 2, "clip_norm": 0.5, "clip_value": 0.1},
    "early_stopping": {
        "epochs": 9,
        "early_stopping": {"patience": 3, "min_delta": 10},
        "scheduler": "cosine",
    },
    "adversarial": {
        "adversarial": {"eps": 0.2, "steps": 2, "share": 0.3},
        "metrics": ["f1", "adversarial_accuracy", own("errors")],
    },
    "stages": {"stages": [{"epochs": 2, "scheduler": "cosine"}, {"epochs": 2, "optimizer": "sgd"}]},
    "callbacks": {"callbacks": [own("Shrink")]},
    "transforms": JITTER,
    "workers": JITTER | {"loader": {"train": {"num_workers": 2}}},
    "persistent_workers": JITTER | {"loader": {"num_workers": 2, "persistent_workers": True}},
    "sampler": {"loader": {"sampler": "torch.utils.data:RandomSampler", "drop_last": True}},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "clip_norm": 1},
    "compile": {"compile": {"backend": "eager"}},
}
SLOW_TO_START = ("workers", "persistent_workers", "compile")
"""They add no state to a checkpoint, so an early and a late kill show as much as five."""


def assert_identical(resumed, whole):
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    assert resumed.reports == whole.reports
    assert resumed.performance == whole.performance
    assert (resumed.folder / "history.csv").read_text() == (
        whole.folder / "history.csv"
    ).read_text()


@pytest.mark.parametrize("option", OPTIONS)
def test_killed_at_each_epoch(trial, option, capsys):
    children = psutil.Process().children()
    whole = trial(BASE | OPTIONS[option], model=NOISY).run()
    moments = [2, 4] if option in SLOW_TO_START else [1, 2, 3, 4, "end"]
    resumed = trial(BASE | OPTIONS[option], model=NOISY).run_with_kills(moments)
    assert_identical(resumed, whole)
    assert len(whole.reports) == 4
    assert capsys.readouterr().out.count("continuing after epoch") == len({*moments} - {1})
    assert psutil.Process().children() == children


@pytest.mark.parametrize("optimizer", ["adam", "nadam", "asgd"])
def test_bf16_weights(trial, optimizer):
    settings = BASE | {"optimizer": {"type": optimizer, "lr": 0.05}, "weights": "last"}
    model = own("net", noisy=True, dtype="bfloat16")
    whole = trial(settings, model=model).run()
    assert whole.weights["0.weight"].dtype == torch.bfloat16
    assert_identical(trial(settings, model=model).run_with_kills([2, 3, 4]), whole)


def test_epochs_that_are_not_validated_and_a_split_taken_from_train(trial):
    settings = BASE | JITTER | {"epochs": 5, "validate_every": 2, "val_split": 0.4}
    arguments = {"model": NOISY, "data": own("blobs", splits=["train"], form="dataset")}
    whole = trial(settings, **arguments).run()
    assert [row["epoch"] for row in whole.reports] == [2, 4, 5]
    assert_identical(trial(settings, **arguments).run_with_kills([2, 4, 5]), whole)


def test_without_a_checkpoint_it_starts_again(trial, capsys):
    settings = BASE | {"checkpoint_seconds": 3600}
    assert_identical(trial(settings).run_with_kills([3]), trial(settings).run())
    assert "continuing" not in capsys.readouterr().out


def test_a_result_owes_nothing_to_earlier_trials_or_to_the_number(trial):
    cache, data = {}, own("blobs", form="dataset", splits=["train"])
    trial(BASE | JITTER, data=data, cache=cache, seed=1).run()
    loaded = cache["data"]
    warm = trial(BASE | JITTER, data=data, cache=cache, id=5).run()
    assert cache["data"] is loaded
    assert_identical(warm, trial(BASE | JITTER, data=data).run())


def test_a_kill_while_writing_leaves_the_checkpoint_before(trial, monkeypatch, capsys):
    save = torch.save

    def die_in_the_third(what, file, **options):
        if "shared" in what.get("state", {}) and thaw(what["state"]["shared"])["step"] == 15:
            file.write(b"half of it")
            raise Killed
        save(what, file, **options)

    settings = BASE | {"callbacks": [own("Scripted", values=[1, 0, 2, 3])]}
    whole = trial(settings, objectives={"val_score": "min"}).run()
    resumed = trial(settings, objectives={"val_score": "min"})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(checkpoint.torch, "save", die_in_the_third)
        resumed.run()
    del resumed.reports[2:]
    assert_identical(resumed.run(), whole)
    assert "continuing after epoch 2" in capsys.readouterr().out


def test_a_damaged_checkpoint_is_named(trial):
    done = trial(BASE).run()
    path = done.folder / "checkpoint.zip"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(TrialError, match=r"checkpoint\.zip is damaged"):
        done.run()


@pytest.mark.parametrize(("name", "epochs"), [("checkpoint.zip", 4), ("best.zip", 2)])
def test_numpy_and_pickle_alone_read_a_checkpoint(trial, name, epochs):
    settings = BASE | {"callbacks": [own("Scripted", values=[1, 0, 2, 3])]}
    done = trial(
        settings, model=own("net", dtype="bfloat16"), objectives={"val_score": "min"}
    ).run()
    with zipfile.ZipFile(done.folder / name) as archive:
        parameters = np.load(io.BytesIO(archive.read("parameters.npz")))
        log = archive.read("log.pkl")
    assert parameters["0.weight"].dtype == np.float32
    is_saved = np.array_equal(parameters["0.weight"], done.weights["0.weight"].float().numpy())
    assert is_saved == (name == "best.zip")
    assert [row["epoch"] for row in pickle.loads(log)] == list(range(1, epochs + 1))
    read = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-I", "-S", "-c", read], input=log, check=True)


def test_a_checkpoint_of_a_model_of_another_size_asks_for_redo(trial):
    killed = trial(BASE, model={"type": "mlp", "width": 8}, kill_at=3)
    with pytest.raises(Killed):
        killed.run()
    killed.desc["model"]["width"], killed.kill_at = 9, None
    with pytest.raises(TrialError, match=r"does not fit the model .* --redo step"):
        killed.run()
