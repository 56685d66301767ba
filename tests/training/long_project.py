"""The user's code of the tests of long training: streams, and callbacks that watch each step."""

import collections
import itertools
import multiprocessing
import os
import random
import signal

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tests.training.project import Samples, rows

READ = []
"""The number of each training sample that this process has read."""


def long(name, **arguments):
    return {"type": f"tests.training.long_project:{name}", **arguments}


class Noted(Samples):
    def __getitem__(self, index):
        READ.append(index)
        return super().__getitem__(index)


class Shuffling(IterableDataset):
    """Shuffles through a buffer, so that each sample depends on all earlier draws."""

    def __init__(self, count, draw="python", endless=False):
        self.rows, self.draw, self.endless = rows(count, 0), draw, endless

    def __iter__(self):
        worker, buffer = get_worker_info(), []
        numbers = range(len(self.rows[0]))
        numbers = numbers[worker.id :: worker.num_workers] if worker else numbers
        for number in itertools.cycle(numbers) if self.endless else numbers:
            buffer.append((self.rows[0][number], self.rows[1][number]))
            if len(buffer) > 8:
                by_torch = self.draw == "torch"
                yield buffer.pop(int(torch.randint(8, ())) if by_torch else random.randrange(8))
        yield from buffer


class Seeking(IterableDataset):
    def __init__(self, count):
        self.rows, self.next = rows(count, 0), 0

    def __iter__(self):
        while self.next < len(self.rows[0]):
            READ.append(self.next)
            self.next += 1
            yield self.rows[0][self.next - 1], self.rows[1][self.next - 1]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Reshuffling(Seeking):
    """Its state counts its epochs, and lies in a dict that a shallow copy shares."""

    def __init__(self, count):
        self.rows, self.state = rows(count, 0), {"epoch": 0, "next": 0}

    def __iter__(self):
        count, state = len(self.rows[0]), self.state
        for number in random.Random(state["epoch"]).sample(range(count), count)[state["next"] :]:
            state["next"] += 1
            READ.append(number)
            yield self.rows[0][number], self.rows[1][number]
        state.update(epoch=state["epoch"] + 1, next=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Returning(Seeking):
    """Each reading begins at the state that was loaded, and ends in one after the last sample."""

    start = 0

    def __iter__(self):
        for self.next in range(self.start + 1, len(self.rows[0]) + 1):  # noqa: B020
            yield self.rows[0][self.next - 1], self.rows[1][self.next - 1]

    def load_state_dict(self, state):
        self.start = state["next"]


def data(kind, count=70, **arguments):
    train = Noted(*rows(count, 0)) if kind == "Noted" else globals()[kind](count, **arguments)
    return {"train": train, "val": rows(40, 1)}


class Rates:
    def __init__(self):
        self.rates = []

    def on_start(self, training):
        note = lambda optimizer, *_: self.rates.append(optimizer.param_groups[0]["lr"])  # noqa: E731
        training.optimizer.register_step_pre_hook(note)

    def on_end(self, training):
        training.save_file("rates.json", str(self.rates))


class ByEpoch:
    """Sets what no checkpoint holds, from a count of its own, and reads the last gradients."""

    def __init__(self):
        self.epochs = 0

    def on_epoch_start(self, training):
        self.epochs += 1
        training.model[2].p = 0.1 * self.epochs
        training.optimizer.param_groups[0]["lr"] *= 0.9
        if training.epoch == 2:
            training.model[1].requires_grad_(False).eval()

    def on_epoch_end(self, training):
        training.metrics["train_gradient"] = training.model[0].weight.grad.norm()
        training.metrics["train_last_loss"] = training.loss

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Gathers:
    """Adds up over an epoch, and cannot be saved."""

    def on_epoch_start(self, training):
        self.losses = []

    def on_batch_end(self, training):
        self.losses.append(float(training.loss))

    def on_epoch_end(self, training):
        training.metrics["train_highest"] = max(self.losses)


class GathersAndSaves(Gathers):
    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class SavesTooLittle(Gathers):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        assert not state


class GathersInAnArray:
    def on_epoch_start(self, training):
        self.sums = np.zeros(2)

    def on_batch_end(self, training):
        self.sums += float(training.loss)

    def on_epoch_end(self, training):
        training.metrics["train_sum"] = self.sums[0]


class HasStateLate:
    def on_epoch_end(self, training):
        self.last = training.epoch

    def state_dict(self):
        return {"last": self.last}

    def load_state_dict(self, state):
        self.last = state["last"]


class Squeezing(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).squeeze()


class Average:
    """An exponential moving average of the weights."""

    def on_start(self, training):
        named = training.model.named_parameters()
        self.means = collections.OrderedDict((name, each.detach().clone()) for name, each in named)

    def on_batch_end(self, training):
        for name, each in training.model.named_parameters():
            self.means[name].lerp_(each.detach(), 0.1)

    def on_epoch_end(self, training):
        training.metrics["train_mean"] = sum(each.sum() for each in self.means.values())

    def state_dict(self):
        return self.means

    def load_state_dict(self, state):
        self.means = state


class Signalled:
    """Notes each step in a file. Sends itself the signal `name` at some, the first time only."""

    def __init__(self, file, steps, name="SIGTERM", rank=0):
        self.file, self.steps, self.signal, self.rank = file, steps, signal.Signals[name], rank

    def on_batch_end(self, training):
        if training.rank != self.rank:
            return
        with open(self.file, "a+") as notes:
            notes.seek(0)
            is_first_time = str(training.step) not in notes.read().split()
            print(training.step, file=notes)
        if training.step in self.steps and is_first_time:
            os.kill(os.getpid(), self.signal)


class SignalsTheWorkers:
    """As a queue does that signals each process of a job."""

    def __init__(self, step):
        self.step = step

    def on_batch_end(self, training):
        if training.step == self.step:
            workers = multiprocessing.active_children()
            assert workers
            for worker in workers:
                os.kill(worker.pid, signal.SIGTERM)
