"""Calling the model on a batch's inputs, whatever their form, at the trial's precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dasktrain.data.nested import map_tensors, tensors_in
from dasktrain.data.splits import TARGET_KEYS
from dasktrain.errors import TrialError
from dasktrain.training.components import is_required, parameters_of

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_HALF = tuple(_AUTOCAST.values())


def weight_dtype(model: nn.Module) -> torch.dtype:
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    return next(floats, torch.float32)


class BatchAxis:
    """Restores the batch axis that a model's `.squeeze()` drops from a batch of one row."""

    def __init__(self, ndims: list[int] | None, *, has_own_loss: bool) -> None:
        self.ndims = ndims
        """How many axes each output has, once a batch of several rows has been seen."""
        self._has_own_loss = has_own_loss

    def restore(self, outputs: Any, rows: int) -> Any:
        if rows > 1:
            if self.ndims is None:
                self.ndims = [each.ndim for each in tensors_in(outputs)]
            return outputs
        if self.ndims is not None:
            usual = iter(self.ndims)
            return map_tensors(lambda t: t[None] if next(usual, 0) == t.ndim + 1 else t, outputs)
        lacks_axis = isinstance(outputs, Tensor) and outputs.ndim < 2 and outputs.shape != (1,)
        return outputs[None] if lacks_axis and not self._has_own_loss else outputs


@dataclass(eq=False)
class Forward:
    """Runs `model` through `call`, which is the model or its compiled or DDP wrapper."""

    model: nn.Module
    call: Callable[..., Any]
    precision: str
    device: torch.device
    batch_axis: BatchAxis

    def __call__(self, inputs: Any, rows: int, labels: Any = None) -> Any:
        """The model's outputs, with half-precision tensors cast to the float32 that losses need.

        `labels` are for a model that computes its own loss.
        """
        call = self.call if labels is None else self._with_labels(labels)
        if self.precision not in _AUTOCAST:
            outputs = self._apply(call, inputs)
        else:
            with torch.autocast(self.device.type, _AUTOCAST[self.precision]):
                outputs = self._apply(call, inputs)
        return self.batch_axis.restore(map_tensors(_half_to_float32, outputs), rows)

    def _with_labels(self, labels: Any) -> Callable[..., Any]:
        """Pass the labels under the name that `forward` has for them, or else after the inputs."""
        names, _, takes_kwargs = self._signature
        name = next((key for key in TARGET_KEYS if key in names), None)

        def call(*arguments: Any, **keywords: Any) -> Any:
            takes_another = not keywords and len(names) - takes_kwargs > len(arguments)
            if takes_another and not name:
                return self.call(*arguments, labels)
            if name or takes_kwargs:
                return self.call(*arguments, **keywords, **{name or "labels": labels})
            raise TrialError(
                "trainer.loss is model, but the model's forward takes no labels; name that "
                f"parameter one of: {', '.join(TARGET_KEYS)}"
            )

        return call

    def _apply(self, call: Callable[..., Any], inputs: Any) -> Any:
        """Call the model, unpacking a mapping or a sequence of inputs if its `forward` allows."""
        if isinstance(inputs, Tensor):
            return call(inputs)
        names, required, takes_kwargs = self._signature
        if isinstance(inputs, Mapping):
            if takes_kwargs and (len(inputs) > 1 or not required):
                return call(**inputs)
            if named := {key: value for key, value in inputs.items() if key in names}:
                return call(**named)
            if len(inputs) == 1:
                return call(*inputs.values())
        elif isinstance(inputs, (tuple, list)) and (len(names) >= len(inputs) or not required):
            return call(*inputs)
        return call(inputs)

    @cached_property
    def _signature(self) -> tuple[set[str], int, bool]:
        """The parameter names of `forward`, how many are required, and if it has `**kwargs`."""
        parameters = (parameters_of(self.model.forward) or {}).values()
        return (
            {each.name for each in parameters},
            sum(map(is_required, parameters)),
            any(each.kind is each.VAR_KEYWORD for each in parameters),
        )


def _half_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
