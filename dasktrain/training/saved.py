"""Rebuilding a finished model from its record, without the data."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dasktrain.errors import InputError, TrialError
from dasktrain.protocol.trial_files import MODEL_FILE
from dasktrain.training.loading.facts import facts_asked_by
from dasktrain.training.models import build_model, model_factory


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
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        model = build_model(desc["model"], about.get("facts", {}))
    load_weights(model, weights)
    return model.cpu().eval()
