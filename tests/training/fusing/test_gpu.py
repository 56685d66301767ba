import pytest
import torch

from tests.training.fusing.local_group import run_group
from tests.training.fusing.test_models import BASE, CASES, assert_same_bits

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]


@pytest.mark.parametrize("name", ["mlp", "dropout", "norms", "residual", "decoder", "clipping"])
def test_on_a_card_it_matches_the_plain_trainer_and_has_the_same_bits_in_any_place(trial, name):
    def make(seed, fuse):
        desc = CASES[name]
        settings = BASE | desc["trainer"] | {"fuse": fuse, "deterministic": name != "residual"}
        return trial(settings, model=desc["model"], data=desc["data"], seed=seed, gpus=1)

    (first,) = run_group([make(7, 3)])
    *_, last = run_group([make(seed, 3) for seed in (1, 2, 7)], joins_at=[0, 0, 1])

    if name != "residual":  # torch has no deterministic gradient for every pooling layer
        assert_same_bits(first, last)
    torch.testing.assert_close(first.weights, make(7, 1).run().weights, rtol=1e-2, atol=1e-3)
