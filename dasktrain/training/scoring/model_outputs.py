"""Model outputs that carry their own `loss` and `logits`, as those of Hugging Face models do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dasktrain.data.nested import tensors_in
from dasktrain.errors import TrialError

IGNORED_LABEL = -100


def logits_of(outputs: Any) -> Any:
    """The outputs' `logits`, or the outputs themselves if they have none."""
    if isinstance(outputs, Tensor):
        return outputs
    logits = _part(outputs, "logits")
    return outputs if logits is None else logits


def loss_and_logits(outputs: Any) -> tuple[Tensor, Any]:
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


def labels_repeat_an_input(logits: Any, labels: Any, inputs: Any) -> bool:
    """Whether the labels are a sequence of tokens that the model is also given."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    if labels.ndim != 2 or logits.shape[:-1] != labels.shape or labels.is_floating_point():
        return False
    is_ignored = labels == IGNORED_LABEL
    alike = (each for each in tensors_in(inputs) if each.shape == labels.shape)
    # Require a label above 1, or an attention mask of ones could be mistaken for the labels.
    return bool(((labels > 1) & ~is_ignored).any()) and any(
        bool(((each == labels) | is_ignored).all()) for each in alike
    )


@torch.no_grad()
def predicts_next_tokens(loss: Tensor, logits: Tensor, labels: Tensor, inputs: Any) -> bool:
    """Whether the model compares each position's logits with the label of the next position.

    A causal language model does, and its labels repeat one of its inputs. A model that learns to
    copy has such labels too, but its loss is that of the unshifted ones.
    """
    if not labels_repeat_an_input(logits, labels, inputs):
        return False

    def is_the_loss(scores: Tensor, targets: Tensor) -> bool:
        own = cross_entropy(scores.flatten(0, 1), targets.flatten().long())
        return bool(torch.isclose(own, loss.to(own.dtype)))

    return is_the_loss(logits[:, :-1], labels[:, 1:]) or not is_the_loss(logits, labels)


def _part(outputs: Any, name: str) -> Any:
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
