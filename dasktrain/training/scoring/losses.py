"""torch's losses by name, the task that each implies, and how batches add up to a split."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from dasktrain.errors import SettingError
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.trainer import MODEL_LOSS
from dasktrain.training.components import (
    TORCH_REFUSES,
    Registry,
    blaming,
    build_function,
    check_arguments,
    check_function,
    with_functions,
)

Kind = Literal["classes", "binary", "probability", "regression", "other"]
"""The kind of task, which says what the model's outputs mean.

`classes` has a score for each class. `binary` has yes-or-no logits, and `probability` the same
after a sigmoid.
"""

LOSSES = Registry(
    {name: cls for name, cls in vars(nn).items() if inspect.isclass(cls) and "Loss" in name},
    "Loss",
    mae="L1Loss",
)
KINDS: dict[Any, Kind] = {
    **dict.fromkeys((nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss), "classes"),
    **dict.fromkeys((nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss), "binary"),
    nn.BCELoss: "probability",
    **dict.fromkeys(
        (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss, nn.PoissonNLLLoss), "regression"
    ),
}
_KEY = "trainer.loss"
_OVER_COUNTED_TARGETS = (
    *(nn.CrossEntropyLoss.forward, nn.NLLLoss.forward),
    *(nn.functional.cross_entropy, nn.functional.nll_loss),
)
_OVER_ROWS = (
    *(nn.CTCLoss.forward, nn.TripletMarginLoss.forward),
    nn.TripletMarginWithDistanceLoss.forward,
)


def kind_of_loss(loss: Component | None) -> Kind | None:
    """The kind of task that one of torch's losses implies."""
    return KINDS.get(LOSSES.find(_KEY, loss.type)) if loss and loss.type != MODEL_LOSS else None


def takes_whole_outputs(loss: Component | None) -> bool:
    """Whether the loss is the user's own, and so gets the raw outputs and not their `logits`."""
    return loss is not None and loss.type != MODEL_LOSS and not kind_of_loss(loss)


def check_loss(loss: Component) -> None:
    if loss.type == MODEL_LOSS:
        return
    if not _is_torch_loss(loss):
        check_function(_KEY, loss, positional=2)
        return
    check_arguments(_KEY, LOSSES.find(_KEY, loss.type), loss.arguments)
    if loss.arguments.get("reduction", "mean") not in ("mean", "sum", "batchmean"):
        raise SettingError(f"{_KEY}.reduction", "must be mean or sum: a loss is one number")
    with blaming(_KEY, TypeError, ValueError, prefix=TORCH_REFUSES):
        build_loss(loss)


def build_loss(loss: Component) -> Callable[..., Any]:
    if not _is_torch_loss(loss):
        return build_function(_KEY, loss)
    arguments = with_functions(_KEY, loss.arguments)
    for name in ("weight", "pos_weight"):
        if arguments.get(name) is not None:
            arguments[name] = torch.tensor(arguments[name], dtype=torch.float32)
    criterion: Callable[..., Any] = LOSSES.find(_KEY, loss.type)(**arguments)
    return criterion


def _is_torch_loss(loss: Component) -> bool:
    make = LOSSES.find(_KEY, loss.type)
    return inspect.isclass(make) and make.__module__.startswith("torch.nn.")


class Reduction:
    """How a loss turns a batch into one number: by a sum, or by a mean over which divisor.

    Knowing that, the losses of any batches give what the loss would be on all their rows at once.
    A user's loss is taken to be a mean over rows, unless its `reduction` is `sum`.
    """

    def __init__(self, criterion: Any) -> None:
        options = getattr(criterion, "keywords", {})  # the keywords of a functools.partial

        def option(name: str, default: Any) -> Any:
            return options.get(name, getattr(criterion, name, default))

        function = getattr(type(criterion), "forward", getattr(criterion, "func", criterion))
        is_torchs = str(getattr(function, "__module__", "")).startswith("torch.nn.")
        self.is_sum: bool = option("reduction", None) == "sum"
        self.ignored_label: int | None = option("ignore_index", -100)
        self._skips_and_weighs = function in _OVER_COUNTED_TARGETS
        self._weight: Tensor | None = option("weight", None) if self._skips_and_weighs else None
        is_by_batch = option("reduction", None) == "batchmean" or function in _OVER_ROWS
        self._is_over_rows = is_by_batch or not is_torchs

    def add_up(self, losses: Sequence[float], divisors: Sequence[float]) -> tuple[float, float]:
        """Combine the batches' losses into (sum, divisor), whose ratio is the overall mean."""
        if self.is_sum:
            return sum(losses), 0
        # A batch in which no target counts has a divisor of 0. torch makes its loss NaN, and
        # `Task` makes it a sum where that can differ from 0.
        sums = (
            loss * divisor if divisor else 0.0 if math.isnan(loss) else loss
            for loss, divisor in zip(losses, divisors, strict=True)
        )
        return sum(sums), sum(divisors)

    def divisors(
        self, targets: Sequence[Any] | Tensor, rows: Sequence[int], soft: bool
    ) -> Sequence[float]:
        """The count that each batch's loss is a mean over. `soft` targets are probabilities.

        The batches' targets may be stacked into one tensor.
        """
        if self.is_sum or self._is_over_rows or not isinstance(targets[0], Tensor):
            return rows
        parts = [targets] if isinstance(targets, Tensor) else targets
        sizes = [each.numel() for each in parts]
        if isinstance(targets, Tensor):
            sizes = [sizes[0] // len(rows)] * len(rows)
        if soft or not self._skips_and_weighs:
            return sizes
        labels = torch.cat([each.reshape(-1) for each in parts]).cpu().long().numpy()
        counted = labels != self.ignored_label
        if self._weight is None and counted.all():
            return sizes
        shares = counted.astype(float)
        if self._weight is not None:
            shares[counted] = self._weight.detach().cpu().double().numpy()[labels[counted]]
        divisors: list[float] = np.add.reduceat(shares, np.cumsum([0, *sizes[:-1]])).tolist()
        return divisors
