"""Batching one traced operation: turning it into calls that run it for all slots of a stack.

A fast strategy is used only if it passes a test: its result is close to the unbatched operator's,
and has the same bits in every slot. The test is seeded, so all processes choose the same strategy.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tag, Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.batching.calls import Call, CallRecorder, CannotBatch, call_into, copying_into
from dasktrain.fusion.batching.memory import Memory
from dasktrain.fusion.batching.shortcuts import SHORTCUTS, is_quicker_slot_by_slot
from dasktrain.fusion.torch_internals import tree_leaves, tree_map_only
from dasktrain.fusion.tracing.trace import Operation, Value, aten

_MOST_TESTS = 8
_NUMBERS_TESTED = 1 << 16
"""A small operation is tested until this many outputs agree, as few could agree by chance."""


def batched_calls(operation: Operation, memory: Memory) -> list[Call]:
    """Calls that run `operation` in all slots. Building them overwrites its storages."""
    if is_quicker_slot_by_slot(operation, memory.device):
        return slot_by_slot(operation, memory)
    for strategy in (_by_shortcut, _directly, _through_vmap):
        _fill(operation, memory, torch.Generator().manual_seed(0), slots=1)  # strategies run it
        # Any error only rules out this strategy. The fallback makes exactly the call that the model
        # made, once per slot.
        refusals = (CannotBatch, RuntimeError, TypeError, ValueError, IndexError, Warning)
        with contextlib.suppress(*refusals), warnings.catch_warnings(action="error"):
            if _passes(calls := strategy(operation, memory), operation, memory):
                return calls
    return slot_by_slot(operation, memory)


def slot_by_slot(operation: Operation, memory: Memory) -> list[Call]:
    """One unbatched call of `operation` per slot: the fallback that always works."""
    values = [*operation.values, *filter(None, operation.results)]
    slots = {value: memory.batched(value).unbind() for value in values}

    def call(slot: int) -> Call:
        arguments, keywords = operation.bound(lambda value: slots[value][slot])
        results = [slots[value][slot] if value else None for value in operation.results]
        return copying_into(results, operation.operator, arguments, keywords)

    return [call(slot) for slot in range(memory.width)]


def _by_shortcut(operation: Operation, memory: Memory) -> list[Call]:
    if operation.operator not in SHORTCUTS:
        raise CannotBatch
    arguments = tree_map_only((Value, Tensor), memory.batched, operation.arguments)
    with (recorder := CallRecorder()):
        results = SHORTCUTS[operation.operator](*arguments, **operation.keywords)
    if results is None:
        raise CannotBatch
    return recorder.calls + _store_results(results, recorder.new_storages, operation, memory)


def _directly(operation: Operation, memory: Memory) -> list[Call]:
    """Batch a copy, a matrix product or a pointwise operator with a single call."""
    operator, targets = operation.operator, operation.outputs
    if len(targets) != 1:
        raise CannotBatch
    target, rank = memory.batched(targets[0]), len(targets[0].shape)

    def broadcastable(value: Value | Tensor) -> Tensor:
        batched = memory.batched(value)
        return batched[(slice(None), *[None] * (rank + 1 - batched.ndim))]

    if operator in (aten.clone.default, torch_internals.to_copy, aten.copy_.default):
        source = operation.arguments[operator is aten.copy_.default]
        return [partial(target.copy_, broadcastable(source))]
    if operator in (aten.mm.default, aten.addmm.default):
        product = torch.bmm if operator is aten.mm.default else torch.baddbmm
        factors = map(broadcastable, operation.arguments)
        return [partial(product, *factors, **operation.keywords, out=target)]
    if Tag.pointwise not in operator.tags:
        raise CannotBatch
    arguments, keywords = operation.bound(broadcastable)
    if operator is aten.relu.default:  # relu's `out=` variant makes an extra copy
        return [partial(torch.clamp_min, *arguments, 0, out=target)]
    return [call_into([None if operation.written else target], operator, arguments, keywords)]


def _through_vmap(operation: Operation, memory: Memory) -> list[Call]:
    """Record the calls that `vmap` makes. Replaying them is far faster than calling `vmap`."""
    batched = {value: memory.batched(value) for value in operation.values}

    def for_one(tensors: Sequence[Tensor]) -> list[Tensor]:
        arguments, keywords = operation.bound(dict(zip(batched, tensors, strict=True)).__getitem__)
        results = tree_leaves(operation.operator(*arguments, **keywords))
        new = [each for each, value in zip(results, operation.results, strict=True) if value]
        return new or [tensors[0]]

    with _without_a_fallback(), (recorder := CallRecorder()):
        # Batch norm updates its running statistics only if they are contiguous.
        given = {v: t.contiguous() if v in operation.written else t for v, t in batched.items()}
        results = torch.vmap(for_one)(list(given.values()))
    back: list[Call] = [
        partial(batched[v].copy_, given[v]) for v in batched if given[v] is not batched[v]
    ]
    return recorder.calls + back + _store_results(results, recorder.new_storages, operation, memory)


@contextlib.contextmanager
def _without_a_fallback() -> Iterator[None]:
    """Make `vmap` raise for an operator without a batching rule, instead of looping and warning."""
    was_enabled = torch_internals.has_vmap_fallback()
    torch_internals.set_vmap_fallback(False)
    try:
        yield
    finally:
        torch_internals.set_vmap_fallback(was_enabled)


def _store_results(
    results: Sequence[Tensor], new: set[Any], operation: Operation, memory: Memory
) -> list[Call]:
    """Calls that copy `results` to their storages. A `new` storage is adopted if it fits."""
    calls: list[Call] = []
    for value, result in zip(filter(None, operation.results), results, strict=False):
        if result.untyped_storage() in new and memory.adopt(value, result):
            new.remove(result.untyped_storage())
        else:
            calls.append(partial(memory.batched(value).copy_, result))
    return calls


def _passes(calls: Sequence[Call], operation: Operation, memory: Memory) -> bool:
    generator = torch.Generator().manual_seed(1)
    outputs = [memory.batched(v) for v in operation.outputs]
    _fill(operation, memory, generator, slots=memory.width)
    expected = _in_the_last_slot(operation, memory)
    for call in calls:
        call()
    if not all(_is_close(batched[-1], one) for batched, one in zip(outputs, expected, strict=True)):
        return False
    numbers = max(1, sum(batched[0].numel() for batched in outputs))
    for _ in range(min(_MOST_TESTS, -(-_NUMBERS_TESTED // numbers))):
        _fill(operation, memory, generator, slots=1)
        for call in calls:
            call()
        if not all(torch.equal(w := each.nan_to_num(), w[0].expand_as(w)) for each in outputs):
            return False
    return True


def _fill(operation: Operation, memory: Memory, generator: torch.Generator, slots: int) -> None:
    """Fill the operation's inputs with random test values, equal in all slots if `slots` is 1.

    Integer inputs are 0, which is a valid index into anything.
    """
    for value in operation.values:
        flat = memory.flat(value)
        drawn = torch.rand((min(slots, 2), flat.shape[1]), generator=generator)
        if not value.dtype.is_floating_point:
            drawn = drawn < (0.5 if value.dtype == torch.bool else 0)
        flat.copy_(drawn[0])
        flat[-1] = drawn[-1]


def _in_the_last_slot(operation: Operation, memory: Memory) -> list[Tensor]:
    """Run the unbatched operator on copies of the last slot's inputs, and return its outputs."""
    copies = {value: memory.batched(value)[-1].clone() for value in operation.values}
    arguments, keywords = operation.bound(copies.__getitem__)
    results = tree_leaves(operation.operator(*arguments, **keywords))
    new = [each for each, value in zip(results, operation.results or [None], strict=True) if value]
    return new + [copies[value] for value in operation.written]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    scale = 1 + float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = scale * torch.finfo(expected.dtype).eps ** 0.5
    return torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
