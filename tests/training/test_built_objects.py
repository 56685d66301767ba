"""Layers that build objects and hooks while they train."""

import io
import signal

import pytest
import torch
from torch import nn

from dasktrain.core.state.events import PausingEnded
from tests.api.attempts import Building, Iterating
from tests.training.test_modes import BASE, DATA
from tests.training.test_resume import assert_identical


class FirstUse(nn.Sequential):
    """It calls `build` with its first batch, and its step counter is all that notes this."""

    def __init__(self):
        super().__init__(nn.Linear(7, 7))
        self.steps = 0

    def forward(self, x):
        if not self.steps:
            self.build(x)
        self.steps += 1
        return self.use(super().forward(x)) * (1 + 1 / self.steps)

    def use(self, x):
        return x


class FromTheFirstBatch(FirstUse):
    def build(self, x):
        self.prior, self.dtype = torch.distributions.Normal(x.mean(0), x.std(0)), x.dtype
        self.append(nn.Dropout(0.2))

    def use(self, x):
        return x + self.prior.sample().to(self.dtype)


class Recording(FirstUse):
    def build(self, x):
        features = self.features = {}
        self[0].register_forward_hook(lambda _, __, output: output.tanh())
        self[0].register_forward_hook(
            lambda _, __, ___, output: features.update(raw=output), with_kwargs=True, prepend=True
        )
        self[0].register_full_backward_hook(lambda _, inputs, __: (-inputs[0],))

    def use(self, x):
        return x + self.features["raw"]


class WarmingUp(FirstUse):
    def __init__(self):
        super().__init__()
        self.first = self[0].register_forward_hook(lambda _, __, output: output / 2)

    def build(self, x):
        self.first.remove()
        self.second = self[0].register_forward_hook(self.damp)

    def damp(self, layer, inputs, output):
        if self.steps == 9:
            self.second.remove()
        return output / 3


class Compiling(FirstUse):
    def build(self, x):
        self.use = torch.compile(nn.functional.silu, backend="eager")


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class DotDict(dict):
    __getattr__ = dict.__getitem__


class Delegating(FirstUse):
    def build(self, x):
        self.first, self.settings = Wrapper(x), DotDict(scale=2)
        self.settings.shift = 1

    def use(self, x):
        return x * self.settings.scale + self.settings.shift + self.first.mean().detach()


class Functional(FirstUse):
    def build(self, x):
        self.template = [nn.Linear(7, 7, device="meta")]

    def use(self, x):
        return torch.func.functional_call(self.template[0], dict(self[0].named_parameters()), x)


def loaded_script():
    torch.jit.save(torch.jit.script(nn.Linear(7, 7)), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Masking(FirstUse):
    def build(self, x):
        self[0].weight.register_hook(lambda gradient: gradient.tril())


class Llama(nn.Module):
    """Its rotary cache grows, and it hooks its layers on first use."""

    def __init__(self):
        import transformers

        super().__init__()
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        sizes |= {"vocab_size": 2, "num_hidden_layers": 2, "max_position_embeddings": 4}
        self.llama = transformers.LlamaModel(
            transformers.LlamaConfig(**sizes, rope_parameters=rope)
        )
        self.steps = 0

    def forward(self, x):
        self.steps += 1
        found = self.llama(inputs_embeds=x[..., None] + torch.arange(8), output_hidden_states=True)
        return torch.cat(found.hidden_states, -1).mean(-1) / self.steps


LAYERS = {
    "a generator, and a hook with state": Building,
    "objects from the first batch": FromTheFirstBatch,
    "kinds of hooks": Recording,
    "hooks that are removed": WarmingUp,
    "a compiled function": Compiling,
    "objects with a __getattr__": Delegating,
    "a module on the meta device": Functional,
    "a file of TorchScript": loaded_script,
    "lazy modules": lambda: nn.Sequential(nn.LazyLinear(7), nn.LazyBatchNorm1d()),
    "weight norm of an RNN": lambda: nn.utils.parametrizations.weight_norm(Recurrent(7, 7), "weight_hh_l0"),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(7, 7)),
    "transformers": Llama,
}  # fmt: skip


def around(layer):
    build = (LAYERS | {"noise": Iterating, "mask": Masking})[layer]
    return nn.Sequential(nn.Linear(7, 7), build(), nn.Linear(7, 3))


