"""The built-in models, building a desc's model, and loading a saved one without its data."""

from __future__ import annotations

import functools
import json
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.spec.schema.data import CnnModel, LstmModel, MlpModel, builtin_model
from dasktrain.spec.schema.settings import Component
from dasktrain.training.components import find_reference, parameters_of

FACTS = (
    *("input_shape", "num_outputs", "num_classes", "classes"),
    *("vocabulary", "embedding_dim", "target_mean", "target_std"),
)
"""A model factory gets these facts about the data by having a parameter of the same name."""


def model_factory(model: str | Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or function that builds a desc's `model`, and the desc's arguments for it."""
    component = Component.model_validate(model)
    if settings := builtin_model(model):
        return functools.partial(_BUILTIN[component.type], settings), {}
    return find_reference("model", component.type), component.arguments


def facts_asked_by(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, bool]:
    """The facts that `factory` asks for, each mapped to whether it is required.

    A parameter asks for a fact if `arguments` does not set it, and it has either no default
    (required) or the default `None` (optional).
    """
    return {
        name: parameter.default is not None
        for name, parameter in (parameters_of(factory) or {}).items()
        if name in FACTS
        and name not in arguments
        and (parameter.default is None or parameter.default is parameter.empty)
    }


def build_model(model: str | Mapping[str, Any], facts: Mapping[str, Any]) -> nn.Module:
    """Build a desc's `model`. `facts` are the factory's arguments that describe the data."""
    factory, arguments = model_factory(model)
    if "input_shape" in facts:
        facts = {**facts, "input_shape": tuple(facts["input_shape"])}
    built = factory(**{**facts, **arguments})
    if not isinstance(built, nn.Module):
        raise TrialError(f"model: it returned a {type(built).__name__}, not a torch.nn.Module")
    return built


def read_model_file(folder: Path) -> dict[str, Any]:
    """The contents of `model.json`. Empty if it is missing, as for weights from other code."""
    path = folder / MODEL_FILE
    about: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    return about


def load_weights(model: nn.Module, path: Path) -> None:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise TrialError(f"{path} is damaged, or is no plain state dict: {error}") from None
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise TrialError(f"the weights in {path.name} do not fit the model: {error}") from None


def load_model(desc: Mapping[str, Any], weights: Path, folder: Path) -> nn.Module:
    """The model of a record, on the CPU and in evaluation mode."""
    about = read_model_file(folder)
    if not about and any(facts_asked_by(*model_factory(desc["model"])).values()):
        raise InputError(f"{folder / MODEL_FILE} is missing; the model cannot be made without it")
    with torch.random.fork_rng(devices=[]):  # preserve the caller's RNG state
        model = build_model(desc["model"], about.get("facts", {}))
    load_weights(model, weights)
    return model.cpu().eval()


def copy_vectors(model: nn.Module, words: int, positions: Tensor, vectors: Tensor) -> None:
    """Copy pretrained `vectors` into rows `positions` of the first embedding with `words` rows."""
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.num_embeddings == words:
            if module.embedding_dim != vectors.shape[1]:
                raise TrialError(
                    f"data.vectors has {vectors.shape[1]} numbers for each word, "
                    f"but the model's embedding has {module.embedding_dim}"
                )
            module.weight.detach()[positions] = vectors.to(module.weight.dtype)
            return
    raise TrialError(f"data.vectors has no effect: the model has no embedding with {words} rows")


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
    if len(input_shape) not in (2, 3):
        raise TrialError(f"model: cnn needs [channels, height, width], not {list(input_shape)}")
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


_BUILTIN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn": cnn, "lstm": Lstm}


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
