"""What a module or a callback collects in its attributes during an epoch.

Lightning has users append each step's output to a list, and reduce it at the epoch's end. After a
restart that list would be short, or empty, which most reductions refuse.
"""

from __future__ import annotations

import io
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer

_SEQUENCES, _MAPPINGS = (list, tuple, set), (dict, defaultdict)


class Collected:
    """Made as an epoch's batches begin. It keeps the attributes that are empty or zero then."""

    def __init__(self, trainer: Trainer) -> None:
        self._device = trainer.strategy.root_device
        self._owners: dict[str, object] = {"module": trainer.lightning_module}
        for number, callback in enumerate(trainer.callbacks):  # type: ignore[attr-defined]
            if type(callback).__module__.partition(".")[0] not in ("lightning", "dasktrain"):
                self._owners[f"{number} {type(callback).__name__}"] = callback
        inherited = vars(LightningModule()).keys()
        self._left_out = {
            key: inherited | {name for name, value in vars(owner).items() if not _is_empty(value)}
            for key, owner in self._owners.items()
        }

    def state(self) -> bytes:
        state = {
            (key, name): value
            for key, owner in self._owners.items()
            for name, value in vars(owner).items()
            if name not in self._left_out[key] and not _is_empty(value) and _is_data(value)
        }
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    def restore(self, state: bytes) -> None:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._device)

        values = torch.load(io.BytesIO(state), place, weights_only=False)
        for (key, name), value in values.items():
            if key in self._owners:
                setattr(self._owners[key], name, value)


def _is_empty(value: Any) -> bool:
    if type(value) in _SEQUENCES + _MAPPINGS:
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    if type(value) is torch.Tensor:
        return not value.is_meta and value.layout == torch.strided and not value.any()
    if type(value) is np.ndarray:
        return value.dtype.kind in "biuf" and not value.any()
    return value is None or (type(value) in (int, float) and value == 0)


def _is_data(value: Any) -> bool:
    """Whether a copy is as good as `value`, which that of a parameter or a module is not."""
    if type(value) in _MAPPINGS:
        is_picklable = getattr(value, "default_factory", None) in (None, int, float, list, dict)
        return is_picklable and all(map(_is_data, value.items()))
    if type(value) in _SEQUENCES:
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)
