"""The private names of torch that the trainer uses, and a check that this torch has them.

The optimizer kernels are the exception: `optim.quick_adam` tests them, and can do without them.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dasktrain.errors import SettingError

BACKWARD_HOOK_KIND = "_is_full_backward_hook"
"""The attribute of a module that says how its backward hooks are called."""


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def version_of(tensor: Tensor) -> int:
    """A counter that each in-place change of `tensor` increments, if it has one."""
    return 0 if tensor.is_inference() else tensor._version


def hooks_of(parameter: nn.Parameter) -> dict[int, object]:
    return {**(parameter._backward_hooks or {}), **(parameter._post_accumulate_grad_hooks or {})}


def check_torch() -> None:
    try:
        is_batch_norm(nn.Identity())
        version_of(torch.empty(0))
        hooks_of(nn.Parameter())
        getattr(nn.Identity(), BACKWARD_HOOK_KIND)
    except AttributeError as error:
        problem = f"needs a private name that torch {torch.__version__} lacks ({error})"
        raise SettingError("trainer", f"{problem}; install another version of torch") from None
