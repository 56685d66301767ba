"""torch's process-wide switches, set for one trial. A runner's next trial finds them as before."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from dasktrain.spec.schema.trainer import Trainer

_CUBLAS_VARIABLE = "CUBLAS_WORKSPACE_CONFIG"


@contextlib.contextmanager
def switched(trainer: Trainer) -> Iterator[None]:
    """Enter this before the trial first uses CUDA."""
    backends = torch.backends
    with contextlib.ExitStack() as undo:

        def switch(owner: Any, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if trainer.deterministic:
            if _CUBLAS_VARIABLE not in os.environ:
                os.environ[_CUBLAS_VARIABLE] = ":4096:8"
                undo.callback(os.environ.pop, _CUBLAS_VARIABLE, None)
            undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
            switch(backends.cudnn, "deterministic", True)
            switch(backends.cudnn, "benchmark", False)
        matmul = backends.cuda.matmul
        if trainer.tf32 and matmul.fp32_precision != "tf32":
            # torch has an older and a newer name for this. The older one sets both, and code that
            # reads it fails if they disagree.
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            undo.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield
