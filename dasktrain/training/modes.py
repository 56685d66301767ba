"""Which parts of a model are in training mode while it trains."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dasktrain.errors import TrialError


class FrozenParts:
    """The parts that the user has put in evaluation mode. Each stays so while nothing in it trains.

    A pretrained model often comes wholly in evaluation mode, so that alone freezes nothing.
    """

    def __init__(self, model: nn.Module, *, is_kept: bool) -> None:
        self._model = model
        self._in_eval = dict.fromkeys(
            each for each in model.modules() if is_kept and not each.training
        )
        self._singled_out = {
            child for each in model.modules() if each.training for child in each.children()
        }

    def begin_epoch(self, call_hooks: Callable[[], None]) -> None:
        """Put the rest in training mode. A hook may then set modes, or freeze and thaw parts."""
        self._model.train()
        frozen = self._frozen()
        for part in frozen:
            part.training = False
        call_hooks()
        for part in frozen ^ (now := self._frozen()):
            part.training = part not in now

    def _frozen(self) -> set[nn.Module]:
        frozen: set[nn.Module] = set()
        for part in self._in_eval:
            if part not in frozen:
                trains = [each.requires_grad for each in part.parameters()]
                if not any(trains) and (trains or part in self._singled_out):
                    frozen.update(each for each in part.modules() if each in self._in_eval)
        return frozen


def modes_of(model: nn.Module) -> dict[str, dict[str, bool]]:
    """By name: which parts are in training mode, and which parameters are trained."""
    return {
        "training": {name: each.training for name, each in model.named_modules()},
        "requires_grad": {name: each.requires_grad for name, each in model.named_parameters()},
    }


def set_modes(model: nn.Module, modes: dict[str, dict[str, bool]]) -> None:
    for name, part in model.named_modules():
        part.training = modes["training"].get(name, part.training)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(modes["requires_grad"].get(name, parameter.requires_grad))


@contextlib.contextmanager
def single_row(model: nn.Module, *, is_every_batch: bool) -> Iterator[None]:
    """For a batch of one row, which has no spread: batch norm uses its running statistics."""
    paused: list[nn.Module] = []

    def pause(norm: Any, inputs: tuple[Any, ...]) -> None:
        if not inputs or inputs[0].numel() != inputs[0].shape[1]:
            return  # the pixels of one image do have a spread
        if is_every_batch:
            raise TrialError(
                "batch norm cannot learn from batches of one; raise trainer.batch_size"
            )
        if not norm.track_running_stats:
            raise TrialError(
                "the last batch has one row, which batch norm cannot take without running "
                "statistics; set trainer.loader.train.drop_last to true"
            )
        norm.training = False
        paused.append(norm)

    hooks = [
        each.register_forward_pre_hook(pause)
        for each in model.modules()
        if isinstance(each, _BatchNorm) and each.training and not isinstance(each, nn.SyncBatchNorm)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for norm in paused:
            norm.training = True
