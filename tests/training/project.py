"""The user's code of the trainer's tests."""

import collections
import dataclasses
import os
import random
import signal

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


def own(name, **arguments):
    return {"type": f"tests.training.project:{name}", **arguments}


def net(outputs=3, noisy=False, dtype="float32", bias=True, sigmoid=False):
    middle = [nn.BatchNorm1d(16), nn.Dropout(0.3)] if noisy else []
    layers = [nn.Linear(4, 16, bias=bias), *middle, nn.Tanh(), nn.Linear(16, outputs, bias=bias)]
    return nn.Sequential(*layers, *[nn.Sigmoid()] * sigmoid).to(getattr(torch, dtype))


def rows(count, seed, task="classes", spread=1.5):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2 if task == "binary" else 3, (count,), generator=generator)
    inputs = torch.randn(count, 4, generator=generator) + spread * torch.eye(4)[labels]
    return inputs, inputs[:, 0] - 2 * inputs[:, 1] if task == "regression" else labels


def blobs(task="classes", splits=("train", "val", "test"), count=70, form="pair", stages=0):
    data = {name: FORMS[form](*rows(count, seed, task)) for seed, name in enumerate(splits)}
    if stages:
        data["train"] = [FORMS[form](*rows(count, 10 + stage, task)) for stage in range(stages)]
    return data


class Samples(Dataset):
    def __init__(self, inputs, targets, shape=lambda x, y: (x, y)):
        self.inputs, self.targets, self.shape = inputs, targets, shape

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.shape(self.inputs[index], self.targets[index])


class Stream(IterableDataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __iter__(self):
        return zip(self.inputs, self.targets, strict=True)


FORMS = {
    "pair": lambda x, y: (x, y),
    "numpy": lambda x, y: (x.double().numpy(), y.numpy().astype("int32")),
    "foreign_numpy": lambda x, y: (x.numpy().astype(">f4"), y.numpy().astype("uint16")),
    "column": lambda x, y: [x, y[:, None]],
    "tensor_dataset": torch.utils.data.TensorDataset,
    "subset": lambda x, y: torch.utils.data.Subset(
        torch.utils.data.TensorDataset(x.flip(0), y.flip(0)), range(len(x) - 1, -1, -1)
    ),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "samples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "dict_samples": lambda x, y: [{"x": a, "y": b} for a, b in zip(x, y, strict=True)],
    "dataset": Samples,
    "stream": Stream,
    "dict": lambda x, y: Samples(x, y, lambda x, y: {"features": x, "label": y}),
    "named": lambda x, y: Samples(x, y, lambda x, y: {"b": x[2:], "a": x[:2], "id": 0, "y": y}),
    "named_pair": lambda x, y: ({"b": x[:, 2:], "a": x[:, :2]}, y),
    "triple": lambda x, y: Samples(x, y, lambda x, y: (x[:2], x[2:], y)),
}


class TwoInputs(nn.Sequential):
    def __init__(self):
        super().__init__(*net())

    def forward(self, a, b):
        return super().forward(torch.cat([a, b], dim=1))


def jitter(inputs, scale=0.1):
    """Draws from all three generators, and works in place."""
    inputs += scale * (torch.randn(4) + float(np.random.rand()) + random.random())
    return inputs


class Scale:
    def __init__(self, by):
        self.by = by

    def __call__(self, value):
        return value * self.by


def next_class(target):
    return (target + 1) % 3


def halving(epoch):
    return 0.5**epoch


def even_rows(dataset):
    return range(0, len(dataset), 2)


def doubled_collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return 2 * inputs, targets


def scaled_loss(outputs, targets, by):
    return by * nn.functional.cross_entropy(outputs, targets)


def last_layer_sgd(model, lr):
    return torch.optim.SGD(model[-1].parameters(), lr=lr)


def always_two(outputs):
    return torch.full((len(outputs),), 2)


def errors(predictions, targets):
    return (predictions != targets).sum()


def highest_output(outputs, targets):
    return outputs.max()


class Shrink:
    """A callback whose effect on the weights depends on its state and on random numbers."""

    def __init__(self):
        self.batches = 0

    def on_epoch_start(self, training):
        training.model[0].bias.data += 0.01 * torch.randn(16)

    def on_batch_end(self, training):
        self.batches += 1
        training.model[0].weight.data *= 1 - 1e-4 * self.batches

    def on_epoch_end(self, training):
        training.metrics["train_batches"] = self.batches

    def on_end(self, training):
        training.save_file("batches.txt", str(self.batches))

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Scripted:
    """Overwrites a metric with given values, so that a test decides which epoch is the best."""

    def __init__(self, values, metric="val_score"):
        self.values, self.metric = values, metric

    def on_epoch_end(self, training):
        training.metrics[self.metric] = float(self.values[training.epoch - 1])


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, training):
        if training.step == self.step:
            training.stop()


