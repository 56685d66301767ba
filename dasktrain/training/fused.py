"""A quicker step for torch's fused Adam, whose Python costs a small model more than its kernel."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, optim

_KERNELS = {optim.Adam: "_fused_adam_", optim.AdamW: "_fused_adamw_"}


def quick_step(optimizer: optim.Optimizer) -> Callable[[], None] | None:
    """What `optimizer.step` does, to the bit, but without hooks. `None` for other optimizers."""
    kernel = getattr(torch, _KERNELS.get(type(optimizer), ""), None)
    group, *others = optimizer.param_groups
    if kernel is None or others or not group["fused"] or group["amsgrad"]:
        return None
    parameters = group["params"]
    mixed = len({(each.device, each.dtype) for each in parameters}) != 1
    if mixed or (type(optimizer) is optim.Adam and group.get("decoupled_weight_decay")):
        return None
    return _DirectStep(optimizer, parameters, kernel)


class _DirectStep:
    def __init__(
        self, optimizer: optim.Optimizer, parameters: list[Tensor], kernel: Callable[..., None]
    ) -> None:
        self._optimizer, self._parameters, self._kernel = optimizer, parameters, kernel
        self._counts: Tensor | None = None

    def __call__(self) -> None:
        gradients = [each.grad for each in self._parameters]
        complete = all(each is not None for each in gradients)
        if self._counts is None or not complete:
            self._optimizer.step()
            if complete:
                self._take_over()
            return
        group = self._optimizer.param_groups[0]
        self._counts.add_(1)
        self._kernel(
            self._parameters,
            gradients,
            *self._state,
            amsgrad=False,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group["maximize"],
        )

    def _take_over(self) -> None:
        """Torch has made the state. Its step counts become views of one tensor, for one `add_`."""
        states = [self._optimizer.state[each] for each in self._parameters]
        self._counts = torch.stack([state["step"] for state in states])
        for state, count in zip(states, self._counts, strict=True):
            state["step"] = count
        means, squares, counts = (
            [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        self._state: tuple[list[Tensor], ...] = (means, squares, [], counts)
