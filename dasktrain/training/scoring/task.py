"""What the model's outputs mean: the loss, and how outputs become predictions."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dasktrain.errors import SettingError, TrialError
from dasktrain.spec.settings import Component
from dasktrain.spec.trainer import Trainer
from dasktrain.training.components import (
    Catalogue,
    build_function,
    check_arguments,
    check_function,
    with_functions,
)

Kind = Literal["classes", "binary", "probability", "regression", "other"]
"""What the outputs are.

`classes` has a score for each class. `binary` has yes-or-no logits, and `probability` the same
after a sigmoid.
"""

LOSSES = Catalogue(
    {name: cls for name, cls in vars(nn).items() if inspect.isclass(cls) and "Loss" in name},
    "Loss",
    mae="L1Loss",
)
_KINDS: dict[Any, Kind] = {
    **dict.fromkeys((nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss), "classes"),
    **dict.fromkeys((nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss), "binary"),
    nn.BCELoss: "probability",
    **dict.fromkeys(
        (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss), "regression"
    ),
}
_DEFAULT_LOSSES = {
    "classes": nn.CrossEntropyLoss,
    "binary": nn.BCEWithLogitsLoss,
    "regression": nn.MSELoss,
}
_PAIRWISE = (nn.CosineEmbeddingLoss, nn.MarginRankingLoss)
_TRIPLET = (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)
_INTERLEAVED = (nn.CTCLoss, nn.GaussianNLLLoss)
_KEY = "trainer.loss"


def kind_of_loss(loss: Component | None) -> Kind | None:
    """The kind of task that one of torch's losses implies."""
    return _KINDS.get(LOSSES.find(_KEY, loss.type)) if loss else None


def check_loss(loss: Component) -> None:
    if not _is_torch_loss(loss):
        check_function(_KEY, loss, positional=2)
        return
    check_arguments(_KEY, LOSSES.find(_KEY, loss.type), loss.arguments)
    if loss.arguments.get("reduction", "mean") not in ("mean", "sum", "batchmean"):
        raise SettingError(f"{_KEY}.reduction", "must be mean or sum: a loss is one number")
    try:
        _build_loss(loss)
    except SettingError:
        raise
    except (TypeError, ValueError) as error:
        raise SettingError(_KEY, f"torch refuses these arguments: {error}") from None


def default_predictions(kind: Kind, outputs: Any) -> Any:
    if kind == "classes":
        return outputs.argmax(1)
    if kind in ("binary", "probability"):
        return (outputs > (0.0 if kind == "binary" else 0.5)).long()
    return outputs


class Task:
    """A stage's loss, and how its outputs become predictions.

    The first call of `loss` sets `kind`: from the configured loss if that implies one, otherwise
    from the batch. If no loss is configured, it also picks the default loss for that kind.
    """

    kind: Kind = "other"

    def __init__(self, trainer: Trainer, wants_classes: bool, device: torch.device) -> None:
        self.criterion = _build_loss(trainer.loss) if trainer.loss else None
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(device)
        self.has_custom_predict = trainer.predict is not None
        self._predict = trainer.predict and build_function("trainer.predict", trainer.predict)
        self._wants_classes = wants_classes
        self.loss: Callable[[Any, Any], Tensor] = self._first_loss

    @property
    def predicts_classes(self) -> bool:
        """Whether predictions are classes, not numbers. Valid only once `loss` has been called."""
        return self.has_custom_predict or self.kind not in ("regression", "other")

    def predictions(self, outputs: Any) -> Any:
        return self._predict(outputs) if self._predict else default_predictions(self.kind, outputs)

    def _first_loss(self, outputs: Any, targets: Any) -> Tensor:
        self.kind = _KINDS.get(type(self.criterion)) or self._kind_by_shape(outputs, targets)
        criterion = self.criterion
        if criterion is None:
            if self.kind == "other":
                raise TrialError(
                    f"no default loss fits outputs {_describe(outputs)} and targets "
                    f"{_describe(targets)}; set trainer.loss"
                )
            criterion = _DEFAULT_LOSSES[self.kind]()
        self.loss = _adapted(criterion, outputs, targets)
        loss = self.loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise TrialError(
                f"trainer.loss must give one number as a tensor, not {_describe(loss)}"
            )
        return loss

    def _kind_by_shape(self, outputs: Any, targets: Any) -> Kind:
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return "other"
        one_output_per_target = outputs.numel() == targets.numel()
        if targets.is_floating_point() and not self._wants_classes:
            return "regression" if one_output_per_target else "other"
        if one_output_per_target:
            return "binary"
        per_class = outputs.ndim > 1 and outputs.numel() == targets.numel() * outputs.shape[1]
        return "classes" if per_class else "other"


