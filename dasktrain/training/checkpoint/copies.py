"""Copies of live state on the CPU, which training cannot change while they are written."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

Frozen = tuple[bytes, list[Tensor]]
"""A pickle that refers to its tensors by number, and those tensors."""


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's state dict. Tied weights stay tied."""
    weights = model.state_dict()
    copies: dict[object, Any] = {}
    for name, value in list(weights.items()):
        is_plain = type(value) is Tensor and value.layout == torch.strided and value.numel()
        key = (value.data_ptr(), value.shape, value.stride(), value.dtype) if is_plain else name
        if key not in copies:
            copies[key] = _on_cpu(value) if isinstance(value, Tensor) else thaw(freeze(value))
        weights[name] = copies[key]
    return weights


def freeze(value: Any) -> Frozen:
    """A deep copy of any object, which remembers which of its tensors were on a GPU."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def thaw(frozen: Frozen, device: torch.device | None = None) -> Any:
    """Rebuild a frozen object, and move the tensors that were on a GPU to `device`."""
    return _Unpickler(frozen, device).load()


_Reference = tuple[int, bool, bool | None]
"""A tensor's number, whether it was on a GPU, and for a parameter its `requires_grad`."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}

    def persistent_id(self, each: Any) -> _Reference | None:
        if not isinstance(each, Tensor):
            return None
        if each not in self._numbers:
            self._numbers[each] = len(self.tensors)
            self.tensors.append(_on_cpu(each))
        trains = each.requires_grad if isinstance(each, nn.Parameter) else None
        return self._numbers[each], each.device.type != "cpu", trains


class _Unpickler(pickle.Unpickler):
    def __init__(self, frozen: Frozen, device: torch.device | None) -> None:
        super().__init__(io.BytesIO(frozen[0]))
        self._tensors, self._device = frozen[1], device
        self._thawed: dict[int, Tensor] = {}

    def persistent_load(self, reference: _Reference) -> Tensor:
        number, was_on_gpu, trains = reference
        if number not in self._thawed:
            tensor = self._tensors[number]
            tensor = tensor.to(self._device) if was_on_gpu and self._device else tensor
            self._thawed[number] = tensor if trains is None else nn.Parameter(tensor, trains)
        return self._thawed[number]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
