"""Observing a function's optimizer steps and weights, to pair its saved models with reports."""

from __future__ import annotations

import sys
import time
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TENSORS, _VALUES = 4, 64
"""How many tensors a sample of the weights takes, and how many values of each."""


class OptimizerWatch:
    def __init__(self) -> None:
        self.steps = self.stepped_at = 0
        self._optimizer: Callable[[], Any] = lambda: None
        self._hook: Any = None

    def start(self) -> None:
        """Hook all optimizers if torch is imported.

        Call this often, as the import may come late.
        """
        if self._hook is None and "torch.optim" in sys.modules:
            import torch
            from torch.optim.optimizer import register_optimizer_step_post_hook

            def note(optimizer: Any, *_: Any) -> None:
                if not torch.compiler.is_compiling():
                    self.steps, self.stepped_at = self.steps + 1, time.time_ns()
                    self._optimizer = weakref.ref(optimizer)

            self._hook = register_optimizer_step_post_hook(note)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def sample(self) -> list[int]:
        """Checksums of a few tensors that the last step has trained."""
        if (optimizer := self._optimizer()) is None:
            return []
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        plain = [p for p in trained if _is_plain(p) and p.requires_grad]
        return [_checksum(p) for p in plain[:: -max(1, len(plain) // _TENSORS)][:_TENSORS]]


def checksums_in(file: Path) -> set[int]:
    """The checksums of the tensors in a file of `torch.save`. Any other file has none."""
    import torch

    from dasktrain.data.nested import tensors_in

    try:
        saved = torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception:  # torch documents no bound on what another kind of file raises
        return set()
    return {_checksum(each) for each in tensors_in(saved) if _is_plain(each)}


def _is_plain(value: Any) -> bool:
    """Whether `value` is a dense float tensor. A sharded one would take all ranks to read."""
    import torch

    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_meta:
        return False
    return bool(value.layout == torch.strided and value.is_floating_point())


def _checksum(tensor: Any) -> int:
    values = tensor.detach().flatten()[:: max(1, tensor.numel() // _VALUES)]
    return zlib.crc32(repr(values.tolist()).encode())
