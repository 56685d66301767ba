"""Adapting a model's outputs to the loss, and turning them into predictions."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dasktrain.data.nested import tensors_in
from dasktrain.data.splits import Batch
from dasktrain.errors import TrialError
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.components import build_function
from dasktrain.training.forward import Forward
from dasktrain.training.scoring.losses import (
    KINDS,
    Kind,
    Reduction,
    build_loss,
    takes_whole_outputs,
)

_DEFAULT_LOSSES: dict[Kind, type[nn.Module]] = {
    "classes": nn.CrossEntropyLoss,
    "binary": nn.BCEWithLogitsLoss,
    "regression": nn.MSELoss,
}
_PAIRWISE = (nn.CosineEmbeddingLoss, nn.MarginRankingLoss)
_TRIPLET = (nn.TripletMarginLoss, nn.TripletMarginWithDistanceLoss)
_INTERLEAVED = (nn.CTCLoss, nn.GaussianNLLLoss)
_IGNORED_LABEL = -100
_MOST_LISTED_CLASSES = 1000
_CHOOSE_AXIS = "set trainer.class_axis to 1 if the classes come second, or to -1 if they come last"


def default_predictions(kind: Kind, outputs: Any, class_axis: int) -> Any:
    if kind == "classes":
        return outputs.argmax(class_axis)
    if kind in ("binary", "probability"):
        return (outputs > (0.0 if kind == "binary" else 0.5)).long()
    return outputs


class Task:
    """A stage's loss, and how its outputs become predictions.

    The first batch sets `kind`: from the configured loss if that implies one, otherwise
    from the batch. If no loss is configured, it also picks the default loss for that kind.
    """

    kind: Kind = "other"
    reduction: Reduction
    class_count: int | None = None
    """How many classes the outputs can predict, unless the user's `predict` decides."""

    def __init__(
        self,
        trainer: Trainer,
        wants_classes: bool,
        device: torch.device,
    ) -> None:
        self._has_model_loss = trainer.has_model_loss
        has_criterion = trainer.loss and not self._has_model_loss
        self.criterion = build_loss(trainer.loss) if trainer.loss and has_criterion else None
        self._takes_whole_outputs = takes_whole_outputs(trainer.loss)
        self._is_shifted: bool | None = None
        """Whether the model predicts next tokens. Under `loss: model`, the first batch decides."""
        if isinstance(self.criterion, nn.Module):
            self.criterion.to(device)
        self.has_custom_predict = trainer.predict is not None
        self.class_axis: int | None = trainer.class_axis
        """Where the outputs have their classes. Unless it is given, the first batch decides."""
        self._is_axis_given = trainer.class_axis is not None
        self._predict = trainer.predict and build_function("trainer.predict", trainer.predict)
        self._wants_classes = wants_classes
        self.loss: Callable[[Any, Any], Tensor] = self._first_loss

    @property
    def predicts_classes(self) -> bool:
        """Whether predictions are classes, not numbers. Valid only once a batch has run."""
        return self.has_custom_predict or self.kind not in ("regression", "other")

    @property
    def lists_classes(self) -> bool:
        """Whether to save per-class counts. A language model's vocabulary is too large."""
        return not (self._has_model_loss and (self.class_count or 0) > _MOST_LISTED_CLASSES)

    def run(self, forward: Forward, batch: Batch) -> tuple[Tensor, Any, Any]:
        """Call the model. Returns the loss, and the outputs and targets that metrics compare."""
        if not self._has_model_loss:
            outputs = forward(batch.inputs, batch.size)
            if not (self._takes_whole_outputs or isinstance(outputs, Tensor)):
                outputs = logits_of(outputs)
                is_first = self.loss == self._first_loss
                if is_first and _labels_repeat_an_input(outputs, batch.targets, batch.inputs):
                    raise TrialError(
                        "the labels repeat an input, so this loss would teach the model to copy "
                        "it. A causal language model shifts them itself: set trainer.loss to model"
                    )
            return self.loss(outputs, batch.targets), outputs, batch.targets
        loss, logits = _loss_and_logits(forward(batch.inputs, batch.size, batch.targets))
        if self._is_shifted is None:
            self._read_first_logits(loss, logits, batch)
        if self._is_shifted:
            return loss, logits[:, :-1], batch.targets[:, 1:]
        return loss, logits, batch.targets

    def state_dict(self) -> dict[str, Any]:
        """The kind, class axis, class count and label shift that the first batch determined."""
        found = {"kind": self.kind, "class_axis": self.class_axis, "class_count": self.class_count}
        return found | {"is_shifted": self._is_shifted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.kind, self.class_axis = state["kind"], state["class_axis"]
        self.class_count, self._is_shifted = state["class_count"], state["is_shifted"]
        self.reduction = Reduction(self._loss_or_default())

    def predictions(self, outputs: Any) -> Any:
        if self._predict:
            return self._predict(outputs)
        return default_predictions(self.kind, outputs, self.class_axis or 1)

    def _read_first_logits(self, loss: Tensor, logits: Any, batch: Batch) -> None:
        self.kind, self._is_shifted = self._kind_by_shape(logits, batch.targets), False
        if self.kind == "classes":
            is_last = logits.ndim > 2 and _fits(logits, batch.targets, -1)
            self.class_axis = self.class_axis or (-1 if is_last else 1)
            self._is_shifted = _predicts_next_tokens(loss, logits, batch.targets, batch.inputs)
        self._count_classes(logits)
        self.reduction = Reduction(self._loss_or_default())

    def _count_classes(self, outputs: Any) -> None:
        if self.predicts_classes and not self.has_custom_predict:
            has_scores = self.kind == "classes" and getattr(outputs, "ndim", 0) > 1
            self.class_count = outputs.shape[self.class_axis] if has_scores else 2

    def _loss_or_default(self) -> Callable[..., Any] | None:
        """The loss, or the task's default, whose reduction is also assumed for `loss: model`."""
        if self.criterion is None and self.kind in _DEFAULT_LOSSES:
            return _DEFAULT_LOSSES[self.kind]()
        return self.criterion

    def _first_loss(self, outputs: Any, targets: Any) -> Tensor:
        self.kind = KINDS.get(type(self.criterion)) or self._kind_by_shape(outputs, targets)
        if (criterion := self._loss_or_default()) is None:
            raise TrialError(
                f"no default loss fits outputs {_describe(outputs)} and targets "
                f"{_describe(targets)}; set trainer.loss"
            )
        if self.kind == "classes" and _are_tensors(outputs, targets):
            self.class_axis = self.class_axis or self._find_class_axis(outputs, targets)
        elif self._is_axis_given:
            raise TrialError(
                f"trainer.class_axis has no effect: outputs {_describe(outputs)} have no score for "
                f"each class of targets {_describe(targets)}"
            )
        self._count_classes(outputs)
        self.reduction = Reduction(criterion)
        self.loss = _adapted(criterion, outputs, targets, self.class_axis or 1)
        loss = self.loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise TrialError(
                f"trainer.loss must give one number as a tensor, not {_describe(loss)}"
            )
        return loss

    def _kind_by_shape(self, outputs: Any, targets: Any) -> Kind:
        if not _are_tensors(outputs, targets):
            return "other"
        one_output_per_target = outputs.numel() == targets.numel()
        if targets.is_floating_point() and not self._wants_classes:
            return "regression" if one_output_per_target else "other"
        if one_output_per_target:
            return "binary"
        # With a custom loss, a matching last axis is read as classes only if classes are required.
        needs_classes = self._wants_classes and not self.has_custom_predict
        may_be_last = self.criterion is None or needs_classes or self.class_axis
        axes = (1, -1) if may_be_last else (1,)
        return "classes" if any(_fits(outputs, targets, axis) for axis in axes) else "other"

    def _find_class_axis(self, outputs: Tensor, targets: Tensor) -> int:
        if outputs.ndim < 3:
            return 1
        if are_probabilities(targets, outputs):
            one = targets.new_ones(())
            fitting = [a for a in (1, -1) if torch.allclose(targets.sum(a), one, atol=1e-3)]
        else:
            fitting = [axis for axis in (1, -1) if _fits(outputs, targets, axis)]
        if len(fitting) == 2:
            raise TrialError(
                f"outputs {_describe(outputs)} may have classes second or last; {_CHOOSE_AXIS}"
            )
        return fitting[0] if fitting else 1


def are_probabilities(targets: Any, outputs: Any) -> bool:
    """Whether the targets of a classification task are soft: a probability for each class."""
    tensors = _are_tensors(outputs, targets)
    return tensors and targets.is_floating_point() and targets.shape == outputs.shape


def _are_tensors(outputs: Any, targets: Any) -> bool:
    return isinstance(outputs, Tensor) and isinstance(targets, Tensor)


def _fits(outputs: Tensor, targets: Tensor, axis: int) -> bool:
    """Whether the outputs have a score for each class of each target, along `axis`."""
    if outputs.ndim < 2 or outputs.numel() != targets.numel() * outputs.shape[axis]:
        return False
    if axis == 1 or outputs.ndim == 2 or targets.ndim == 1:
        return True
    return _long_axes(outputs.shape[:-1]) == _long_axes(targets.shape)


def _long_axes(shape: torch.Size) -> list[int]:
    return [size for size in shape if size != 1]


def _adapted(
    criterion: Callable[..., Any], outputs: Any, targets: Any, class_axis: int
) -> Callable[..., Tensor]:
    """Wrap `criterion` as `loss(outputs, targets)`, in the shapes and dtypes that torch expects.

    The `outputs` and `targets` given here are the first batch, which decides the conversion.
    """
    if isinstance(criterion, _PAIRWISE):
        return lambda outputs, targets: criterion(*outputs, targets)
    if isinstance(criterion, _TRIPLET):
        return lambda outputs, targets: criterion(*outputs)
    if isinstance(criterion, _INTERLEAVED):
        return lambda outputs, targets: criterion(*_interleave(outputs, targets))
    kind = KINDS.get(type(criterion))
    if kind is None:
        return criterion
    assert isinstance(criterion, nn.Module)
    if not _are_tensors(outputs, targets):
        raise _mismatch(criterion, outputs, targets)
    if kind == "classes":
        return _for_classes(criterion, outputs, targets, class_axis)
    shapes = _long_axes(outputs.shape), _long_axes(targets.shape)
    is_transposed = shapes[0] != shapes[1] and sorted(shapes[0]) == sorted(shapes[1])
    if outputs.numel() != targets.numel() or is_transposed:
        raise _mismatch(criterion, outputs, targets)
    if kind != "regression" and not bool(((targets >= 0) & (targets <= 1)).all()):
        raise TrialError(
            "the model has one output for each target, which is read as yes or no, but the "
            "targets are not 0 or 1; for regression set trainer.loss to mse, and to ignore "
            "padding give the model an output for each class"
        )
    # Skip `Module.__call__` and its hooks: the loss was built here, so it has none.
    forward = criterion.forward
    # Reshape the targets, or torch would broadcast [n, 1] against [n] and compare every output with
    # every target.
    return lambda out, targets: forward(out, targets.to(out.dtype).reshape(out.shape))


def _for_classes(
    criterion: nn.Module, outputs: Tensor, targets: Tensor, axis: int
) -> Callable[..., Tensor]:
    forward: Callable[..., Tensor] = criterion.forward
    if are_probabilities(targets, outputs):
        return lambda out, targets: forward(out.movedim(axis, 1), targets.movedim(axis, 1))
    if not _fits(outputs, targets, axis):
        raise _mismatch(criterion, outputs, targets)
    ignored_label = getattr(criterion, "ignore_index", _IGNORED_LABEL)
    highest = int(targets.long().masked_fill(targets.long() == ignored_label, 0).max())
    if highest >= outputs.shape[axis]:
        raise TrialError(
            f"a target is {highest}, but the model has only {outputs.shape[axis]} outputs; "
            "classes count from 0, and each needs an output"
        )
    weight = getattr(criterion, "weight", None)
    if weight is not None and not weight.all():
        forward = _safe_from_zero_weights(criterion, weight, ignored_label)
    if targets.dtype == torch.long and (outputs.ndim, targets.ndim) == (2, 1):
        return forward

    def loss(out: Tensor, targets: Tensor) -> Tensor:
        if not _fits(out, targets, axis):
            raise _mismatch(criterion, out, targets)
        if axis == -1:
            return forward(out.flatten(0, -2), targets.long().reshape(-1))
        return forward(out, targets.long().reshape(-1, *out.shape[2:]))

    return loss


def _safe_from_zero_weights(
    criterion: nn.Module, weight: Tensor, ignored_label: int
) -> Callable[..., Tensor]:
    """Wrap the loss to sum a batch whose class weights are all 0, where a mean would be 0 / 0."""
    summed: Any = copy.copy(criterion)
    summed.reduction = "sum"

    def loss(out: Tensor, targets: Tensor) -> Any:
        counts = weight[targets[targets != ignored_label]].any()
        return (criterion if counts else summed).forward(out, targets)

    return loss


def _mismatch(criterion: nn.Module, outputs: Any, targets: Any) -> TrialError:
    advice = "check the model's last layer and trainer.loss"
    if _are_tensors(outputs, targets) and any(_fits(outputs, targets, a) for a in (1, -1)):
        advice = _CHOOSE_AXIS if KINDS.get(type(criterion)) == "classes" else advice
    return TrialError(
        f"{type(criterion).__name__} cannot compare outputs {_describe(outputs)} with targets "
        f"{_describe(targets)}; {advice}"
    )


def _interleave(outputs: Any, targets: Any) -> list[Any]:
    """Interleave outputs and targets, in the argument order of CTCLoss and GaussianNLLLoss."""
    pairs = itertools.zip_longest(outputs, [targets] if isinstance(targets, Tensor) else targets)
    return [part for pair in pairs for part in pair if part is not None]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"of shape {list(value.shape)} ({str(value.dtype).removeprefix('torch.')})"
    return f"of type {type(value).__name__}"


def logits_of(outputs: Any) -> Any:
    """The outputs' `logits`, as a Hugging Face model has them, or else the outputs themselves."""
    if isinstance(outputs, Tensor):
        return outputs
    logits = _part(outputs, "logits")
    return outputs if logits is None else logits


def _loss_and_logits(outputs: Any) -> tuple[Tensor, Any]:
    """Take apart what a model returns under `loss: model`.

    In a plain tuple, the loss is the first single number, and the logits the first other tensor.
    """
    loss, logits = _part(outputs, "loss"), logits_of(outputs)
    if isinstance(outputs, Tensor) or type(outputs) in (tuple, list):
        loss = next((each for each in tensors_in(outputs) if not each.ndim), None)
        logits = next((each for each in tensors_in(outputs) if each.ndim), None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TrialError(
            "trainer.loss is model, but the model's output has no loss that is one number. A "
            "Hugging Face model computes one only if the batch has labels"
        )
    return loss.reshape(()), logits


def _labels_repeat_an_input(logits: Any, labels: Any, inputs: Any) -> bool:
    """Whether the labels are a sequence of tokens that the model is also given."""
    if not _are_tensors(logits, labels):
        return False
    if labels.ndim != 2 or logits.shape[:-1] != labels.shape or labels.is_floating_point():
        return False
    is_ignored = labels == _IGNORED_LABEL
    alike = (each for each in tensors_in(inputs) if each.shape == labels.shape)
    # Require a label above 1, or an attention mask of ones could be mistaken for the labels.
    return bool(((labels > 1) & ~is_ignored).any()) and any(
        bool(((each == labels) | is_ignored).all()) for each in alike
    )


@torch.no_grad()
def _predicts_next_tokens(loss: Tensor, logits: Tensor, labels: Tensor, inputs: Any) -> bool:
    """Whether the model compares each position's logits with the label of the next position.

    A causal language model does, and its labels repeat one of its inputs. A model that learns to
    copy has such labels too, but its loss is that of the unshifted ones.
    """
    if not _labels_repeat_an_input(logits, labels, inputs):
        return False

    def is_the_loss(scores: Tensor, targets: Tensor) -> bool:
        own = cross_entropy(scores.flatten(0, 1), targets.flatten().long())
        return bool(torch.isclose(own, loss.to(own.dtype)))

    return is_the_loss(logits[:, :-1], labels[:, 1:]) or not is_the_loss(logits, labels)


def _part(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
