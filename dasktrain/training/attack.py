"""Projected gradient descent in the maximum norm (Madry et al., 2018)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dasktrain.errors import TrialError
from dasktrain.spec.trainer import Adversarial
from dasktrain.training.data.batches import Batch
from dasktrain.training.forward import Forward
from dasktrain.training.nested import map_tensors, tensors_in
from dasktrain.training.scoring.task import Task


def is_attacked(settings: Adversarial, number: int) -> bool:
    """Whether a stage's batch `number`, from 0, is one of the evenly spread `share`."""
    return int((number + 1) * settings.share) > int(number * settings.share)


def attacked(batch: Batch, settings: Adversarial, forward: Forward, task: Task) -> Batch:
    """`batch` with the inputs, at most `eps` from its own, on which the loss was driven up."""
    floats = [tensor for tensor in tensors_in(batch.inputs) if tensor.is_floating_point()]
    if len(floats) != 1:
        raise TrialError(
            f"trainer.adversarial needs one floating-point input, and a batch has {len(floats)}"
        )
    clean = floats[0]

    def with_input(tensor: Tensor) -> Any:
        return map_tensors(lambda each: tensor if each is clean else each, batch.inputs)

    eps = settings.eps
    step = settings.step_size or 2 * eps / settings.steps
    low, high = clean - eps, clean + eps
    if settings.range:
        low, high = low.clamp(*settings.range), high.clamp(*settings.range)
    point = clean + torch.empty_like(clean).uniform_(-eps, eps) if settings.random_start else clean
    point = point.clamp(low, high)

    # The attack must neither move batch statistics nor aim at one draw of dropout.
    training = [module for module in forward.model.modules() if module.training]
    forward.model.eval()
    # cuDNN has no backward pass for a recurrent layer in evaluation mode.
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module in forward.model.modules())
    had_cudnn = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = had_cudnn and not recurrent
    try:
        with torch.enable_grad():
            for _ in range(settings.steps):
                point.requires_grad_()
                loss = task.loss(forward(with_input(point.clone())), batch.targets)
                # Only the sign counts, and fp16 would round the gradient of a mean to zero.
                (gradient,) = torch.autograd.grad(loss * len(clean), point)
                point = (point.detach() + step * gradient.sign()).clamp(low, high)
    finally:
        torch.backends.cudnn.enabled = had_cudnn
        for module in training:
            module.training = True
    return batch._replace(inputs=with_input(point))


def check_range(batch: Batch, settings: Adversarial) -> None:
    """Inputs outside `range` would be moved further than `eps`."""
    for tensor in tensors_in(batch.inputs):
        if settings.range and tensor.is_floating_point():
            low, high = float(tensor.min()), float(tensor.max())
            slack = 0.01 * (settings.range[1] - settings.range[0])
            if low < settings.range[0] - slack or high > settings.range[1] + slack:
                raise TrialError(
                    f"trainer.adversarial.range is {settings.range}, "
                    f"but the inputs reach from {low:.4g} to {high:.4g}"
                )
