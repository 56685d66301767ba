"""The trained parameters of a stack, with their gradients and each place's optimizer."""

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
"""For each group of an optimizer's parameters, the arguments of torch's kernel in one step."""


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
    """A place has its parameters side by side, so that its step is one call for each group."""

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
        """The memory of each parameter."""
        self.gradients = self._by_parameter(gradients)
        self._all_gradients = gradients.view(dtype)
        self._counts = torch.zeros(width, dtype=torch.float32, device=device)
        self._is_active = torch.zeros_like(self._counts)
        self._active: list[int] = []
        self._is_new = [True] * width
        self._numbers: list[Numbers | None] = [None] * width
        self._calls: list[list[Callable[[], object]]] = [[] for _ in range(width)]
        """Each place's step, for as long as its `_numbers` stay."""
        self._limits = {
            key: torch.ones((width, 1), dtype=dtype, device=device)
            for key in ("clip_value", "clip_norm")
        }
        self._clips: set[str] = set()
        everything = (weights, gradients, *self._states.values())
        self._arguments = [
            [
                self._kernel_arguments(
                    [[rows[place, span].view(dtype)] for rows in everything], place
                )
                for span in group_spans
            ]
            for place in range(width)
        ]

    def _by_parameter(self, rows: Tensor) -> list[Tensor]:
        return [in_rows(rows[:, s], v) for s, v in zip(self._spans, self._values, strict=True)]

    def _kernel_arguments(self, lists: list[list[Tensor]], place: int) -> list[list[Tensor]]:
        return lists if self._is_sgd else [*[*lists, []][:5], [self._counts[place]]]

    def seat(
        self, place: int, parameters: Sequence[Tensor], optimizer: optim.Optimizer, trainer: Trainer
    ) -> None:
        """Take over the optimizer's state. It keeps views, so that it can be saved as ever."""
        states = [optimizer.state[each] for each in parameters]
        self._is_new[place] = not states[0]
        self._counts[place] = states[0].get("step", 0)
        for name, rows in self._states.items():
            rows[place] = 0
            for state, wide in zip(states, self._by_parameter(rows), strict=True):
                saved, state[name] = state.get(name), wide[place]
                if saved is not None:
                    state[name].copy_(saved)
        for state in () if self._is_sgd else states:
            state["step"] = self._counts[place]
        self._clips = {key for key in self._limits if getattr(trainer, key)}
        for key in self._clips:
            self._limits[key][place] = getattr(trainer, key)
        vars(optimizer)[torch_internals.HAS_STEPPED] = True

    def step(self, numbers: Mapping[int, Numbers]) -> None:
        """Update the places that `numbers` has, from `gradients`."""
        self._clip()
        if (active := list(numbers)) != self._active:
            self._active = active
            self._is_active.zero_()[active] = 1
        self._counts += self._is_active
        for place, groups in numbers.items():
            if groups is not self._numbers[place]:
                self._prepare(place, groups)
            for call in self._calls[place]:
                call()

    def _prepare(self, place: int, groups: Numbers) -> None:
        is_first, self._is_new[place] = self._is_new[place], False
        self._numbers[place], self._calls[place] = None if is_first else groups, []
        for tensors, group in zip(self._arguments[place], groups, strict=True):
            if self._is_sgd:
                lists = (*tensors[:2], tensors[2] if group["momentum"] else [])
                call = partial(torch_internals.sgd_kernel, *lists, **group, is_first_step=is_first)
            else:
                call = partial(self._adam, *tensors, **group)
            self._calls[place].append(call)

    def _clip(self) -> None:
        gradients = self._all_gradients
        if "clip_value" in self._clips:
            gradients.clamp_(-self._limits["clip_value"], self._limits["clip_value"])
        if "clip_norm" in self._clips:
            norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
            factors = (self._limits["clip_norm"] / (norms + 1e-6)).clamp_(max=1)
            gradients *= factors.nan_to_num_(1)  # or the gaps between parameters would stay NaN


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
