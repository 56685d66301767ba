"""The built-in models. They need only torch, so `dasktrain export` copies this file as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from dasktrain.spec.schema.data import CnnModel, LstmModel, MlpModel


class Head(nn.Linear):
    """An output layer that rescales by the targets' `std` and `mean`, if it is given a mean.

    A regression model thus starts at the scale of its targets, whatever their unit.
    """

    def __init__(self, inputs: int, outputs: int, mean: float | None, std: float | None) -> None:
        super().__init__(inputs, outputs)
        self.mean, self.std = mean, std

    def forward(self, input: Tensor) -> Tensor:
        outputs = super().forward(input)
        if self.mean is None:
            return outputs
        std: Any = self.std  # a caller may have replaced the number by a tensor
        scaled: Tensor = outputs.float() * (std if isinstance(std, Tensor) else std or 1.0)
        return scaled + self.mean


class AsFloat(nn.Module):
    """Casts integer inputs, such as counts or bytes, to float, and reshapes each row to `shape`."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs if inputs.is_floating_point() else inputs.float()).reshape(-1, *self.shape)


def mlp(
    settings: MlpModel,
    input_shape: Sequence[int],
    num_outputs: int,
    target_mean: float | None = None,
    target_std: float | None = None,
) -> nn.Module:
    size = math.prod(input_shape)
    layers: list[nn.Module] = [AsFloat([size])]
    for _ in range(settings.depth):
        layers += [nn.Linear(size, settings.width), nn.ReLU(), nn.Dropout(settings.dropout)]
        size = settings.width
    return nn.Sequential(*layers, Head(size, num_outputs, target_mean, target_std))


def cnn(
    settings: CnnModel,
    input_shape: Sequence[int],
    num_outputs: int,
    target_mean: float | None = None,
    target_std: float | None = None,
) -> nn.Module:
    channels, height, width = (1, *input_shape)[-3:]
    layers: list[nn.Module] = [AsFloat([channels, height, width])]
    for block in range(settings.depth):
        out_channels = settings.width * 2**block
        # Unlike batch norm, group norm gives the same result however a batch is split up.
        layers += [
            nn.Conv2d(channels, out_channels, 3, padding=1),
            nn.GroupNorm(1, out_channels),
            nn.ReLU(),
        ]
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
        channels, height, width = out_channels, -(-height // 2), -(-width // 2)
    height, width = min(height, 4), min(width, 4)
    layers += [AveragePool((height, width)), nn.Flatten(), nn.Dropout(settings.dropout)]
    head = Head(channels * height * width, num_outputs, target_mean, target_std)
    return nn.Sequential(*layers, head)


class Lstm(nn.Module):
    """An LSTM over word indices, where 0 is padding, with max pooling over the sequence."""

    def __init__(
        self,
        settings: LstmModel,
        vocabulary: Sequence[str],
        num_outputs: int,
        embedding_dim: int | None = None,
        target_mean: float | None = None,
        target_std: float | None = None,
    ) -> None:
        super().__init__()
        size = settings.embedding_dim or embedding_dim or 64
        self.embedding = nn.Embedding(len(vocabulary), size, padding_idx=0)
        self.lstm = nn.LSTM(
            size,
            settings.width,
            settings.depth,
            batch_first=True,
            bidirectional=settings.bidirectional,
        )
        self.dropout = nn.Dropout(settings.dropout)
        features = settings.width * (2 if settings.bidirectional else 1)
        self.head = Head(features, num_outputs, target_mean, target_std)

    def forward(self, words: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(words)))
        # LSTM outputs are at least -1, so padding filled with -1 never raises the maximum.
        pooled = torch.amax(states.masked_fill((words == 0).unsqueeze(-1), -1.0), dim=1)
        outputs: Tensor = self.head(self.dropout(pooled))
        return outputs


BUILTIN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "lstm": Lstm}


class AveragePool(nn.AdaptiveAvgPool2d):
    """Adaptive pooling that also works under `deterministic`, where a GPU refuses torch's own."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(input)
        sizes: Any = self.output_size
        for axis, count in zip((-2, -1), sizes, strict=True):
            size = input.shape[axis]
            ends = [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            means = [input.narrow(axis, start, end - start).mean(axis) for start, end in ends]
            input = torch.stack(means, axis)
        return input
