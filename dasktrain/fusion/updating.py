"""The optimizer step of a stack: each slot's parameters, gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from dasktrain.fusion import torch_internals
from dasktrain.fusion.batching.memory import aligned, in_rows, new_rows
from dasktrain.fusion.refusal import unfusable
from dasktrain.fusion.tracing.trace import Value
from dasktrain.spec.schema.trainer import Trainer

Numbers = list[dict[str, Any]]
"""One step's hyperparameters for each parameter group, as arguments of the optimizer kernel."""


def numbers_of(optimizer: optim.Optimizer) -> Numbers:
    if isinstance(optimizer, optim.SGD):
        names = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
        return [{name: group[name] for name in names} for group in optimizer.param_groups]
    names = ("lr", "eps", "weight_decay", "amsgrad", "maximize")  # type: ignore[assignment]
    return [
        {name: group[name] for name in names}
        | dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        for group in optimizer.param_groups
    ]


class Updater:
    """Steps each slot's optimizer. Parameters are contiguous, so a group takes one kernel call."""

    def __init__(
        self, width: int, groups: Sequence[Sequence[Tensor]], optimizer: optim.Optimizer
    ) -> None:
        """`groups` are one trial's parameters that get a gradient, grouped as in `optimizer`."""
        parameters = [each for group in groups for each in group]
        _check_parameters(parameters)
        dtype, device = parameters[0].dtype, parameters[0].device
        self._values = [Value.of(each, 0) for each in parameters]
        self._spans: list[slice] = []
        group_spans, end = [], 0
        for group in groups:
            start = end
            for each in group:
                self._spans.append(slice(end, end + each.nbytes))
                end += aligned(each.nbytes)
            group_spans.append(slice(start, end))
        settings = optimizer.param_groups[0]
        self._is_sgd = isinstance(optimizer, optim.SGD)
        is_decoupled = isinstance(optimizer, optim.AdamW) or settings.get("decoupled_weight_decay")
        self._adam = torch_internals.adamw_kernel if is_decoupled else torch_internals.adam_kernel
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings.get("amsgrad", False)]
        weights, gradients = (new_rows(width, end, device) for _ in range(2))
        self._states = {
            name: new_rows(width, end, device)
            for name in (["momentum_buffer"] if self._is_sgd else names)
        }
        self.rows = [weights[:, span] for span in self._spans]
        """For each parameter, its storage, with one row per slot."""
        self.gradients = self._by_parameter(gradients)
        self._all_gradients = gradients.view(dtype)
        self._counts = torch.zeros(width, dtype=torch.float32, device=device)
        self._is_active = torch.zeros_like(self._counts)
        self._active: list[int] = []
        self._is_new = [True] * width
        self._numbers: list[Numbers | None] = [None] * width
        self._calls: list[list[Callable[[], object]]] = [[] for _ in range(width)]
        """Each slot's kernel calls, cached until its hyperparameters in `_numbers` change."""
        self._limits = {
            key: torch.ones((width, 1), dtype=dtype, device=device)
            for key in ("clip_value", "clip_norm")
        }
        self._clips: set[str] = set()
        everything = (weights, gradients, *self._states.values())
        self._arguments = [
            [self._kernel_arguments(everything, slot, span) for span in group_spans]
            for slot in range(width)
        ]

    def _by_parameter(self, rows: Tensor) -> list[Tensor]:
        return [in_rows(rows[:, s], v) for s, v in zip(self._spans, self._values, strict=True)]

    def _kernel_arguments(
        self, parts: Sequence[Tensor], slot: int, span: slice
    ) -> list[list[Tensor]]:
        lists = [[rows[slot, span].view(self._all_gradients.dtype)] for rows in parts]
        return lists if self._is_sgd else [*[*lists, []][:5], [self._counts[slot]]]

    def adopt(
        self, slot: int, parameters: Sequence[Tensor], optimizer: optim.Optimizer, trainer: Trainer
    ) -> None:
        """Move the optimizer's state into `slot`. The optimizer keeps views, for checkpoints."""
        states = [optimizer.state[each] for each in parameters]
        self._is_new[slot] = not states[0]
        self._counts[slot] = states[0].get("step", 0)
        for name, rows in self._states.items():
            rows[slot] = 0
            for state, batched in zip(states, self._by_parameter(rows), strict=True):
                saved, state[name] = state.get(name), batched[slot]
                if saved is not None:
                    state[name].copy_(saved)
        for state in () if self._is_sgd else states:
            state["step"] = self._counts[slot]
        self._clips = {key for key in self._limits if getattr(trainer, key)}
        for key in self._clips:
            self._limits[key][slot] = getattr(trainer, key)
        vars(optimizer)[torch_internals.HAS_STEPPED] = True

    def step(self, numbers: Mapping[int, Numbers]) -> None:
        """Clip `gradients`, and step each slot in `numbers` with its hyperparameters."""
        self._clip()
        if (active := list(numbers)) != self._active:
            self._active = active
            self._is_active.zero_()[active] = 1
        self._counts += self._is_active
        for slot, groups in numbers.items():
            if groups is not self._numbers[slot]:
                self._prepare(slot, groups)
            for call in self._calls[slot]:
                call()

    def _prepare(self, slot: int, groups: Numbers) -> None:
        is_first, self._is_new[slot] = self._is_new[slot], False
        self._numbers[slot], self._calls[slot] = None if is_first else groups, []
        for tensors, group in zip(self._arguments[slot], groups, strict=True):
            if self._is_sgd:
                lists = (*tensors[:2], tensors[2] if group["momentum"] else [])
                begins = is_first and bool(group["momentum"])  # or CUDA's kernel warns
                call = partial(torch_internals.sgd_kernel, *lists, **group, is_first_step=begins)
            else:
                call = partial(self._adam, *tensors, **group)
            self._calls[slot].append(call)

    def _clip(self) -> None:
        gradients = self._all_gradients
        if "clip_value" in self._clips:
            gradients.clamp_(-self._limits["clip_value"], self._limits["clip_value"])
        if "clip_norm" in self._clips:
            norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
            factors = (self._limits["clip_norm"] / (norms + 1e-6)).clamp_(max=1)
            gradients *= factors.nan_to_num_(1)  # else the padding between parameters stays NaN


def _check_parameters(parameters: Sequence[Tensor]) -> None:
    if not parameters:
        raise unfusable("the loss depends on no parameter that is trained")
    kinds = {(each.dtype, each.device) for each in parameters}
    if len(kinds) > 1 or parameters[0].dtype not in (torch.float32, torch.float64):
        raise unfusable("the parameters are not all float32, or all float64, on one device")
    storages = {each.untyped_storage() for each in parameters}
    is_whole = all(each.untyped_storage().nbytes() == each.nbytes for each in parameters)
    if len(storages) < len(parameters) or not is_whole:
        raise unfusable("a parameter is a view of another tensor")
