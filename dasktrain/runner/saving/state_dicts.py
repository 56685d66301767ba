"""Saving the module or state dict that a function gives to `save_model`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dasktrain.errors import TrialError


def save_state_dict(model: Any, path: Path) -> None:
    if not isinstance(model, Mapping) and not hasattr(model, "state_dict"):
        raise TrialError(
            f"save_model takes a torch module, a state dict or a path, not a "
            f"{type(model).__name__}; write it to a file in trial.folder, and pass that"
        )
    import torch

    from dasktrain.training.modes import has_own_modes, weights_in

    def on_cpu(value: Any) -> Any:
        if isinstance(value, Mapping):
            # A state dict's `_metadata` holds its modules' versions, so it is kept.
            moved = copy.copy(value) if hasattr(value, "_metadata") else {}
            moved.update({key: on_cpu(item) for key, item in value.items()})  # type: ignore[attr-defined]
            return moved
        if type(value) in (list, tuple):
            return type(value)(map(on_cpu, value))
        if type(value).__module__ == "numpy":  # torch.load(weights_only=True) refuses arrays
            return torch.as_tensor(value)
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value

    state = model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.Module) and has_own_modes(model):
        state = weights_in(model, {})  # as in a new model, which is in training mode
    elif not isinstance(model, Mapping):
        state = model.state_dict()
    with path.open("wb") as file:  # given a path, torch would store the file's name inside it
        torch.save(on_cpu(state), file)
