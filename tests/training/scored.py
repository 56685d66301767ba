"""The user's code of the tests of scores: models whose outputs are known, and awkward data."""

from pathlib import Path

import torch
from torch import nn

CLASSES = 4


class Fixed(nn.Module):
    """Returns its inputs in the form that a case asks for. Its weight never moves."""

    def __init__(self, form="plain"):
        super().__init__()
        self.form, self.unused = form, nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        outputs = inputs + 0 * self.unused
        return {
            "plain": lambda: outputs,
            "squeezed": lambda: outputs.squeeze(),
            "classes second": lambda: outputs.transpose(1, 2),
            "flattened": lambda: outputs.flatten(0, 1),
        }[self.form]()


def samples(seed, rows, task, lengths, ignored):
    """A list of (outputs, targets). With `lengths`, each is a sequence of a length among those."""
    generator, found = torch.Generator().manual_seed(seed), []
    for row in range(rows):
        shape = (lengths[row % len(lengths)],) if lengths else ()
        outputs = torch.randn(*shape, CLASSES if task == "classes" else 1, generator=generator)
        if task == "regression":
            targets = torch.randn(shape, generator=generator)
        else:
            targets = torch.randint(CLASSES if task == "classes" else 2, shape, generator=generator)
        if ignored is not None and row:
            targets = targets.masked_fill(torch.rand(shape, generator=generator) < 0.4, ignored)
        found.append((outputs, targets))
    return found


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def data(**arguments):
    return dict.fromkeys(("train", "val"), Rows(samples(**arguments)))


def pad(batch, label):
    outputs, targets = zip(*batch, strict=True)
    padded = nn.utils.rnn.pad_sequence
    return padded(outputs, batch_first=True), padded(targets, batch_first=True, padding_value=label)


def tokens(length):
    inputs = torch.randint(10, (200, length))
    return {"train": (inputs, inputs.clone())}


def tags():
    inputs = torch.randint(10, (200, 7))
    return {"train": (inputs, inputs % 4)}


def tagger(num_classes, num_outputs):
    assert num_classes == num_outputs
    return nn.Embedding(10, num_classes)


def copier():
    return nn.Embedding(10, 10)


class Backbone(nn.Module):
    def __init__(self, pretrained=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3))
        if pretrained:
            self.eval()

    def forward(self, inputs):
        return self.head(self.body(inputs))


class ThawAt:
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_start(self, training):
        training.model.body.requires_grad_(training.epoch >= self.epoch)


def warm_up(optimizer, warmup_steps, start=0):
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(1, (n + start) / warmup_steps)
    )


def sparse():
    import scipy.sparse

    return {"train": (scipy.sparse.random(100, 4, 0.5, format="csr"), torch.arange(100) % 2)}


def rare():
    return {"train": (torch.randn(200, 4), (torch.arange(200) < 2).long() * 2 + torch.arange(200) % 2 * (torch.arange(200) >= 2))}  # fmt: skip


def switched(bias=True, mode=False):
    return nn.Linear(4, 3, bias=bias)


def segments(shape):
    inputs = torch.randint(10, shape)
    return {"train": (inputs, (inputs % 3).masked_fill(inputs == 9, 255))}


def coin_flips(file, own_test=False, lazy=False):
    """As many rows as `file` says. A longer file begins with the rows of a shorter one."""
    count, dice = int(Path(file).read_text()), torch.Generator().manual_seed(0)
    inputs = torch.randn(500, 4, generator=dice)[:count]
    targets = torch.randint(2, (500,), generator=dice)[:count]
    if lazy:
        return {"train": Rows(list(zip(inputs, targets, strict=True)))}
    if not own_test:
        return {"train": (inputs, targets)}
    parts = torch.randperm(count).chunk(3)
    names = ("train", "val", "test")
    return {name: (inputs[rows], targets[rows]) for name, rows in zip(names, parts, strict=True)}


def rare_zeros():
    return {"train": (torch.randn(200, 4), (torch.arange(200) % 20 > 0).long())}