class Fail:
    """Fails in one rank and epoch. With a `marker` file it dies by SIGKILL, and only once."""

    def __init__(self, rank=0, epoch=2, marker=None):
        self.moment, self.marker = (rank, epoch), marker

    def on_batch_end(self, training):
        if (training.rank, training.epoch) != self.moment:
            return
        if self.marker is None:
            raise ZeroDivisionError("the user's mistake")
        if not os.path.exists(self.marker):
            open(self.marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)


class Thaw:
    def on_epoch_start(self, training):
        training.model[0].requires_grad_(training.epoch > 1)


def frozen():
    model = net()
    model[0].requires_grad_(False)
    return model


def sliced():
    """Its first weight is every other column of a wider matrix."""
    model = net()
    model[0].weight = nn.Parameter(torch.randn(16, 8)[:, ::2])
    return model


class ByAttribute(collections.OrderedDict):
    @property
    def logits(self):
        return self["logits"]


@dataclasses.dataclass(frozen=True)
class Fields:
    logits: torch.Tensor


class Wrapping(nn.Sequential):
    def __init__(self, kind):
        super().__init__(*net())
        self.kind = kind

    def forward(self, inputs):
        return globals()[self.kind](logits=super().forward(inputs))


def logits_loss(outputs, targets):
    return nn.functional.cross_entropy(outputs.logits, targets)


def logits_class(outputs):
    assert not outputs.logits.requires_grad
    return outputs.logits.argmax(1)


def open_files(predictions, targets):
    return psutil.Process().num_fds()


class Misspelt:
    def on_epoch_ends(self, training):
        raise AssertionError("never called")


def never_called(size=1):
    raise AssertionError("a check called a factory")


def asking(input_shape, num_classes, classes, vocabulary=None):
    model = nn.Linear(input_shape[0], num_classes)
    model.told = (input_shape, classes, vocabulary)
    return model


def brittle(count=400):
    """One robust feature that is right 9 times in 10, and many that a small push flips."""

    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        labels = torch.randint(2, (count,), generator=generator)
        sign = (2.0 * labels - 1)[:, None]
        strong = torch.where(torch.rand(count, 1, generator=generator) < 0.9, sign, -sign)
        weak = 0.15 * sign + 0.1 * torch.randn(count, 30, generator=generator)
        return torch.cat([strong, weak], dim=1), labels

    return {"train": split(0), "val": split(1), "test": split(2)}


def returning(what):
    inputs, targets = rows(20, 0)
    return {
        "tuple": (inputs, targets),
        "no_train": {"training": (inputs, targets)},
        "uneven": {"train": (inputs, targets[:-1])},
        "empty": {"train": (inputs[:0], targets[:0])},
        "loader": {"train": torch.utils.data.DataLoader(Samples(inputs, targets))},
        "words": {"train": (inputs, np.array(["a"] * 20))},
        "no_target": {"train": Samples(inputs, targets, lambda x, y: {"x": x, "kind": y})},
        "nan": {"train": (inputs * torch.nan, targets)},
    }[what]


class MeanAndVariance(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, inputs):
        mean, spread = super().forward(inputs).unbind(1)
        return mean, 1 + nn.functional.softplus(spread)


class Moody(nn.Module):
    """Some batches leave one layer without a gradient."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.always(inputs) + (self.sometimes(inputs) if inputs[0, 0] > 0 else 0)


class LogitsThenLoss(nn.Sequential):
    def __init__(self):
        super().__init__(*net())

    def forward(self, inputs, answers):
        logits = super().forward(inputs)
        return logits, nn.functional.cross_entropy(logits, answers)
