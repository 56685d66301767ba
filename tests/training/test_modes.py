"""Models whose own `train` and `eval` change their weights."""

import itertools

import pytest
import torch
from torch import nn

from dasktrain import stop_signal
from dasktrain.errors import Stopped
from dasktrain.training.building import load_model
from tests.api.attempts import Annealed
from tests.fusion.local_group import run_group
from tests.fusion.zoo import Merging, points
from tests.training.local_trial import Killed
from tests.training.test_resume import assert_identical

BASE = {"epochs": 3, "batch_size": 25, "optimizer": {"type": "sgd", "lr": 0.3}}
DATA = "tests.fusion.zoo:points"


def pretrained():
    return nn.Sequential(Merging()).eval()


class Averaging(nn.Linear):
    """It is scored with an average of its weights, and puts the trained ones aside meanwhile."""

    def __init__(self):
        super().__init__(7, 3)
        self.register_buffer("average", torch.zeros(3, 7))

    def train(self, mode=True):
        if self.training and not mode:
            self.aside = self.weight.data.clone()
            self.weight.data.copy_(self.average)
        elif mode and not self.training:
            self.weight.data.copy_(self.aside)
        return super().train(mode)

    def forward(self, x):
        if self.training:
            self.average.lerp_(self.weight.data, 0.5)
        return super().forward(x)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(7, 3)
        self.register_buffer("epochs", torch.tensor(0))

    def train(self, mode=True):
        self.epochs += mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) * self.epochs


@pytest.fixture(params=["Merging", "pretrained", "Averaging", "Counting"])
def make(trial, request):
    return lambda **more: trial(BASE | more, model=f"{__name__}:{request.param}", data=DATA)


def assert_loads_as_scored(done):
    scored = done.evaluate(trainer={})
    assert scored.performance["val_loss"] == pytest.approx(done.performance["val_loss"], rel=1e-5)
    x = points()["val"][0]
    models = (load_model(done.desc, each.root / "model.pt", each.folder) for each in (done, scored))
    torch.testing.assert_close(*(model(x) for model in models))


@pytest.mark.parametrize("more", [{}, {"weights": "last"}, {"fuse": 2}], ids=str)
def test_the_saved_model_is_the_one_that_was_scored(make, more):
    done = make(**more)
    assert_loads_as_scored(run_group([done])[0] if "fuse" in more else done.run())


@pytest.mark.parametrize("more", [{}, {"validate_every": 2}, {"validate_steps": 2}], ids=str)
def test_a_resumed_trial_has_the_same_bits(make, more):
    whole = make(**more, checkpoint_seconds=3600).run()
    resumed = make(**more, checkpoint_seconds=1e-9).run_with_kills_at_steps([2, 3, 4, 6])
    assert_identical(resumed, whole)


class Lazy(nn.Module):
    """It builds an object on first use, and notes that in a number."""

    width = 0

    def forward(self, x):
        if self.width != x.shape[1]:
            self.width, self.noise = x.shape[1], torch.distributions.Normal(0, 0.1)
        return x + self.noise.sample([self.width])


class Hooking(nn.Sequential):
    """It hooks a layer on first use, as transformers' models do to return hidden states."""

    is_hooked = False

    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = True
            self[0].register_forward_hook(lambda _, __, output: output / 2)
        return super().forward(x)


class CountingInAnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.epochs = 0

    def train(self, mode=True):
        self.epochs += mode
        return super().train(mode)

    def forward(self, x):
        return x / (1 + self.epochs)


def annealed():
    return nn.Sequential(Annealed(), Lazy(), Hooking(nn.Tanh()), CountingInAnAttribute(), Merging())


@pytest.mark.parametrize("seconds", [0, 1e-9], ids=["between epochs", "inside an epoch"])
def test_a_resumed_trial_keeps_the_attributes_of_its_layers(trial, seconds):
    settings = BASE | {"checkpoint_seconds": seconds}
    whole, broken = (trial(settings, model=f"{__name__}:annealed", data=DATA) for _ in range(2))
    resumed = broken.run_with_kills_at_steps([3, 6] if seconds == 0 else [2, 4])
    assert_identical(resumed, whole.run())


def test_a_fused_trial_resumes_with_the_same_bits(make):
    whole, broken = (make(fuse=2, checkpoint_seconds=0) for _ in range(2))
    broken.kill_at = 3
    run_group([whole, broken])
    broken.kill_at = None
    assert_identical(*run_group([broken]), whole)


def test_a_stage_starts_from_the_best_weights_of_the_one_before(trial):
    stages = [{"epochs": 3}, {"epochs": 1, "optimizer": {"type": "sgd", "lr": 1e-12}}]
    settings = {"optimizer": BASE["optimizer"], "stages": stages}
    done = trial(settings, model=f"{__name__}:Merging", data=DATA, objectives={"val_loss": "max"})
    first, _, third, fourth = (row["val_loss"] for row in done.run().reports)
    assert fourth == pytest.approx(first) != third


def test_a_stop_during_validation_loses_nothing(trial, monkeypatch):
    whole, stopped = (trial(BASE, model=f"{__name__}:Merging", data=DATA) for _ in range(2))
    answers = itertools.repeat(False, 3)  # one for each batch of the first epoch
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(stop_signal, "has_come", lambda: next(answers, True))
        stopped.run()
    assert (stopped.committed_step, stopped.reports) == (3, [])
    torch.testing.assert_close(stopped.run().weights, whole.run().weights)


def test_an_adapter_learns_under_attack(trial):
    settings = BASE | {"adversarial": {"eps": 0.01, "steps": 1, "share": 1}}
    done = trial(settings, model=f"{__name__}:Merging", data=DATA).run()
    assert done.weights["correction"].any()


class Recurrent(nn.LSTM):
    def __init__(self, dropout):
        super().__init__(7, 3, num_layers=2, dropout=dropout)

    def forward(self, x):
        return super().forward(x[None])[0][0]


@pytest.mark.parametrize(("dropout", "cudnn", "step"), [(0.2, True, 3), (0, True, 1), (0.2, False, 1)])  # fmt: skip
def test_cudnns_rnn_dropout_is_saved_only_between_epochs(trial, monkeypatch, dropout, cudnn, step):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: cudnn)
    model = {"type": f"{__name__}:Recurrent", "dropout": dropout}
    stopped = trial(BASE | {"checkpoint_seconds": 1e-9}, model=model, data=DATA, kill_at_step=1)
    with pytest.raises(Killed):
        stopped.run()
    assert stopped.committed_step == step
