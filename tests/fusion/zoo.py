"""Models as people write them, with data for them. All sizes are odd, to leave remainders."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def _split(inputs, targets, train):
    return {"train": (inputs[:train], targets[:train]), "val": (inputs[train:], targets[train:])}


def points(rows=75):
    inputs = torch.randn(rows + 21, 7)
    return _split(inputs, (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0).long(), rows)


def amounts():
    inputs = torch.randn(96, 7)
    return _split(inputs, inputs[:, 0] * 2 + inputs[:, 1], 75)


def images():
    inputs = torch.randn(60, 1, 7, 7)
    return _split(inputs, (inputs[:, 0, :3].mean((1, 2)) > 0).long(), 43)


def words():
    inputs = torch.randint(1, 11, (60, 5))
    inputs[::3, -2:] = 0
    inputs[4] = 0  # attention has nothing to look at
    return _split(inputs, inputs[:, 0] % 3, 43)


def texts():
    inputs = torch.randint(1, 11, (60, 6))
    targets = inputs[:, 1:].clone()
    targets[::4, -1] = -100
    return _split(inputs[:, :-1], targets, 43)


class Records(torch.utils.data.Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        return {"left": self.inputs[row, :3], "right": self.inputs[row, 3:], "y": self.targets[row]}


def records():
    return {name: Records(*split) for name, split in points().items()}


def jitter(inputs):
    return inputs + 0.1 * random.random() + 0.1 * np.random.rand() + 0.1 * torch.rand(())


def mlp(dropout=0.0, outputs=3):
    return nn.Sequential(nn.Linear(7, 13), nn.GELU(), nn.Dropout(dropout), nn.Linear(13, outputs))


class Narrow(nn.Linear):
    """Its activations are as large as the targets, which must not be given their memory."""

    def __init__(self):
        super().__init__(7, 1)

    def forward(self, x):
        y = super().forward(x)
        return sum([y.sin(), y.cos(), y.tanh(), y.sigmoid()])


def normed():
    layers = (nn.Linear(7, 13, bias=False), nn.BatchNorm1d(13), nn.SiLU(inplace=True))
    return nn.Sequential(*layers, nn.Linear(13, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 3))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(1, 5, 3, padding=1),
            nn.Conv2d(5, 5, 3, 1, 1, bias=False),
        )
        self.norm, self.drop, self.head = nn.BatchNorm2d(5), nn.Dropout2d(0.2), nn.Linear(45, 2)

    def forward(self, x):
        x = functional.relu(self.first(x))
        y = self.norm(self.second(x))
        y += x
        return self.head(self.drop(functional.max_pool2d(y, 2)).view(x.size(0), -1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(11, 6, padding_idx=0), nn.Embedding(5, 6)
        self.layer = nn.TransformerEncoderLayer(6, 2, 9, dropout=0.0, batch_first=True)
        self.head = nn.Linear(6, 3)

    def forward(self, words):
        x = self.embed(words) + self.place(torch.arange(words.shape[1], device=words.device))
        return self.head(self.layer(x, src_key_padding_mask=words == 0)[:, 0])


class Decoder(nn.Module):
    """With tied weights, and a mask that torch reads in Python to see whether it is causal."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(6, 2, 9, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))

    def forward(self, words):
        return self.head(self.layers(self.embed(words), mask=self.mask))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(11, 5, batch_first=True), nn.GRU(5, 3, batch_first=True)

    def forward(self, words):
        states, _ = self.lstm(functional.one_hot(words, 11).float())
        return self.gru(states)[1][-1]


class Odd(nn.Module):
    """A random attribute that is no buffer, frozen and unused layers, a hook, and writing in."""

    def __init__(self):
        super().__init__()
        self.projection = torch.randn(7, 4)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.middle = nn.utils.parametrizations.spectral_norm(nn.Linear(9, 5))
        self.head = nn.Linear(5, 3)
        self.head.register_forward_hook(lambda module, inputs, output: output * 0.5)

    def forward(self, x):
        features = torch.zeros(len(x), 9, device=x.device)
        features[:, :4] = self.frozen(torch.sin(x @ self.projection.to(x.device)))
        features[:, 4:] = x[:, [0, 2, 3, 5, 6]]
        self.looked_at = hidden = _Reversed.apply(self.middle(features))
        return self.head(torch.where(hidden > 0, hidden, hidden.exp() - 1))


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * -0.5