def resumes_exactly(trial, layer, **settings):
    model = {"type": f"{__name__}:around", "layer": layer}
    settings = BASE | {"checkpoint_seconds": 1e-9} | settings
    whole, broken = (trial(settings, model=model, data=DATA) for _ in range(2))
    assert_identical(broken.run_with_kills_at_steps([1, 3, 5]), whole.run())
    assert broken.flaw is None


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_resumed_trial_has_the_same_bits(trial, layer):
    if layer == "transformers":
        pytest.importorskip("transformers")
    resumes_exactly(trial, layer)


def test_a_compiled_model_resumes(trial):
    resumes_exactly(trial, "weight norm of an RNN", compile={"backend": "eager"})


class HooksOnce:
    is_hooked = False

    def on_epoch_start(self, training):
        if not self.is_hooked:
            self.is_hooked = True
            training.model[0].register_forward_hook(lambda _, __, output: output / 2)


def halve(layer, inputs, output):
    return output / 2


class HooksEachEpoch:
    def on_epoch_start(self, training):
        self.handles = [training.model[1][0].register_forward_hook(halve)]

    def on_epoch_end(self, training):
        self.handles[0].remove()


@pytest.mark.parametrize("callback", ["HooksOnce", "HooksEachEpoch"])
def test_a_callbacks_hook_is_not_doubled(trial, callback):
    callbacks = {"hooks": {"type": f"{__name__}:{callback}"}}
    resumes_exactly(trial, "a generator, and a hook with state", callbacks=callbacks)


@pytest.mark.parametrize(("layer", "cause"), [("noise", "1.noise"), ("mask", "hook in 1.0.weight")])
def test_a_checkpoint_names_what_it_cannot_hold(trial, layer, cause):
    model = {"type": f"{__name__}:around", "layer": layer}
    assert cause in trial(BASE | {"checkpoint_seconds": 0}, model=model, data=DATA).run().flaw


LAZY = """
    import os, signal
    import gates, torch

    def data():
        x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
        return dict.fromkeys(["train", "val"], (x, (x[:, 0] > 0).long()))

    class Net(torch.nn.Linear):
        def __init__(self, is_savable=False):
            super().__init__(4, 2)
            self.steps, self.noise, self.is_savable = 0, None, is_savable

        def forward(self, x):
            if self.noise is None:
                self.noise = iter(range(999)) if self.is_savable else (n for n in range(999))
            self.steps += 1
            return super().forward(x + next(self.noise) % 7 / self.steps)

    class Gate:
        def on_epoch_end(self, training):
            gates.hold(f"{training.trial.step_name}-{training.epoch}")
            if training.trial.step_name == "dying" and training.epoch == 3:
                os.kill(os.getpid(), signal.SIGKILL)
"""


def test_in_a_run_a_trial_resumes_exactly_or_restarts_for_free(project, gates):
    project.write("lazy.py", LAZY)
    trainer = {"epochs": 4, "checkpoint_seconds": 0, "callbacks": ["lazy:Gate"]}
    step = {"type": "train", "from": None, "seed": 1, "retries": 0, "trainer": trainer}
    step |= {"model": "lazy:Net", "data": "lazy:data"}
    space = {"trainer.optimizer.lr": {"choice": [0.1, 1e-3, 1e-4]}}
    search = step | {"type": "search", "sampler": "grid", "space": space}
    search["pruner"] = {"type": "asha", "pause": True}
    project.pipeline(
        search | {"name": "calm", "pruner": None},
        search | {"name": "resumed", "model": {"type": "lazy:Net", "is_savable": True}},
        search | {"name": "paused"},
        search | {"name": "reproducible", "reproducible": 1},
        step | {"name": "stopped", "trainer": trainer | {"optimizer": {"lr": 0.1}}},
        step | {"name": "dying", "retries": 1},
    )
    gates.hold("stopped-3")
    master = project.start_run(cpus=1)
    gates.reached(master, "stopped-3")
    gates.saved(master, "stopped", 0, 2)
    assert project.events("stopped", PausingEnded), "it is known before the first stop"
    master.signal(signal.SIGTERM)
    gates.release("stopped-3")
    master.ends(143)
    project.start_run(cpus=1).ends(1)

    run = project.open()
    for name in ("resumed", "paused", "reproducible", "stopped"):
        best, restarts = run[name].best, name != "resumed"
        assert (best.history, best.attempts > 1) == (run["calm"].best.history, True)
        log = (best.folder / "log.txt").read_text()
        assert ("from the start" in log) == ("built noise" in log) == restarts
        assert len(project.events(name, PausingEnded)) == restarts
    assert [(each.status, each.attempts) for each in run["dying"].records] == [("error", 2)]