def _is_torch_loss(loss: Component) -> bool:
    make = LOSSES.find(_KEY, loss.type)
    return inspect.isclass(make) and make.__module__.startswith("torch.nn.")


def _build_loss(loss: Component) -> Callable[..., Any]:
    if not _is_torch_loss(loss):
        return build_function(_KEY, loss)
    arguments = with_functions(_KEY, loss.arguments)
    for name in ("weight", "pos_weight"):
        if arguments.get(name) is not None:
            arguments[name] = torch.tensor(arguments[name], dtype=torch.float32)
    criterion: Callable[..., Any] = LOSSES.find(_KEY, loss.type)(**arguments)
    return criterion


def _adapted(criterion: Callable[..., Any], outputs: Any, targets: Any) -> Callable[..., Tensor]:
    """Wrap `criterion` as `loss(outputs, targets)`, in the shapes and dtypes that torch expects.

    The `outputs` and `targets` given here are the first batch, which decides the conversion.
    """
    if isinstance(criterion, _PAIRWISE):
        return lambda outputs, targets: criterion(*outputs, targets)
    if isinstance(criterion, _TRIPLET):
        return lambda outputs, targets: criterion(*outputs)
    if isinstance(criterion, _INTERLEAVED):
        return lambda outputs, targets: criterion(*_interleave(outputs, targets))
    kind = _KINDS.get(type(criterion))
    if kind is None:
        return criterion
    mismatch = TrialError(
        f"{type(criterion).__name__} cannot compare outputs {_describe(outputs)} with targets "
        f"{_describe(targets)}; check the model's last layer and trainer.loss"
    )
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise mismatch
    assert isinstance(criterion, nn.Module)
    # Skip `Module.__call__` and its hooks: the loss was built here, so it has none.
    forward = criterion.forward
    if kind == "classes":
        ignored_label = getattr(criterion, "ignore_index", None)
        if targets.shape == outputs.shape and targets.is_floating_point():
            return forward  # a probability for each class
        if outputs.ndim < 2 or outputs.numel() != targets.numel() * outputs.shape[1]:
            raise mismatch
        if (highest := int(targets.max())) >= outputs.shape[1] and highest != ignored_label:
            raise TrialError(
                f"a target is {highest}, but the model has only {outputs.shape[1]} outputs; "
                "classes count from 0, and each needs an output"
            )
        if targets.dtype == torch.long and targets.ndim == outputs.ndim - 1:
            return forward
        return lambda out, targets: forward(out, targets.long().reshape(-1, *out.shape[2:]))
    if outputs.numel() != targets.numel():
        raise mismatch
    if kind != "regression" and not bool(((targets >= 0) & (targets <= 1)).all()):
        raise TrialError(
            "the model has one output for each target, which is read as yes or no, but the "
            "targets are not 0 or 1; for regression set trainer.loss to mse"
        )
    # Reshape the targets, or torch would broadcast [n, 1] against [n] and compare every output with
    # every target.
    return lambda out, targets: forward(out, targets.to(out.dtype).reshape(out.shape))


def _interleave(outputs: Any, targets: Any) -> list[Any]:
    """Interleave outputs and targets, in the argument order of CTCLoss and GaussianNLLLoss."""
    pairs = itertools.zip_longest(outputs, [targets] if isinstance(targets, Tensor) else targets)
    return [part for pair in pairs for part in pair if part is not None]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {list(value.shape)} ({str(value.dtype).removeprefix('torch.')})"
    return f"of type {type(value).__name__}"
