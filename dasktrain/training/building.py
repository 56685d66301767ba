"""Building a desc's model, and loading a saved one without its data."""

from __future__ import annotations

import functools
import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.spec.schema.data import CnnModel, builtin_model
from dasktrain.spec.schema.settings import Component
from dasktrain.training.components import find_reference, parameters_of
from dasktrain.training.models import BUILTIN

FACTS = (
    *("input_shape", "num_outputs", "num_classes", "classes"),
    *("vocabulary", "embedding_dim", "target_mean", "target_std"),
)
"""A model factory gets these facts about the data by having a parameter of the same name."""


def model_factory(model: str | Mapping[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class or function that builds a desc's `model`, and the desc's arguments for it."""
    component = Component.model_validate(model)
    if settings := builtin_model(model):
        return functools.partial(BUILTIN[component.type], settings), {}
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
    shape = list(facts.get("input_shape", ()))
    if isinstance(builtin_model(model), CnnModel) and len(shape) not in (2, 3):
        raise TrialError(f"model: cnn needs [channels, height, width], not {shape}")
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
