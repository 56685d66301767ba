"""Tests that test_devices_are_kept_apart.py runs in a process of their own."""

import json

import pytest
import torch

from tests.training.long_project import long
from tests.training.mock_gpu import GPU, Rules, on_the_gpu
from tests.training.project import own
from tests.training.test_resume import JITTER, NOISY, OPTIONS, assert_identical

BASE = {"epochs": 2, "batch_size": 24, "checkpoint_seconds": 1e-9}
SAME_ON_A_GPU = ("momentum", "plateau", "accumulate_and_clip", "adversarial", "stages", "fp16")
CASES = {name: (OPTIONS[name], {}) for name in SAME_ON_A_GPU} | {
    "defaults": ({}, {}),
    "callback_tensors": ({"callbacks": [long("Average"), long("ByEpoch")]}, {}),
    "class_weights": ({"loss": {"type": "cross_entropy", "weight": [1, 0, 2]}}, {}),
    "steps": ({"validate_steps": 2, "warmup": 2, "no_decay": True, "optimizer": "adamw"}, {}),
    "stream": (JITTER, {"data": long("data", kind="Shuffling")}),
    "regression": ({}, {"model": own("net", outputs=1), "data": own("blobs", task="regression")}),
    "model_loss": ({"loss": "model"}, {"model": "tests.training.project:LogitsThenLoss"}),
    "nested": (
        {"loss": own("logits_loss"), "predict": own("logits_class"), "metrics": ["accuracy"]},
        {"model": own("Wrapping", kind="Fields")},
    ),
}


def test_the_gpu_refuses_a_mix():
    with on_the_gpu(), pytest.raises(RuntimeError, match="on the GPU and on the CPU"):
        torch.ones(2, device=GPU) + torch.ones(2)


@pytest.mark.parametrize("case", CASES)
def test_it_trains_goes_on_and_evaluates_on_the_gpu(trial, case):
    settings, more = CASES[case]
    whole, resumed = (trial(BASE | settings, **{"model": NOISY} | more) for _ in range(2))
    with on_the_gpu():
        assert_identical(resumed.run_with_kills_at_steps([1, 2, 3]), whole.run())
        evaluated = whole.evaluate()
    assert json.loads((whole.folder / "stats.json").read_text())["device"] == GPU.type
    assert evaluated.performance["val_loss"] == pytest.approx(whole.performance["val_loss"])
    assert {type(each) for each in whole.weights.values()} == {torch.Tensor}


@pytest.mark.parametrize("free_bytes", [0, 2**36])
def test_data_gives_the_cpus_result_whether_or_not_it_fits_on_the_gpu(trial, free_bytes):
    on_cpu = trial(BASE).run()
    with on_the_gpu(free_bytes):
        torch.testing.assert_close(trial(BASE).run().weights, on_cpu.weights)


def test_a_step_does_not_wait_for_the_gpu(trial):
    def waits(batch_size):
        before = Rules.waits
        with on_the_gpu():
            trial({"epochs": 1, "batch_size": batch_size}).run()
        return Rules.waits - before

    waits(35)  # the first trial of a process also tries the optimizer's kernel
    assert 0 < waits(35) == waits(5)
