"""Which tensors a model holds, and whether two models differ in nothing but their values."""

from __future__ import annotations

import hashlib
import io
import pickle
import weakref
from typing import Any, NamedTuple

import cloudpickle
from torch import Tensor, nn

from dasktrain.training.fusing.recording import unfusable


class Likeness(NamedTuple):
    digest: bytes
    """Equal for two models that one tape can stand for."""
    tensors: list[Tensor]
    """One for each storage: parameters, buffers, and any other that can be reached."""


def likeness_of(value: object) -> Likeness:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError, RuntimeError) as error:
        raise unfusable(
            f"the model holds what cannot be compared between trials ({error})"
        ) from None
    return Likeness(hashlib.sha256(file.getvalue()).digest(), pickler.tensors)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Its pickles are only compared, never loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[Any, int] = {}

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, Tensor):
            number = self._numbers.setdefault(each.untyped_storage(), len(self._numbers))
            if number == len(self.tensors):
                self.tensors.append(each)
            layout = (each.shape, each.stride(), each.storage_offset(), each.dtype, each.device)
            return str, (
                repr((number, layout, each.untyped_storage().nbytes(), each.requires_grad)),
            )
        if isinstance(each, nn.Module):
            # Hooks are filed under numbers that differ from one model to the next.
            state = {
                name: list(value.values())
                if "_hooks" in name and isinstance(value, dict)
                else value
                for name, value in vars(each).items()
            }
            return str, (type(each).__qualname__,), state
        if isinstance(each, weakref.ref):
            return str, (), [each()]
        return super().reducer_override(each)
