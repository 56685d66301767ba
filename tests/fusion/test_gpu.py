import pytest
import torch

from tests.fusion.local_group import run_group
from tests.fusion.test_models import BASE, CASES, assert_same_bits
from tests.training.local_trial import Killed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
NOT_DETERMINISTIC = ("residual",)
"""torch has no deterministic gradient for every pooling layer."""


@pytest.fixture
def make(trial):
    def make(name, seed, **changes):
        desc, deterministic = CASES[name], name not in NOT_DETERMINISTIC
        settings = BASE | desc["trainer"] | {"deterministic": deterministic} | changes
        return trial(settings, model=desc["model"], data=desc["data"], seed=seed, gpus=1)

    return make


@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu_it_matches_the_plain_trainer_and_has_the_same_bits_in_any_place(make, name):
    (first,) = run_group([make(name, 7, fuse=3)])
    *_, last = run_group([make(name, seed, fuse=3) for seed in (1, 2, 7)], joins_at=[0, 0, 1])

    assert first.error is None
    if name == "hugging face":  # on an H200, some operation rounds differently by its place
        torch.testing.assert_close(first.weights, last.weights, rtol=1e-5, atol=1e-8)
    elif name not in NOT_DETERMINISTIC:
        assert_same_bits(first, last)
    torch.testing.assert_close(first.weights, make(name, 7).run().weights, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", ["norms", "dropout", "recurrent", "one cycle"])
def test_on_a_gpu_it_resumes_in_another_group_with_the_same_bits(make, name):
    whole, broken, neighbour = (
        make(name, seed, fuse=3, epochs=4, checkpoint_seconds=0) for seed in (7, 7, 1)
    )
    broken.kill_at = 3
    run_group([whole, broken])
    assert isinstance(broken.error, Killed)
    broken.kill_at = None
    run_group([neighbour, broken], joins_at=[0, 1])
    assert_same_bits(whole, broken)
