"""A trial's attempts as forks of one process, which saves each the seconds that imports take."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
from types import SimpleNamespace

import numpy
import torch

from dasktrain import stop_signal
from dasktrain.errors import Stopped
from dasktrain.runner.trial import Trial

_STOPPED = 75


class Annealed(torch.nn.Module):
    """A layer with state that no `state_dict` has: a falling temperature and a growing cache."""

    def __init__(self):
        super().__init__()
        self.temperature, self.cached = 2.0, 0

    def forward(self, x):
        if not self.training:
            return x
        self.temperature *= 0.9
        cache = torch.cat([self.cache, torch.ones(1)]) if self.cached else torch.ones(1)
        self.register_buffer("cache", cache, persistent=False)
        self.cached += 1
        return x * self.temperature + self.cache.sum() / 100


class Building(torch.nn.Sequential):
    """A layer that counts its steps, and builds a generator and a hook with state on first use."""

    def __init__(self):
        super().__init__(torch.nn.Identity())
        self.steps, self.generator = 0, None

    def forward(self, x):
        if self.generator is None:
            self.generator, scale = torch.Generator().manual_seed(3), 1 + torch.rand(())

            def decay(layer, inputs, output):
                nonlocal scale
                scale = scale * 0.95 if self.training else scale
                return output * scale

            self[0].register_forward_hook(decay)
        if self.training:
            self.steps += 1
            x = x + torch.rand((), generator=self.generator) / self.steps
        return super().forward(x)


class Iterating(torch.nn.Module):
    """A layer that builds what no pickle can hold."""

    noise = None

    def forward(self, x):
        self.noise = self.noise or (n % 7 / 10 for n in range(10**6))
        return x + next(self.noise)


class FileTrial(Trial):
    """It keeps all in `folder`, and hears SIGTERM as a real trial does."""

    rank, world_size, smoke, is_at_its_rung = 0, 1, False, False
    assignment = SimpleNamespace(score="last", progress=None)
    flaw = None
    folder = None  # the abstract property becomes an attribute

    def __init__(self, folder):
        self.folder, self.has_seen_stop = folder, False
        self.state, self.history = self._read("checkpoint") or (None, [])

    @property
    def stopping(self):
        stop_signal.listen()
        self.has_seen_stop |= stop_signal.has_come()
        return self.has_seen_stop

    def report(self, metrics, *, checkpoint=None, epoch=None, last=False):
        self.history.append({**metrics, "epoch": epoch})
        if checkpoint is not None:
            self.save_checkpoint(checkpoint)

    def save_checkpoint(self, state, step=0):
        self._write("checkpoint", (state, self.history))

    def restore(self):
        return self.state

    def save_model(self, model):
        if isinstance(model, torch.nn.Module):
            self.model = {name: value.clone() for name, value in model.state_dict().items()}

    def save_scored_model(self, model, metrics):
        self.save_model(model)
        self.stated = metrics

    def wants_model_of(self, metrics):
        return False

    def note(self, *words):
        with (self.folder / "notes").open("a") as file:
            print(*words, file=file)

    def signal_once(self, place, number=signal.SIGTERM):
        if not (mark := self.folder / f"signalled-{place}").exists():
            mark.touch()
            os.kill(os.getpid(), number)

    def _write(self, name, value):
        (self.folder / name).write_bytes(pickle.dumps(value))

    def _read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return pickle.loads((self.folder / name).read_bytes())
        return None


def run_to_the_end(function, folder, **settings):
    """Starts `function` again after each stop or SIGKILL."""
    folder.mkdir()
    for attempts in range(1, 50):
        folder = folder.rename(folder.with_suffix(f".{attempts}"))  # as a real trial's moves
        process = multiprocessing.get_context("fork").Process(
            target=_attempt, args=(function, folder, settings)
        )
        process.start()
        process.join()
        if process.exitcode not in (_STOPPED, -signal.SIGKILL):
            assert process.exitcode == 0
            result, history = FileTrial(folder)._read("result")
            notes = (folder / "notes").read_text().splitlines()
            return SimpleNamespace(result=result, history=history, notes=notes, attempts=attempts)
    raise AssertionError("it makes no progress")


def _attempt(function, folder, settings):
    torch.set_num_threads(1)
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(1)
    trial = FileTrial(folder)
    try:
        result = function(trial, **settings)
    except Stopped:
        sys.exit(_STOPPED)
    assert trial.flaw is None
    assert not trial.has_seen_stop, "a trial that has seen the request must not return"
    trial._write("result", (result, trial.history))
