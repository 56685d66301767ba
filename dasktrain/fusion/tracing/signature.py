"""A model's signature, which is equal for models that differ only in their tensors' values."""

from __future__ import annotations

import hashlib
import io
import pickle
import weakref
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from dasktrain.fusion import torch_internals
from dasktrain.fusion.refusal import unfusable


class Signature(NamedTuple):
    digest: bytes
    """A hash that is equal for two models that can share one trace."""
    tensors: list[Tensor]
    """One tensor per storage that the model holds: parameters, buffers and any others."""


def signature_of(value: object) -> Signature:
    pickler = _Pickler(describes_tensors=True)
    return Signature(pickler.digest_of(value), pickler.tensors)


def plain_digest(value: object) -> bytes:
    """A digest of all but the tensors in `value`."""
    return _Pickler(describes_tensors=False).digest_of(value)


def plain_state(model: nn.Module, loss: object) -> dict[str, object]:
    """Digests, by description, of the Python state that a forward pass must not change."""
    values = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in torch_internals.MODULE_REGISTRIES
    }
    named = {f"the model's attribute {name}": value for name, value in values.items()}
    state: dict[str, object] = {
        name: plain_digest(value) for name, value in (named | {"the loss": loss}).items()
    }
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        state[f"{name} for another tensor, and not in place"] = (tensor.untyped_storage(),)
    return state


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a model without its tensors' values, to hash it. The result is never loaded."""

    def __init__(self, *, describes_tensors: bool) -> None:
        self._file, self._describes_tensors = io.BytesIO(), describes_tensors
        super().__init__(self._file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[Any, int] = {}

    def digest_of(self, value: object) -> bytes:
        try:
            self.dump(value)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            cause = f"the model holds what cannot be compared between trials ({error})"
            raise unfusable(cause) from None
        return hashlib.sha256(self._file.getvalue()).digest()

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, Tensor):
            return self._reduced(each) if self._describes_tensors else (str, ())
        if isinstance(each, nn.Module):
            state = {
                name: _without_numbers(value) if "_hooks" in name else value
                for name, value in vars(each).items()
            }
            return str, (type(each).__qualname__,), state
        if isinstance(each, weakref.ref):
            return str, (), [each()]
        return super().reducer_override(each)

    def _reduced(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided:
            raise unfusable("the model holds a sparse tensor")
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(storage, len(self._numbers))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset(), storage.nbytes())
        kind = (tensor.dtype, tensor.device, tensor.requires_grad)
        hooks = torch_internals.gradient_hooks_of(tensor)
        return str, (repr((number, layout, kind)),), list(map(_without_numbers, hooks))


def _without_numbers(hooks: Any) -> Any:
    """A hook registry without its handle ids, which differ between equal models."""
    return list(hooks.values()) if isinstance(hooks, dict) else hooks
