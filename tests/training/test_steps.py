"""Training by steps: max_steps, validate_steps, warmup, no_decay and torch's switches."""

import json
import math
import os

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from dasktrain.data.splits import Arrays
from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.attempt_types import Progress
from dasktrain.spec.schema.hashed_settings import hashed_form
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.loop import loop
from dasktrain.training.models import AveragePool
from dasktrain.training.optim.optimizers import build_optimizer
from tests.training.long_project import long
from tests.training.project import own
from tests.training.test_resume import JITTER, NOISY

FIVE_STEPS = {"batch_size": 16}
"""To an epoch."""
ENDLESS = long("data", kind="Shuffling", endless=True)


def stats(done):
    return json.loads((done.folder / "stats.json").read_text())


@pytest.mark.parametrize(
    ("settings", "data", "steps", "rows"),
    [
        ({"max_steps": 62}, own("blobs"), 62, 13),
        ({"max_steps": 62, "epochs": 10}, own("blobs"), 50, 10),
        ({"max_steps": 7, "accumulate": 2}, ENDLESS, 7, 1),
        ({"stages": [{"max_steps": 52}, {}]}, own("blobs"), 102, 21),
        ({"epochs": 10, "stages": [{"max_steps": 52}]}, own("blobs"), 50, 10),
    ],
)
def test_max_steps_ends_a_stage_and_lifts_only_the_default_epochs(
    trial, settings, data, steps, rows
):
    done = trial(FIVE_STEPS | settings, data=data).run()
    assert (stats(done)["steps"], len(done.reports)) == (steps, rows)
    assert "step" not in done.reports[0]


@pytest.mark.parametrize(
    ("settings", "data", "steps"),
    [
        ({"epochs": 2, "validate_steps": 4}, own("blobs"), [4, 8, 10]),
        ({"epochs": 2, "validate_steps": 5}, long("data", kind="Shuffling", count=80), [5, 10]),
        (
            {"epochs": 2, "validate_steps": 5, "loader": {"num_workers": 1}},
            ENDLESS | {"endless": False},
            [5, 10],
        ),
        ({"max_steps": 7, "validate_steps": 3}, ENDLESS, [3, 6, 7]),
        (
            {"validate_steps": 2, "early_stopping": {"patience": 2, "min_delta": 9}},
            ENDLESS,
            [2, 4, 6],
        ),
    ],
)
def test_validate_steps_reports_so_often_and_at_the_end(trial, settings, data, steps):
    done = trial(FIVE_STEPS | settings, data=data).run()
    found = [(row["epoch"], row["step"], row["last"]) for row in done.reports]
    assert found == [(n, step, step == steps[-1]) for n, step in enumerate(steps, 1)]
    assert (done.folder / "history.csv").read_text().startswith("epoch,step,lr,")
    assert "step" not in done.performance


def test_how_often_it_validates_changes_no_weight(trial):
    settings = FIVE_STEPS | JITTER | {"epochs": 3, "weights": "last"}
    settings |= {"scheduler": {"type": "step", "step_size": 1}}
    by_epoch = trial(settings, model=NOISY).run()
    for steps in (2, 5):
        by_steps = trial(settings | {"validate_steps": steps}, model=NOISY).run()
        torch.testing.assert_close(by_steps.weights, by_epoch.weights, atol=0, rtol=0)


def test_a_model_learns_its_classes_from_the_start_of_an_endless_stream(trial):
    done = trial({"max_steps": 2, "batch_size": 2}, model=own("asking"), data=ENDLESS).run()
    assert done.weights["weight"].shape == (3, 4)


def test_two_processes_share_a_stream_and_learn_what_one_does(trial):
    data = {"data": long("data", kind="Seeking", count=65)}
    one = trial(FIVE_STEPS | {"epochs": 2}, **data).run()
    two = trial(FIVE_STEPS | {"epochs": 2, "processes": 2}, **data).run()
    torch.testing.assert_close(two.weights, one.weights, atol=1e-6, rtol=1e-5)
    assert two.reports == [pytest.approx(row, rel=1e-5) for row in one.reports]


def cosine(length):
    return [(1 + math.cos(math.pi * step / length)) / 2 for step in range(length)]


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"max_steps": 6, "warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"max_steps": 6, "warmup": 0, "scheduler": "cosine"}, cosine(6)),
        ({"epochs": 2, "warmup": 0.2, "scheduler": "cosine"}, [0.5, 1, *cosine(8)]),
        ({"max_steps": 6, "warmup": 2, "scheduler": "polynomial"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (
            {"epochs": 3, "warmup": 8, "scheduler": "cosine", "scheduler_interval": "epoch"},
            [*(step / 8 for step in range(1, 9)), 1, 1, *[0.5] * 5],
        ),
    ],
)
def test_the_rate_of_each_step(trial, settings, factors):
    watched = {"optimizer": {"lr": 0.1}, "callbacks": [long("Rates")]}
    done = trial(FIVE_STEPS | watched | settings).run()
    rates = json.loads((done.folder / "rates.json").read_text())
    assert rates == pytest.approx([0.1 * each for each in factors])


class OwnRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))


