"""torch's fused optimizer kernels: when to use them, and a direct call of Adam's and AdamW's.

For a small model, the Python code of `optimizer.step` takes longer than the kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

WITH_KERNELS = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
_KERNELS = {optim.Adam: "_fused_adam_", optim.AdamW: "_fused_adamw_"}


def kernel_options(
    make: type, arguments: Mapping[str, Any], model: nn.Module, parameters: list[nn.Parameter]
) -> dict[str, bool]:
    """`{"fused": True}` if the optimizer class `make` can safely use its kernel, else empty."""
    if make not in WITH_KERNELS or {"fused", "foreach", "differentiable"} & set(arguments):
        return {}
    # Fused SGD fails on a parameter whose first gradient comes late, and its momentum stays
    # uninitialised memory when a gradient scaler skips the first step.
    if make is optim.SGD and arguments.get("momentum"):
        return {}
    on_gpu = any(each.is_cuda for each in parameters)
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    if sparse or (on_gpu and make is optim.Adagrad):
        return {}
    # On a CPU, the fused kernels are used only for float32 and float64.
    dtypes = {torch.float32, torch.float64, *([torch.float16, torch.bfloat16] * on_gpu)}
    is_supported = all(each.dtype in dtypes and _is_dense(each) for each in parameters)
    return {"fused": True} if is_supported else {}


def _is_dense(parameter: nn.Parameter) -> bool:
    """Whether `parameter` is dense in memory. A fused kernel assumes so, but a slice may not be."""
    if nn.parameter.is_lazy(parameter):
        return True
    return torch.empty_like(parameter, device="meta").stride() == parameter.stride()


def quick_step(optimizer: optim.Optimizer) -> Callable[[], None] | None:
    """A replacement for `optimizer.step` that gives bit-identical results, but runs no hooks.

    `None` if the optimizer or its settings are not supported.
    """
    kind: type = type(optimizer)
    kernel = getattr(torch, _KERNELS.get(kind, ""), None)
    group, *others = optimizer.param_groups
    if kernel is None or others or not group["fused"] or group["amsgrad"]:
        return None
    devices_and_dtypes = {(each.device, each.dtype) for each in group["params"]}
    if len(devices_and_dtypes) != 1 or (kind is optim.Adam and group.get("decoupled_weight_decay")):
        return None
    if not _matches_torch(kind, kernel, *devices_and_dtypes.pop()):
        return None
    return _DirectStep(optimizer, kernel)


@functools.cache
def _matches_torch(
    kind: type, kernel: Callable[..., None], device: torch.device, dtype: torch.dtype
) -> bool:
    """Whether a few direct calls of `kernel` give the same weights as `optimizer.step`.

    The kernel is private, so any version of torch may change its arguments or their meaning.
    """

    def after_steps(direct: bool) -> Tensor:
        weight = torch.linspace(-1, 2, 7).to(device, dtype).requires_grad_()
        optimizer = kind([weight], lr=0.1, betas=(0.5, 0.8), eps=0.01, weight_decay=0.3, fused=True)
        step = _DirectStep(optimizer, kernel) if direct else optimizer.step
        for _ in range(3):
            weight.grad = weight.detach().cos()
            step()
        return weight

    try:
        return torch.equal(after_steps(direct=True), after_steps(direct=False))
    except (TypeError, RuntimeError, KeyError):
        return False


class _DirectStep:
    """Calls the fused kernel directly.

    It falls back on `optimizer.step` until torch has created the state of every parameter, and
    whenever a gradient is missing.
    """

    def __init__(self, optimizer: optim.Optimizer, kernel: Callable[..., None]) -> None:
        self._optimizer, self._kernel = optimizer, kernel
        self._parameters: list[Tensor] = optimizer.param_groups[0]["params"]
        self._step_counts: Tensor | None = None

    def __call__(self) -> None:
        gradients = [each.grad for each in self._parameters]
        has_all_gradients = all(each is not None for each in gradients)
        if self._step_counts is None or not has_all_gradients:
            self._optimizer.step()
            if has_all_gradients:
                self._adopt_state()
            return
        group = self._optimizer.param_groups[0]
        self._step_counts.add_(1)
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

    def _adopt_state(self) -> None:
        """Collect the state tensors that torch has created, as arguments for the kernel.

        The step counts become views of one tensor, so that a single `add_` increments them all.
        """
        states = [self._optimizer.state[each] for each in self._parameters]
        self._step_counts = torch.stack([state["step"] for state in states])
        for state, count in zip(states, self._step_counts, strict=True):
            state["step"] = count
        means, squares, counts = (
            [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        self._state: tuple[list[Tensor], ...] = (means, squares, [], counts)
