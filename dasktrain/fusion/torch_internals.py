"""The private names of torch that fusing uses.

Each is looked up on import, so that `refusal.check_group` notices a missing one before the run.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_aten = torch.ops.aten
to_copy, safe_softmax = _aten._to_copy.default, _aten._safe_softmax.default
softmax, softmax_backward = _aten._softmax.default, _aten._softmax_backward_data.default
log_softmax = _aten._log_softmax.default
log_softmax_backward = _aten._log_softmax_backward_data.default
copy_all = torch._foreach_copy_
adam_kernel, adamw_kernel, sgd_kernel = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
functions, without_torch_function = torch._C._VariableFunctions, torch._C.DisableTorchFunction
_functorch: Any = torch._C._functorch
has_vmap_fallback = _functorch._is_vmap_fallback_enabled
set_vmap_fallback = _functorch._set_vmap_fallback_enabled

schema_of = attrgetter("_schema")
gradient_hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
IS_COMPILING = (torch.compiler, "_is_compiling_flag")
VALIDATES_DISTRIBUTIONS = (torch.distributions.Distribution, "_validate_args")
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
HAS_STEPPED = "_opt_called"
"""The optimizer flag that LR schedulers check before they warn of a missing step."""

# Raise `AttributeError` now if torch lacks one of the attributes that are named above.
schema_of(to_copy)
gradient_hooks_of(torch.empty(0))
getattr(*IS_COMPILING)
getattr(*VALIDATES_DISTRIBUTIONS)
attrgetter(*MODULE_REGISTRIES)(torch.nn.Identity())
