"""CUDA, mixed precision and NCCL."""

import json
import warnings

import pytest
import torch

from tests.training.project import own
from tests.training.test_resume import JITTER, NOISY, assert_identical

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]

# The rows' order is drawn on the CPU, so without dropout both devices see the same batches.
SETTINGS = {"epochs": 3, "optimizer": {"type": "sgd", "lr": 0.1}, "checkpoint_seconds": 0}


def test_a_gpu_matches_the_cpu_and_keeps_the_data(trial):
    done = trial(SETTINGS, gpus=1).run()
    torch.testing.assert_close(done.weights, trial(SETTINGS).run().weights, atol=1e-3, rtol=1e-3)
    assert json.loads((done.folder / "stats.json").read_text())["device"] == "cuda"
    assert done.cache["data"].train[0].source.on(torch.device("cuda", 0)).first_input.is_cuda
    assert done.evaluate().performance["val_loss"] == pytest.approx(done.performance["val_loss"])


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "bf16"},
        {"precision": "fp16", "clip_norm": 10},
        {"tf32": True},
        {"compile": True},
        {"compile": {"mode": "reduce-overhead"}, "accumulate": 2, "batch_size": 16},
        {"loader": {"num_workers": 2, "pin_memory": True}},
        {"adversarial": {"eps": 0.001, "steps": 2}},
    ],
)
def test_an_option_learns_as_much_and_resumes(trial, option):
    resumed = trial(SETTINGS | option, gpus=1).run_with_kills([2])
    plain = trial(SETTINGS, gpus=1).run()
    assert resumed.performance["val_loss"] == pytest.approx(plain.performance["val_loss"], abs=0.1)


DETERMINISTIC = {"epochs": 3, "batch_size": 16, "deterministic": True, "optimizer": {"lr": 0.05}}


@pytest.mark.parametrize(
    "option",
    [
        {},
        JITTER,
        {"precision": "bf16"},
        {"precision": "fp16", "clip_norm": 1},
        {"accumulate": 2, "validate_steps": 2, "scheduler": "cosine"},
        JITTER | {"loader": {"train": {"num_workers": 2, "pin_memory": True}}},
    ],
)
def test_killed_inside_epochs_it_ends_with_the_same_bits(trial, option):
    whole = trial(DETERMINISTIC | option, model=NOISY, gpus=1).run()
    resumed = trial(DETERMINISTIC | option | {"checkpoint_seconds": 1e-9}, model=NOISY, gpus=1)
    assert_identical(resumed.run_with_kills_at_steps([1, 2, 4, 7]), whole)


class Stacked(torch.nn.Module):
    """cuDNN draws this dropout from a state of its own."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(1, 6, num_layers=2, dropout=0.4, batch_first=True)
        self.head = torch.nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_recurrent_layers_dropout_resumes_with_the_same_bits(trial, precision):
    settings, model = DETERMINISTIC | {"precision": precision}, f"{__name__}:Stacked"
    whole = trial(settings, model=model, gpus=1).run()
    resumed = trial(settings | {"checkpoint_seconds": 1e-9}, model=model, gpus=1)
    assert_identical(resumed.run_with_kills([2, 3]), whole)


def test_more_batches_need_no_more_waits_for_the_device(trial):
    def waits(batch_size):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trial({"epochs": 1, "batch_size": batch_size}, gpus=1).run()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in caught)

    waits(35)  # a process's first trial also tries out the fused kernel
    assert 0 < waits(2) <= waits(35) + 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_with_nccl_match_one(trial):
    data = own("blobs", count=65)
    two, one = trial(SETTINGS, data=data, gpus=2).run(), trial(SETTINGS, data=data, gpus=1).run()
    assert json.loads((two.folder / "stats.json").read_text())["processes"] == 2
    torch.testing.assert_close(two.weights, one.weights, atol=1e-3, rtol=1e-3)
