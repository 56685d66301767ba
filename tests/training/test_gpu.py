"""CUDA, mixed precision and NCCL."""

import json
import warnings

import pytest
import torch

from tests.training.project import own

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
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


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA cards")
def test_two_gpus_with_nccl_match_one(trial):
    data = own("blobs", count=65)
    two, one = trial(SETTINGS, data=data, gpus=2).run(), trial(SETTINGS, data=data, gpus=1).run()
    assert json.loads((two.folder / "stats.json").read_text())["processes"] == 2
    torch.testing.assert_close(two.weights, one.weights, atol=1e-3, rtol=1e-3)