@pytest.mark.parametrize(
    ("no_decay", "spared"),
    [
        (True, {"0.bias", "1.weight", "1.bias", "2.scale"}),
        (["bias"], {"0.bias", "1.bias"}),
        (["[02].[ws]*"], {"0.weight", "2.scale"}),
    ],
)
def test_no_decay_spares_these_parameters(no_decay, spared):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), OwnRMSNorm())
    for each in model.parameters():
        each.data.fill_(1)
        each.grad = torch.zeros_like(each)
    settings = Trainer.model_validate({"optimizer": "adamw"}).optimizer
    build_optimizer(settings, model, list(model.parameters()), no_decay).step()
    assert {name for name, each in model.named_parameters() if (each == 1).all()} == spared


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epochs": None}, "unless max_steps"),
        ({"validate_steps": 5, "validate_every": 2}, "no effect with validate_steps"),
        ({"validate_steps": 6, "max_steps": 5}, "would never come"),
        ({"warmup": 5, "max_steps": 5}, "all 5 steps"),
        ({"warmup": 30, "epochs": 10}, "all 30 steps"),
        ({"warmup": 1}, "of one step has no effect"),
        ({"warmup": 2.5}, "whole number of steps"),
        ({"warmup": 2, "scheduler": "one_cycle"}, "warms up by itself"),
        ({"warmup": 2, "scheduler": "linear"}, "use polynomial for a linear decay"),
        ({"save_steps": 2}, "use trainer.checkpoint_seconds"),
        ({"no_decay": True}, "no effect without weight decay"),
        ({"no_decay": 3}, "list of patterns"),
        ({"no_decay": ["LayerNorm"], "optimizer": "adamw"}, '"LayerNorm" matches no parameter'),
        ({"no_decay": ["*"], "optimizer": "adamw"}, "covers every parameter"),
        ({"no_decay": True, "optimizer": own("last_layer_sgd", lr=1)}, "takes the model"),
        ({"tf32": True, "device": "cpu"}, "no effect with device: cpu"),
        ({"loss": {"type": "model", "reduction": "sum"}}, "takes no arguments"),
        ({"loss": "model", "scale_targets": True}, "no effect with loss: model"),
        ({"stages": [{"deterministic": True}]}, "applies to all stages"),
    ],
)
def test_keys_that_contradict_each_other_or_have_no_effect_are_refused(trial, settings, message):
    with pytest.raises((ValidationError, InputError, TrialError), match=message):
        trial(settings).run()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"warmup": 0.1}, "give it in steps, or set max_steps"),
        ({"scheduler": "one_cycle"}, "or set trainer.max_steps"),
    ],
)
def test_what_needs_a_length_says_so_for_a_stream_without_one(trial, settings, message):
    with pytest.raises(TrialError, match=message):
        trial(settings, data=long("data", kind="Shuffling")).run()


@pytest.mark.parametrize(
    ("settings", "hint"),
    [({"epochs": 1}, "set trainer.max_steps"), ({"max_steps": 2}, "it is validated only once")],
)
def test_the_log_says_what_a_stream_without_an_end_would_do(trial, settings, hint, capsys):
    trial(settings, data=long("data", kind="Shuffling")).run()
    assert f"train has no length; if it has no end, {hint}" in capsys.readouterr().out


def test_epochs_that_bound_a_stage_with_max_steps_change_the_fingerprint():
    stages = {"stages": [{"max_steps": 99}]}
    forms = [hashed_form(Trainer.model_validate(stages | each)) for each in ({}, {"epochs": 10})]
    assert forms[0] != forms[1]


def test_progress_counts_the_steps_of_all_stages(trial, monkeypatch):
    monkeypatch.setattr(loop, "_PROGRESS_SECONDS", (0, 0))
    done = trial(FIVE_STEPS | {"epochs": 2, "stages": [{"max_steps": 3}, {"accumulate": 2}]}).run()
    assert [(each.step, each.steps) for each in done.progress] == [(n, 9) for n in range(1, 10)]
    assert done.progress[-1].seconds_left == 0
    unknown = trial({"epochs": 1}, data=long("data", kind="Shuffling")).run()
    assert unknown.progress[0] == Progress(1, None, None)


def switches():
    backends = torch.backends
    return (
        torch.are_deterministic_algorithms_enabled(),
        backends.cudnn.deterministic,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        backends.cuda.matmul.allow_tf32,
        backends.cuda.matmul.fp32_precision,
    )


def noting_switches():
    noting_switches.seen = switches()
    return nn.Linear(4, 3)


def test_the_switches_hold_for_one_trial(trial):
    before, model = switches(), f"{__name__}:noting_switches"
    done = trial({"epochs": 1, "deterministic": True, "tf32": True}, model=model).run()
    assert noting_switches.seen == (True, True, ":4096:8", True, "tf32")
    assert switches() == before
    noting_switches.seen = None
    done.evaluate()
    assert noting_switches.seen[0]
    assert switches() == before


@pytest.mark.parametrize("size", [(4, 4), (7, 5), (3, 9)])
def test_deterministic_pooling_is_adaptive_pooling(size):
    pixels, target = torch.randn(2, 3, *size), (min(size[0], 4), 4)
    torch.use_deterministic_algorithms(True)
    try:
        pooled = AveragePool(target)(pixels.requires_grad_())
    finally:
        torch.use_deterministic_algorithms(False)
    assert "Adaptive" not in pooled.grad_fn.name()
    torch.testing.assert_close(pooled, nn.AdaptiveAvgPool2d(target)(pixels))


def test_pixels_are_divided_by_255_to_the_bit():
    pixels = torch.arange(256, dtype=torch.uint8)
    scaled, _ = Arrays(pixels, pixels, pixels=True).take(torch.arange(256))
    assert torch.equal(scaled, pixels / 255)
