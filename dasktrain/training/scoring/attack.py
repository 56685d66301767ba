"""Adversarial examples, by projected gradient descent in the L-inf norm (Madry et al., 2018)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dasktrain.data.nested import map_tensors, tensors_in
from dasktrain.data.splits import Batch
from dasktrain.errors import TrialError
from dasktrain.spec.schema.trainer import Adversarial
from dasktrain.training.forward import Forward
from dasktrain.training.modes import modes_of, set_modes
from dasktrain.training.scoring.task import Task


def attacked(batch: Batch, settings: Adversarial, forward: Forward, task: Task) -> Batch:
    """`batch` with its inputs perturbed, by at most `eps` each, to raise the loss."""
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
    perturbed = (
        clean + torch.empty_like(clean).uniform_(-eps, eps) if settings.random_start else clean
    )
    perturbed = perturbed.clamp(low, high)

    # Attack in evaluation mode, so that batch norm statistics stay unchanged and the attack is not
    # fitted to one dropout mask.
    modes = modes_of(forward.model)
    forward.model.eval()
    # cuDNN has no backward pass for a recurrent layer in evaluation mode.
    recurrent = any(isinstance(module, torch.nn.RNNBase) for module in forward.model.modules())
    cudnn_was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = cudnn_was_enabled and not recurrent
    try:
        with torch.enable_grad():
            for _ in range(settings.steps):
                perturbed.requires_grad_()
                loss, *_ = task.run(forward, batch._replace(inputs=with_input(perturbed.clone())))
                # Scale the loss up, or fp16 would round the gradient of a batch's mean to zero.
                # Only the gradient's sign is used, so the scale changes nothing else.
                (gradient,) = torch.autograd.grad(loss * len(clean), perturbed)
                perturbed = (perturbed.detach() + step * gradient.sign()).clamp(low, high)
    finally:
        torch.backends.cudnn.enabled = cudnn_was_enabled
        set_modes(forward.model, modes)
    return batch._replace(inputs=with_input(perturbed))


def check_range(batch: Batch, settings: Adversarial) -> None:
    """Refuse inputs outside `settings.range`: clamping would move them further than `eps`."""
    for tensor in tensors_in(batch.inputs):
        if settings.range and tensor.is_floating_point():
            low, high = float(tensor.min()), float(tensor.max())
            tolerance = 0.01 * (settings.range[1] - settings.range[0])
            if low < settings.range[0] - tolerance or high > settings.range[1] + tolerance:
                raise TrialError(
                    f"trainer.adversarial.range is {settings.range}, "
                    f"but the inputs reach from {low:.4g} to {high:.4g}"
                )
