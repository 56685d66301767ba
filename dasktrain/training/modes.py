"""Tracking which submodules of a model are in training mode.

A module's own `train` and `eval` may change its weights, as when a LoRA layer merges its adapter. A
state dict is therefore valid only together with the modes that it was taken in.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from dasktrain.errors import TrialError
from dasktrain.seeds import generators_kept
from dasktrain.training.checkpoint.files import weights_of
from dasktrain.training.torch_internals import is_batch_norm

Modes = Mapping[str, bool]
"""Whether each submodule, by name, is in training mode. A missing name means that it is."""


class FrozenParts:
    """Keeps a submodule in eval mode if the user put it in that mode and its weights are frozen.

    A pretrained model often arrives wholly in eval mode, so eval mode alone freezes nothing.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._in_eval = dict.fromkeys(each for each in model.modules() if not each.training)
        self._singled_out = {
            child for each in model.modules() if each.training for child in each.children()
        }

    def begin_epoch(self, call_hooks: Callable[[], None]) -> None:
        """Set train mode except on frozen modules, and follow what `call_hooks` (un)freezes."""
        self._model.train()
        frozen = self._frozen()
        self._switch(dict.fromkeys(frozen, False))
        call_hooks()
        now = self._frozen()
        self._switch({part: part not in now for part in frozen ^ now})

    def _switch(self, changes: Mapping[nn.Module, bool]) -> None:
        if changes:
            parts = self._model.named_modules()
            set_modes(self._model, {name: changes.get(each, each.training) for name, each in parts})

    def _frozen(self) -> set[nn.Module]:
        frozen: set[nn.Module] = set()
        for part in self._in_eval:
            if part not in frozen:
                trains = [each.requires_grad for each in part.parameters()]
                if not any(trains) and (trains or part in self._singled_out):
                    frozen.update(each for each in part.modules() if each in self._in_eval)
        return frozen


def modes_of(model: nn.Module) -> dict[str, bool]:
    return {name: each.training for name, each in model.named_modules()}


def set_modes(model: nn.Module, modes: Modes) -> None:
    for name, part in model.named_modules():
        if part.training != (trains := modes.get(name, True)):
            (part.train if trains else part.eval)()
            part.training = trains  # an override may ignore the call, as for MC dropout


def has_own_modes(model: nn.Module) -> bool:
    kinds = {type(each) for each in model.modules()}
    return any((each.train, each.eval) != (nn.Module.train, nn.Module.eval) for each in kinds)


def weights_in(
    model: nn.Module, modes: Modes, meanwhile: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """A copy of the state dict that the model would have in `modes`. The model is unchanged.

    `meanwhile` is called once, while the layers' numbers and strings are those of `modes`.
    """
    weights, before = weights_of(model), modes_of(model)
    if not has_own_modes(model) or all(modes.get(name, True) == x for name, x in before.items()):
        meanwhile()
        return weights
    scalars = _scalars_of(model)
    with generators_kept():
        set_modes(model, modes)
        switched_scalars = _scalars_of(model)
        differs = any(_distance(x, weights.get(name)) for name, x in model.state_dict().items())
        switched = weights_of(model) if differs else weights
        set_modes(model, before)
    if differs:
        for name, back in model.state_dict().items():
            old, new = weights.get(name), switched.get(name)
            # Discard a change that switching back does not undo, such as an epoch counter's.
            if _distance(back, old) >= _distance(new, old):
                switched[name] = old
        model.load_state_dict(weights)
    for part, values in scalars.items():
        undone = (name for name, old in values.items() if vars(part).get(name) == old)
        vars(part).update(values | {x: switched_scalars[part].get(x, values[x]) for x in undone})
    meanwhile()
    for part, values in scalars.items():
        vars(part).update(values)
    return switched


def _scalars_of(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    return {
        part: {name: x for name, x in vars(part).items() if isinstance(x, int | float | str)}
        for part in model.modules()
    }


def _distance(one: Any, other: Any) -> float:
    """The L2 distance of two plain tensors of one shape, else NaN, which fails any comparison."""
    if not (type(one) is type(other) is Tensor and one.shape == other.shape) or one.is_quantized:
        return float("nan")
    one, other = one.cpu().to_dense(), other.to_dense()
    return 0 if one.equal(other) else float(one.cdouble().dist(other.cdouble()))


@contextlib.contextmanager
def single_row(model: nn.Module, *, is_every_batch: bool) -> Iterator[None]:
    """Make batch norm use its running statistics for a batch of one row, which has no variance."""

    def use_running_statistics(norm: Any, inputs: tuple[Any, ...]) -> None:
        if not inputs or inputs[0].numel() != inputs[0].shape[1]:
            return  # one image still has a variance over its pixels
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
        undo.callback(setattr, norm, "training", True)

    with contextlib.ExitStack() as undo:
        for each in model.modules():
            if is_batch_norm(each) and each.training and not isinstance(each, nn.SyncBatchNorm):
                undo.enter_context(each.register_forward_pre_hook(use_running_statistics))
        yield
