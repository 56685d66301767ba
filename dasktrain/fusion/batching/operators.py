"""Batching one traced operation: turning it into calls that run it for all slots of a stack.

A fast strategy is used only if it passes a test: its result is close to the unbatched operator's,
and has the same bits in every slot. The test is seeded, so all processes choose the same strategy.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tag, Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.batching.memory import Memory
from dasktrain.fusion.batching.shortcuts import SHORTCUTS, is_quicker_slot_by_slot
from dasktrain.fusion.torch_internals import (
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from dasktrain.fusion.tracing.trace import Operation, Value, aten, tensors_among, written_by

_MOST_TESTS = 8
_NUMBERS_TESTED = 1 << 16
"""A small operation is tested until this many outputs agree, as few could agree by chance."""

Call = Callable[[], object]


class _CannotBatch(Exception):
    """The batching strategy that is being tried does not apply to the operation."""


def batched_calls(operation: Operation, memory: Memory) -> list[Call]:
    """Calls that run `operation` in all slots. Building them overwrites its storages."""
    if is_quicker_slot_by_slot(operation, memory.device):
        return slot_by_slot(operation, memory)
    for strategy in (_by_shortcut, _directly, _through_vmap):
        _fill(operation, memory, torch.Generator().manual_seed(0), slots=1)  # strategies run it
        # Any error only rules out this strategy. The fallback makes exactly the call that the model
        # made, once per slot.
        refusals = (_CannotBatch, RuntimeError, TypeError, ValueError, IndexError, Warning)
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
        return _copying_into(results, operation.operator, arguments, keywords)

    return [call(slot) for slot in range(memory.width)]


def _by_shortcut(operation: Operation, memory: Memory) -> list[Call]:
    if operation.operator not in SHORTCUTS:
        raise _CannotBatch
    arguments = tree_map_only((Value, Tensor), memory.batched, operation.arguments)
    with (recorder := _CallRecorder()):
        results = SHORTCUTS[operation.operator](*arguments, **operation.keywords)
    if results is None:
        raise _CannotBatch
    return recorder.calls + _store_results(results, recorder.new_storages, operation, memory)


def _directly(operation: Operation, memory: Memory) -> list[Call]:
    """Batch a copy, a matrix product or a pointwise operator with a single call."""
    operator, targets = operation.operator, operation.outputs
    if len(targets) != 1:
        raise _CannotBatch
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
        raise _CannotBatch
    arguments, keywords = operation.bound(broadcastable)
    if operator is aten.relu.default:  # relu's `out=` variant makes an extra copy
        return [partial(torch.clamp_min, *arguments, 0, out=target)]
    return [_call_into([None if operation.written else target], operator, arguments, keywords)]


def _through_vmap(operation: Operation, memory: Memory) -> list[Call]:
    """Record the calls that `vmap` makes. Replaying them is far faster than calling `vmap`."""
    batched = {value: memory.batched(value) for value in operation.values}

    def for_one(tensors: Sequence[Tensor]) -> list[Tensor]:
        arguments, keywords = operation.bound(dict(zip(batched, tensors, strict=True)).__getitem__)
        results = tree_leaves(operation.operator(*arguments, **keywords))
        new = [each for each, value in zip(results, operation.results, strict=True) if value]
        return new or [tensors[0]]

    with contextlib.ExitStack() as undo, (recorder := _CallRecorder()):
        # Make `vmap` raise for an operator without a batching rule, instead of looping and warning.
        undo.callback(torch_internals.set_vmap_fallback, torch_internals.has_vmap_fallback())
        torch_internals.set_vmap_fallback(False)
        # Batch norm updates its running statistics only if they are contiguous.
        given = {v: t.contiguous() if v in operation.written else t for v, t in batched.items()}
        results = torch.vmap(for_one)(list(given.values()))
    back: list[Call] = [
        partial(batched[v].copy_, given[v]) for v in batched if given[v] is not batched[v]
    ]
    return recorder.calls + back + _store_results(results, recorder.new_storages, operation, memory)


def _store_results(
    results: Sequence[Tensor], new: set[Any], operation: Operation, memory: Memory
) -> list[Call]:
    """Calls that copy `results` into `memory`. A fitting storage in `new` is adopted instead."""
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


class _CallRecorder(TorchDispatchMode):
    """A dispatch mode that records each operator as a call to replay on the same tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.new_storages: set[Any] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if Tag.data_dependent_output in operator.tags:
            raise _CannotBatch
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        # Keep aliases, because a later operator may change a tensor's shape in place.
        args, kwargs, frozen = tree_map_only(Tensor, aten.alias.default, (args, kwargs, result))
        inputs = {each.untyped_storage() for each in tensors_among(args, kwargs)}
        new = [
            each if isinstance(each, Tensor) and each.untyped_storage() not in inputs else None
            for each in tree_leaves(frozen)
        ]
        self.new_storages.update(each.untyped_storage() for each in tensors_among(new))
        has_effect = tensors_among(new) or written_by(operator, args, kwargs)
        if has_effect and Tag.inplace_view not in operator.tags:
            self.calls.append(_call_into(new, operator, args, kwargs))
        return result


def _call_into(
    targets: Sequence[Tensor | None], operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call:
    """A call of `operator` that writes its results to `targets`, without a copy if possible.

    The call may be run once here, to test whether torch's faster function of the same name works.
    """
    name, results = operator.overloadpacket.__name__, tensors_among(targets)
    if operator is aten.clone.default:
        return partial(results[0].copy_, args[0])
    variant, names = _out_variant(operator)
    if results and not (variant and len(names) == len(results) == len(targets)):
        return _copying_into(targets, operator, args, kwargs)
    owner, out = torch_internals.functions if results else Tensor, dict[str, Any]()
    if results:
        out["out"] = results[0] if len(results) == 1 else tuple(results)
    with contextlib.suppress(AttributeError, TypeError):
        call = partial(getattr(owner, name), *args, **kwargs, **out)
        call()
        return call
    if not results:
        return partial(operator, *args, **kwargs)
    return partial(variant, *args, **kwargs, **dict(zip(names, results, strict=True)))


def _copying_into(
    targets: Sequence[Tensor | None], operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call:
    def call() -> None:
        results = operator(*args, **kwargs)
        for target, result in zip(
            targets, [results] if isinstance(results, Tensor) else tree_leaves(results), strict=True
        ):
            if target is not None:
                target.copy_(result)

    return call if tensors_among(targets) else partial(operator, *args, **kwargs)


@cache
def _out_variant(operator: Any) -> tuple[Any, list[str]]:
    """The operator's `out=` overload and the names of its output arguments, or `(None, [])`."""

    def inputs(each: Any) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in schema_of(each).arguments if not p.is_out]

    returns_tensors = all(str(each.type) == "Tensor" for each in schema_of(operator).returns)
    for name in operator.overloadpacket.overloads() if returns_tensors else ():
        variant = getattr(operator.overloadpacket, name)
        names = [each.name for each in schema_of(variant).arguments if each.is_out]
        if names and inputs(variant) == inputs(operator):
            return variant, names
    return None, []
