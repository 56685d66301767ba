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
"""`binary` outputs are logits; `probability` ones have passed a sigmoid."""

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
_ALTERNATING = (nn.CTCLoss, nn.GaussianNLLLoss)
_KEY = "trainer.loss"


def kind_of_loss(loss: Component | None) -> Kind | None:
    """The kind of task that one of torch's losses implies."""
    return _KINDS.get(LOSSES.find(_KEY, loss.type)) if loss else None


def check_loss(loss: Component) -> None:
    if not _is_torchs(loss):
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
    """The loss and the predictions. What the settings leave open, the first batch settles."""

    kind: Kind = "other"

    def __init__(self, trainer: Trainer, wants_classes: bool, device: torch.device) -> None:
        self.criterion = _build_loss(trainer.loss) if trainer.loss else None
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(device)
        self.has_own_predictions = trainer.predict is not None
        self._predict = trainer.predict and build_function("trainer.predict", trainer.predict)
        self._wants_classes = wants_classes
        self.loss: Callable[[Any, Any], Tensor] = self._first_loss

    @property
    def predicts_classes(self) -> bool:
        """Whether predictions can be right or wrong. The first loss must have been taken."""
        return self.has_own_predictions or self.kind not in ("regression", "other")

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
        one_each = outputs.numel() == targets.numel()
        if targets.is_floating_point() and not self._wants_classes:
            return "regression" if one_each else "other"
        if one_each:
            return "binary"
        per_class = outputs.ndim > 1 and outputs.numel() == targets.numel() * outputs.shape[1]
        return "classes" if per_class else "other"


def _is_torchs(loss: Component) -> bool:
    make = LOSSES.find(_KEY, loss.type)
    return inspect.isclass(make) and make.__module__.startswith("torch.nn.")


def _build_loss(loss: Component) -> Callable[..., Any]:
    if not _is_torchs(loss):
        return build_function(_KEY, loss)
    arguments = with_functions(_KEY, loss.arguments)
    for name in ("weight", "pos_weight"):
        if arguments.get(name) is not None:
            arguments[name] = torch.tensor(arguments[name], dtype=torch.float32)
    criterion: Callable[..., Any] = LOSSES.find(_KEY, loss.type)(**arguments)
    return criterion


def _adapted(criterion: Callable[..., Any], outputs: Any, targets: Any) -> Callable[..., Tensor]:
    """`criterion` as a function of outputs and targets, which get the form that torch wants."""
    if isinstance(criterion, _PAIRWISE):
        return lambda outputs, targets: criterion(*outputs, targets)
    if isinstance(criterion, _TRIPLET):
        return lambda outputs, targets: criterion(*outputs)
    if isinstance(criterion, _ALTERNATING):
        return lambda outputs, targets: criterion(*_alternate(outputs, targets))
    kind = _KINDS.get(type(criterion))
    if kind is None:
        return criterion
    misfit = TrialError(
        f"{type(criterion).__name__} cannot compare outputs {_describe(outputs)} with targets "
        f"{_describe(targets)}; check the model's last layer and trainer.loss"
    )
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise misfit
    assert isinstance(criterion, nn.Module)
    forward = criterion.forward  # nobody can have put a hook on it
    if kind == "classes":
        skipped = getattr(criterion, "ignore_index", None)
        if targets.shape == outputs.shape and targets.is_floating_point():
            return forward  # a probability for each class
        if outputs.ndim < 2 or outputs.numel() != targets.numel() * outputs.shape[1]:
            raise misfit
        if (highest := int(targets.max())) >= outputs.shape[1] and highest != skipped:
            raise TrialError(
                f"a target is {highest}, but the model has only {outputs.shape[1]} outputs; "
                "classes count from 0, and each needs an output"
            )
        if targets.dtype == torch.long and targets.ndim == outputs.ndim - 1:
            return forward
        return lambda out, targets: forward(out, targets.long().reshape(-1, *out.shape[2:]))
    if outputs.numel() != targets.numel():
        raise misfit
    if kind != "regression" and not bool(((targets >= 0) & (targets <= 1)).all()):
        raise TrialError(
            "the model has one output for each target, which is read as yes or no, but the "
            "targets are not 0 or 1; for regression set trainer.loss to mse"
        )
    # Torch would broadcast [n, 1] against [n], and train on all pairs of rows.
    return lambda out, targets: forward(out, targets.to(out.dtype).reshape(out.shape))


def _alternate(outputs: Any, targets: Any) -> list[Any]:
    pairs = itertools.zip_longest(outputs, [targets] if isinstance(targets, Tensor) else targets)
    return [part for pair in pairs for part in pair if part is not None]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {list(value.shape)} ({str(value.dtype).removeprefix('torch.')})"
    return f"of type {type(value).__name__}"
