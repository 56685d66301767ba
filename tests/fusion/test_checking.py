"""A fused model whose Python code would have done something else is refused."""

import itertools
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _push_mode

from tests.fusion.local_group import run_group
from tests.fusion.zoo import Recurrent

BASE = {"epochs": 6, "batch_size": 25, "weights": "last", "optimizer": {"type": "sgd", "lr": 0.05}}
CALLS, TICKS, SEEN, STEP = 0, itertools.count(), [], torch.zeros(())
CONFIG = types.SimpleNamespace(calls=0, gain=1.0)
LOCK, TABLES = threading.Lock(), {}


def _counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def _by_default(seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


_in_a_closure = _counter()


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * CONFIG.gain


class Net(nn.Linear):
    calls = 0

    def __init__(self, how):
        super().__init__(7, 3)
        self.how = how

    def forward(self, x):
        global CALLS
        count, y = 0, super().forward(x)
        match self.how:
            case "CALLS":
                count = CALLS = CALLS + self.training
            case "CONFIG":
                count = CONFIG.calls = CONFIG.calls + 1
            case "Net.calls":
                count = type(self).calls = type(self).calls + 1
            case "SEEN":
                SEEN.append(1)
            case "STEP":
                count = int(STEP.add_(1))
            case "TICKS":
                count = next(TICKS)
            case "count":
                count = _in_a_closure()
            case "seen":
                count = _by_default()
            case "forward":
                y = y * CONFIG.gain
            case "backward":
                y = _Reversed.apply(y)
            case "scoring" if not self.training:
                y = y * CONFIG.gain
            case "environment":
                y = y * float(os.environ["GAIN"])
            case "traced" if torch.compiler.is_compiling():
                y = y * 2
            case "cached":
                with LOCK:
                    y = y + TABLES.setdefault(len(x), torch.zeros(len(x), 1))
        return y if count < 10**6 else -y


class Annealing(torch.optim.lr_scheduler.StepLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, 100)

    def step(self):
        super().step()
        CONFIG.gain = 1.0 if self.last_epoch < 5 else 0.9
        os.environ["GAIN"] = str(CONFIG.gain)


@pytest.fixture
def make(trial, monkeypatch):
    monkeypatch.setenv("GAIN", "1")
    monkeypatch.setattr(CONFIG, "gain", 1.0)

    def make(model, data="points", seed=7, **more):
        model = model if ":" in model else {"type": f"{__name__}:Net", "how": model}
        return trial(BASE | more, model=model, data=f"tests.fusion.zoo:{data}", seed=seed)

    return make


@pytest.mark.parametrize(
    "name", ["CALLS", "CONFIG", "Net.calls", "SEEN", "STEP", "TICKS", "count", "seen"]
)
def test_state_outside_the_model_that_each_batch_changes_is_refused_by_name(make, name):
    (refused,) = run_group([make(name, fuse=2)])
    assert f"each batch changes {name}" in str(refused.error)
    assert refused.reports == []


@pytest.mark.parametrize("how", ["forward", "backward", "scoring", "environment", "traced"])
def test_a_change_from_elsewhere_is_found_by_comparing_with_a_plain_step(make, how):
    scheduler = f"{__name__}:Annealing"
    for refused in run_group(
        [make(how, seed=seed, fuse=2, scheduler=scheduler) for seed in (1, 2)]
    ):
        assert "differs from a plain one" in str(refused.error)
        assert (len(refused.reports), refused.weights) == (0 if how == "traced" else 5, None)


def test_globals_that_settle_are_no_obstacle(make):
    (fused,) = run_group([make("cached", fuse=2)])
    torch.testing.assert_close(fused.weights, make("cached").run().weights)


def line():
    return nn.Linear(7, 1)


def test_rounding_is_not_refused_when_it_is_all_that_is_left_of_the_loss(make):
    settings = {"epochs": 64, "optimizer": {"type": "sgd", "lr": 0.2}}
    (fused,) = run_group([make(f"{__name__}:line", "amounts", fuse=3, **settings)])
    assert fused.performance["val_loss"] < 1e-10


def flattened():
    """As cuDNN lays out a recurrent layer."""
    model = Recurrent()
    for layer in model.children():
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(layer.parameters()).detach(), layer.parameters()
        )
    assert len({each.untyped_storage() for each in model.lstm.parameters()}) == 1
    return model


def test_a_recurrent_layer_whose_weights_are_views_of_one_buffer_fuses(make):
    (fused,) = run_group([make(f"{__name__}:flattened", "words", fuse=2, epochs=2)])
    assert fused.error is None
    plain = make(f"{__name__}:flattened", "words", epochs=2).run()
    torch.testing.assert_close(fused.weights, plain.weights, rtol=1e-4, atol=2e-5)


def clipping():
    model = nn.Linear(7, 3)
    model.weight.register_hook(lambda gradient: gradient / max(1, gradient.norm().item()))
    return model


def test_a_refusal_from_the_backward_pass_names_its_line_on_a_gpu_too(make, monkeypatch):
    backward = torch.Tensor.backward

    def as_on_a_gpu(loss, **_):
        """Autograd has a thread for each GPU, which takes over the caller's dispatch modes."""
        if not torch.autograd.is_multithreading_enabled():
            return backward(loss)
        modes = _get_current_dispatch_mode_stack()
        with ThreadPoolExecutor(1, initializer=lambda: list(map(_push_mode, modes))) as thread:
            return thread.submit(backward, loss).result()

    monkeypatch.setattr(torch.Tensor, "backward", as_on_a_gpu)
    (refused,) = run_group([make(f"{__name__}:clipping", fuse=2)])
    assert "gradient.norm().item()" in str(refused.error)


BEST, SCORES = 0.0, []


def best_so_far(outputs, targets):
    global BEST
    BEST = max(BEST, float(outputs.max()))
    return BEST


def smoothed(outputs, targets):
    SCORES.append(float(outputs.mean()))
    return sum(SCORES) / len(SCORES)


@pytest.mark.parametrize(("metric", "name"), [("best_so_far", "BEST"), ("smoothed", "SCORES")])
def test_a_global_that_would_carry_one_trials_scores_into_anothers_is_refused(make, metric, name):
    settings = {"fuse": 2, "metrics": [f"{__name__}:{metric}"]}
    for refused in run_group([make(f"{__name__}:line", "amounts", n, **settings) for n in (1, 2)]):
        assert f"changes the global {name} of {__name__}" in str(refused.error)
        assert refused.reports == []
