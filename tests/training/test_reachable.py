"""State that training changes beyond the layers: in helpers, generators, callbacks and globals."""

import functools
import importlib
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

from dasktrain.training.checkpoint.attributes import Attributes
from dasktrain.training.checkpoint.reachable import Reachable
from tests.training.test_modes import BASE, DATA
from tests.training.test_resume import assert_identical

MODULE = """
import collections, copy, dataclasses, functools, random, types
import numpy as np, torch
from torch import nn
import settings

{top}

class Net(nn.Linear):
    def __init__(self):
        super().__init__(7, 3)
        self.scale = 1
        {init}

    def forward(self, x):
        return super().forward(x * self.scale * ({factor}))
"""
COUNTER = """
@dataclasses.dataclass(slots={})
class Counter:
    count: int = 0

    def next(self):
        self.count += 1
        return 1 + 1 / self.count
"""
ANNEALING = """
class Callback:
    scale = 1.0

    def {}(self, training):
        self.scale *= 0.5
        training.model.scale = self.scale
"""
CASES = {
    "random": {"init": "self.rng = random.Random(0)", "factor": "self.rng.random()"},
    "numpy": {"init": "self.rng = np.random.default_rng(0)", "factor": "self.rng.random()"},
    "old numpy": {"top": "RNG = np.random.RandomState(0)", "factor": "RNG.rand()"},
    "torch": {"init": "self.rng = torch.Generator()", "factor": "torch.rand(1, generator=self.rng)"},
    "a helper": {"top": COUNTER.format(False), "init": "self.c = Counter()", "factor": "self.c.next()"},
    "slots, in a list": {"top": COUNTER.format(True), "init": "self.c = [Counter()]", "factor": "self.c[0].next()"},
    "a bound method": {"top": COUNTER.format(False), "init": "self.f = Counter().next", "factor": "self.f()"},
    "a global helper": {"top": COUNTER.format(False) + "C = Counter()", "factor": "C.next()"},
    "a dict with an object": {"init": "self.d = {'n': 1, 'f': print}", "factor": "self.d.update(n=self.d['n'] + 1) or 1 / self.d['n']"},
    "a class attribute": {"top": "class Shared: n = 1", "factor": "setattr(Shared, 'n', Shared.n + 1) or 1 / Shared.n"},
    "another module's global": {"top": "def tick(): settings.STEP += 1; return settings.STEP", "factor": "1 / tick()"},
    "a global behind a decorator": {"factor": "tick()", "top": """
        STEP = 0

        @torch.no_grad()
        def tick():
            global STEP
            STEP += 1
            return 1 / STEP
    """},
    "a closure": {"init": "self.tick = ticker()", "factor": "self.tick()", "top": """
        def ticker(n=0):
            def tick():
                nonlocal n
                n += 1
                return 1 / n
            return tick
    """},
    "a helper's flag": {"init": "self.mean = Mean()", "factor": "self.mean(x)", "top": """
        class Mean:
            has_begun = False

            def __call__(self, x):
                self.value = (self.value + x.mean()) / 2 if self.has_begun else x.mean()
                self.has_begun = True
                return self.value
    """},
    "a callback, at the start": {"top": ANNEALING.format("on_epoch_start")},
    "a callback, at the end": {"top": ANNEALING.format("on_epoch_end")},
    "a moving average": {"top": """
        class Callback:
            def on_start(self, training):
                self.average = copy.deepcopy(training.model)

            def on_batch_end(self, training):
                self.average.weight.data.lerp_(training.model.weight.data, 0.5)
                training.model.scale = 1 + self.average.weight.detach().sum()
    """},
    "a list of tensors that others share": {"top": """
        class Callback:
            def on_start(self, training):
                self.average = torch.zeros(3, 7)
                self.pairs = {"weight": [self.average], "model": 0}
                self.weights = [training.model.weight.data]

            def on_batch_end(self, training):
                self.pairs["weight"][0].lerp_(self.weights[0].clamp_(-0.3, 0.3), 0.5)
                training.model.scale = 1 + self.average.sum()
    """},
    "a tensor whose sum stays": {"top": """
        class Callback:
            def on_start(self, training):
                self.shares = torch.tensor([9.0, 1.0])

            def on_batch_end(self, training):
                self.shares.data.add_(torch.tensor([-1, 1]))
                training.model.scale = self.shares[0] / 10
    """},
    "a buffer that is shuffled": {"init": "self.order = torch.arange(1, 6)", "factor": "1 / self.order.data.copy_(self.order.roll(1))[0]"},
    "two lambdas": {"top": "SEEN = []", "init": "self.f, self.g = lambda: SEEN.append(1) or len(SEEN), lambda: 1", "factor": "self.g() / self.f()"},
    "a loss": {"top": """
        class Loss(nn.CrossEntropyLoss):
            def forward(self, outputs, targets):
                self.label_smoothing = (self.label_smoothing + 1) / 3
                return super().forward(outputs, targets)
    """},
}  # fmt: skip
ONCE = """
HAS_BEGUN, FUNCTION, STEP = False, None, 0

def once():
    global HAS_BEGUN, FUNCTION, STEP
    if not HAS_BEGUN:
        HAS_BEGUN, FUNCTION = True, lambda: 2
    {}
    return FUNCTION()
"""


