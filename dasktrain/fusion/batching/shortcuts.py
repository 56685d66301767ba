"""Hand-written batching rules for operators where `vmap`'s rule is slow or unsafe.

Each rule takes the operator's arguments, with the slot as the first axis of every tensor. It
returns the results in the same form, or `None` if it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.tracing.trace import Operation, aten

Results = list[Tensor] | None

_VECTOR = 16
"""CPU kernels are slow along an axis that is shorter than a SIMD vector of this length."""
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_MANY_PIXELS = 1 << 16
_NONE, _MEAN = 0, 1
"""ATen's codes for a loss's `reduction`."""


def is_quicker_slot_by_slot(operation: Operation, device: torch.device) -> bool:
    """Whether this is a large CPU convolution, which is faster while one model stays in cache."""
    if device.type != "cpu" or operation.operator not in _CONVOLUTIONS:
        return False
    values = (*operation.values, *filter(None, operation.results))
    return max(math.prod(value.shape) for value in values) > _MANY_PIXELS


def _is_short_and_last(tensor: Tensor, axis: int = -1) -> bool:
    is_last = tensor.ndim > 2 and axis in (-1, tensor.ndim - 2)
    return tensor.is_cpu and is_last and tensor.shape[-1] < _VECTOR


def _softmax(operator: Any, scores: Tensor, axis: int, to_float: bool) -> Results:
    if not _is_short_and_last(scores, axis):
        return None
    across = scores.flatten(1, -2).mT.contiguous()
    return [operator(across, 1, to_float).mT.contiguous().view(scores.shape)]


def _attention_softmax(scores: Tensor, axis: int, dtype: Any = None) -> Results:
    """A softmax that, like torch's attention softmax, gives zeros for a fully masked row."""
    if dtype is not None or not _is_short_and_last(scores, axis):
        return None
    across = scores.flatten(1, -2).mT.contiguous()
    shares = across.softmax(1).masked_fill_(across.amax(1, keepdim=True) == -math.inf, 0)
    return [shares.mT.contiguous().view(scores.shape)]


def _max_pool(images: Tensor, *settings: Any) -> Results:
    """Max-pool in channels-last layout, in which the CPU kernel vectorises over channels."""
    if not images.is_cpu or images.ndim != 5:
        return None
    planes = images.flatten(1, 2).contiguous(memory_format=torch.channels_last)
    pooled = aten.max_pool2d_with_indices(planes, *settings)
    return [each.contiguous().unflatten(1, images.shape[1:3]) for each in pooled]


def _softmax_backward(gradient: Tensor, output: Tensor, axis: int, dtype: Any) -> Results:
    if not _is_short_and_last(output, axis):
        return None
    product = gradient * output
    return [product.addcmul_(output, product.sum(-1, keepdim=True), value=-1)]


def _log_softmax_backward(gradient: Tensor, output: Tensor, axis: int, dtype: Any) -> Results:
    if not _is_short_and_last(output, axis):
        return None
    return [gradient.addcmul(output.exp(), gradient.sum(-1, keepdim=True), value=-1)]


def _linear(bias: Tensor, inputs: Tensor, weights: Tensor, **factors: Any) -> Results:
    if factors or bias.ndim != 2 or not _is_short_and_last(weights):
        return None
    return [weights.mT.bmm(inputs.mT).add_(bias[..., None]).mT]


def _embedding(table: Tensor, words: Tensor, *options: Any) -> Results:
    """Embed by `gather`. With `vmap`, an out-of-range index would read another slot's table."""
    rows = words.reshape(len(words), -1, 1).long().expand(-1, -1, table.shape[-1])
    return [table.gather(1, rows).view(*words.shape, -1)]


def _nll(scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int) -> Results:
    if weight is not None or reduction != _MEAN or scores.ndim != 3:
        return None
    each, _ = aten.nll_loss_forward(scores.flatten(0, 1), labels.flatten(), None, _NONE, ignored)
    count = (labels != ignored).sum(1, dtype=scores.dtype)
    return [each.view(labels.shape).sum(1).div_(count), count]


def _nll_backward(
    gradient: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Results:
    if weight is not None or reduction != _MEAN or scores.ndim != 3:
        return None
    each = (gradient / count)[:, None].expand(labels.shape).flatten()
    flat = (scores.flatten(0, 1), labels.flatten())
    return [aten.nll_loss_backward(each, *flat, None, _NONE, ignored, count[0]).view(scores.shape)]


SHORTCUTS: dict[Any, Callable[..., Results]] = {
    torch_internals.softmax: partial(_softmax, torch_internals.softmax),
    torch_internals.log_softmax: partial(_softmax, torch_internals.log_softmax),
    torch_internals.safe_softmax: _attention_softmax,
    aten.max_pool2d_with_indices.default: _max_pool,
    torch_internals.softmax_backward: _softmax_backward,
    torch_internals.log_softmax_backward: _log_softmax_backward,
    aten.embedding.default: _embedding,
    aten.addmm.default: _linear,
    aten.nll_loss_forward.default: _nll,
    aten.nll_loss_backward.default: _nll_backward,
}
