"""Quicker forms than `vmap`'s of the operators that profiles of small models have shown up.

Each takes the operator's arguments, in which every tensor has a first axis for the place. It
returns the results in the same form, or `None` where it would not help.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from dasktrain.training.fusing.tape import aten

Results = list[Tensor] | None

_VECTOR = 16
"""A CPU's kernels are slow along an axis that has fewer numbers than one of its vectors."""
_NONE, _MEAN = 0, 1
"""torch's numbers for the reductions of a loss."""


def _is_short_and_last(tensor: Tensor, axis: int = -1) -> bool:
    is_last = tensor.ndim > 2 and axis in (-1, tensor.ndim - 2)
    return tensor.is_cpu and is_last and tensor.shape[-1] < _VECTOR


def _softmax(operator: Any, scores: Tensor, axis: int, to_float: bool) -> Results:
    if not _is_short_and_last(scores, axis):
        return None
    across = scores.flatten(1, -2).mT.contiguous()
    return [operator(across, 1, to_float).mT.contiguous().view(scores.shape)]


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
    aten._softmax.default: partial(_softmax, aten._softmax.default),
    aten._log_softmax.default: partial(_softmax, aten._log_softmax.default),
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
    aten.addmm.default: _linear,
    aten.nll_loss_forward.default: _nll,
    aten.nll_loss_backward.default: _nll_backward,
}