class Variational(nn.Module):
    """It takes a batch's keys, draws noise, and computes its own loss."""

    def __init__(self):
        super().__init__()
        self.encode, self.head = nn.Linear(7, 10), nn.Linear(5, 3)

    def forward(self, left, right, y):
        mean, spread = self.encode(torch.cat([left, right], 1)).chunk(2, 1)
        logits = self.head(mean + torch.randn_like(mean) * spread.sigmoid() * self.training)
        return {"loss": functional.cross_entropy(logits, y) + mean.pow(2).mean(), "logits": logits}


class Apart(nn.Linear):
    """Each seed gives it another plain number."""

    def __init__(self):
        super().__init__(7, 3)
        self.gain = 1 + random.random()

    def forward(self, x):
        return super().forward(x) * self.gain


def _halve_gradient(parameter):
    parameter.grad.mul_(0.5)


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.LazyLinear(7), mlp()

    def forward(self, x):
        x = self.first(x)
        x = x - torch.distributions.Normal(x.mean(), 2.0).log_prob(x)
        return checkpoint(self.rest, x, use_reentrant=True) if x.requires_grad else self.rest(x)


def bert():
    import transformers

    sizes = {"hidden_size": 6, "num_attention_heads": 2, "intermediate_size": 9}
    config = transformers.BertConfig(vocab_size=11, num_hidden_layers=1, num_labels=3, **sizes)
    return transformers.BertForSequenceClassification(config)


def padded_words():
    return {
        name: [
            {"input_ids": x, "attention_mask": (x > 0).long(), "labels": y}
            for x, y in zip(*split, strict=True)
            if x.any()
        ]
        for name, split in words().items()
    }


class Reading(nn.Linear):
    """Python reads a buffer that differs by seed, and each seed has its own mask of gradients."""

    def __init__(self):
        super().__init__(7, 3)
        self.register_buffer("gain", torch.rand(()))
        self.register_buffer("mean", torch.zeros(7))
        mask = torch.rand(3, 7) > 0.5
        self.weight.register_hook(lambda gradient: gradient * mask.to(gradient.device))
        self.bias.register_post_accumulate_grad_hook(_halve_gradient)

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.mean) * float(self.gain + 1)


class Merging(nn.Linear):
    """As low-rank adapters do, it adds its correction to its weight for evaluation."""

    def __init__(self):
        super().__init__(7, 3)
        self.weight.requires_grad_(False)
        self.correction, self.is_merged = nn.Parameter(torch.zeros(3, 7)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += self.correction.data * (-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.correction.T)


def yes_or_no():
    return {name: (x, (y > 0).float()) for name, (x, y) in points(600).items()}


def probability():
    return nn.Sequential(mlp(dropout=0.5, outputs=1), nn.Sigmoid())


def with_an_unknown_word():
    data = words()
    inputs, targets = (each.repeat(3, *[1] * (each.ndim - 1)) for each in data["val"])
    inputs[20, 0] = 12  # in no batch that is recorded
    return data | {"val": (inputs, targets)}


class Unfusable(nn.Linear):
    def __init__(self, how):
        super().__init__(7, 3)
        self.how, self.calls, self.carried = how, 0, None
        self.register_buffer("mean", torch.zeros(7))
        self.dice, self.counts, self.is_set = np.random.default_rng(0), {"epochs": 0}, False

    def train(self, mode=True):
        self.counts["epochs"] += mode and self.how == "epochs"
        return super().train(mode)

    def forward(self, x):
        match self.how:
            case "branch" if x.sum() > 0:
                x = x * 2
            case "numpy":
                x = torch.from_numpy(np.tanh(x.numpy()))
            case "list":
                x = x * torch.tensor([x.max(), x.min()]).sum()
            case "mask":
                x = x - x[x > 0].mean()
            case "random":
                x = x * random.random()
            case "counter":
                self.calls += 1
            case "buffer":
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            case "carried" if self.training:
                x = x if self.carried is None else x + self.carried
                self.carried = x.mean(0)
            case "own dice" if self.dice.random() < 1e-9:
                x = -x
            case "old constructor":
                x = x / torch.Tensor([x.abs().max()])
            case "recomputed":
                return checkpoint(self._with_dropout, x, use_reentrant=False)
            case "first batch" if not self.is_set:
                self.bias.data.copy_(x.mean(0)[:3])
                self.is_set = True
            case "read and written" if self.mean[0].item() == 0:
                self.mean.fill_(1)
            case "generator":
                x = x + torch.randn(7, generator=torch.Generator().manual_seed(1))
        return super().forward(x)

    def _with_dropout(self, x):
        return super().forward(functional.dropout(x))


class _Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(*points()["train"], strict=True)


def stream():
    return {"train": _Stream(), "val": points()["val"]}


def cropped(samples):
    """As padding to the longest does, this gives batches of several lengths."""
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs[:, : 3 + int(inputs[0, 0]) % 3], targets