SET_AGAIN = {
    "a flag and an object": {"top": ONCE.format(""), "factor": "once()"},
    "a name in a set": {"factor": "load() or TABLE['f']()", "top": """
        TABLE, LOADED = {}, set()

        def fill():
            TABLE["f"] = lambda: 2

        def load():
            if "f" not in LOADED:
                fill(), LOADED.add("f")
    """},
    "a loss's network": {"top": """
        class Loss(nn.CrossEntropyLoss):
            loads = 0

            def forward(self, outputs, targets):
                if not self.loads:
                    self.loads, self.net = 1, nn.Tanh()
                    self.register_buffer("shift", torch.ones(3), persistent=False)
                return super().forward(self.net(outputs) + self.shift, targets)
    """},
    "a callback's bar and folder": {"top": """
        class Callback:
            def __init__(self):
                self.epochs, self.folder = 0, None

            def on_epoch_start(self, training):
                self.folder = self.folder or str(id(training))
                assert self.folder == str(id(training))
                self.epochs, self.bar = self.epochs + 1, iter(range(9))
    """},
    "a callback's hook": {"top": """
        class Callback:
            hooks = 0

            def on_epoch_start(self, training):
                if not self.hooks:
                    training.model.register_forward_hook(lambda _, __, output: output / 2)
                self.hooks = 1
    """},
}  # fmt: skip


@pytest.fixture
def make(trial, tmp_path, monkeypatch):
    """Makes trials that import the user's modules anew for each attempt, as a new process does."""
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for name in ("users", "settings"):
            sys.modules.pop(name, None)

    def make(top="", init="", factor=1, gpus=0):
        (tmp_path / "settings.py").write_text("STEP = 0")
        text = MODULE.format(top=textwrap.dedent(top), init=init, factor=factor)
        (tmp_path / "users.py").write_text(text)
        importlib.invalidate_caches()
        settings = BASE | {"checkpoint_seconds": 1e-9}
        settings |= {"callbacks": ["users:Callback"]} if "class Callback" in top else {}
        settings |= {"loss": "users:Loss"} if "class Loss" in top else {}
        made = trial(settings, model="users:Net", data=DATA, gpus=gpus)
        run = made.run
        made.run = lambda: forget() or run()
        return made

    yield make
    forget()


@pytest.mark.parametrize("case", CASES | SET_AGAIN)
def test_a_resumed_trial_has_the_same_bits(make, case):
    whole, broken = (make(**(CASES | SET_AGAIN)[case]) for _ in range(2))
    assert_identical(broken.run_with_kills_at_steps([1, 3, 5]), whole.run())
    assert broken.flaw is None


ON_A_GPU = {name: CASES[name] for name in ("a helper's flag", "a moving average", "a loss")} | {
    "a generator": {"init": "self.rng = torch.Generator('cuda')", "factor": "torch.rand(1, generator=self.rng, device='cuda')"},
}  # fmt: skip


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("case", ON_A_GPU)
def test_on_a_gpu_a_resumed_trial_has_the_same_bits(make, case):
    whole, broken = (make(**ON_A_GPU[case], gpus=1) for _ in range(2))
    assert_identical(broken.run_with_kills_at_steps([1, 3, 5]), whole.run())
    assert broken.flaw is None


REPLAY = """
Step = collections.namedtuple("Step", "x")

class Replay:
    def __init__(self):
        self.steps = collections.deque(maxlen=3)

    def push(self, x):
        self.steps.append(Step(x))
        return self.steps[0].x.mean()
"""


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"top": ONCE.format("STEP += 1"), "factor": "once()"}, "STEP, which cannot be saved without FUNCTION, in users"),
        ({"top": REPLAY, "init": "self.replay = Replay()", "factor": "self.replay.push(x)"}, "steps, whose items cannot be saved, in replay"),
    ],
)  # fmt: skip
def test_a_checkpoint_names_the_numbers_that_it_cannot_hold(make, case, cause):
    assert cause in make(**case).run().flaw


def test_constants_and_the_models_own_weights_are_not_saved(tmp_path):
    class Node:
        def __init__(self, parent):
            self.parent, self.depth = parent, 0

    model = nn.Linear(7, 3)
    model.chain = functools.reduce(lambda node, _: Node(node), range(20_000), None)
    model.helper = helper = Node([model.weight])
    helper.array, helper.loop = np.zeros(2_000_000), []
    helper.loop.append(helper.loop)
    helper.file = np.memmap(tmp_path / "data", mode="w+", shape=8)
    reachable = Reachable({"": model}, {})
    nn.init.zeros_(model.weight)
    helper.file += 1
    assert reachable.state() == ({}, None)
    helper.array[1] = helper.depth = 1
    assert {key: set(data) for key, data in reachable.state()[0].items()} == {"helper": {"depth", "array"}}  # fmt: skip


def test_a_swap_in_a_layers_large_array_is_saved():
    layer = nn.Identity()
    layer.order = np.arange(2_000_000)
    attributes = Attributes({"": layer})
    layer.order[[1, 2]] = 2, 1
    assert list(attributes.note_changes()) == [("", "order")]
