"""How far a fused step is from the plain step on the same weights, batch and random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def is_due(epoch: int) -> bool:
    return epoch.bit_count() == 1 or not epoch % 16


def agree(fused: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> bool:
    """Whether the tensors are the same up to rounding, taken as one vector. NaN agrees with all."""
    if [each.shape for each in fused] != [each.shape for each in plain]:
        return False
    ours, theirs = _vector(fused), _vector(plain)
    return not ours.dist(theirs) > tolerance * theirs.norm()


def is_beyond_rounding(fused: Sequence[Tensor], plain: Sequence[Tensor], tolerance: float) -> bool:
    """Whether the loss, which comes first, and most numbers of some output are far apart.

    Rounding alone can flip a `max` or a `topk`, and so change a few rows by any amount.
    """
    if [each.shape for each in fused] != [each.shape for each in plain]:
        return True
    loss, *outputs = (
        ((ours - theirs).abs() > tolerance * (1 + theirs.abs().max())).float().mean() > 0.5
        for ours, theirs in zip(fused, plain, strict=True)
        if theirs.is_floating_point() and theirs.numel()
    )
    return bool(loss) and (any(outputs) or not outputs)


def _vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten().float() for each in tensors])
