"""Turning one model's operation into calls that do it for every place of a stack.

A quick way is taken only if it passes a test: it gives what the operator gives for one model, and
the same bits in every place. The test's numbers are seeded, so every process chooses alike.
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
from dasktrain.fusion.batching.calls import Call, NoSuchWay, Repeater, call_into, copying_into
from dasktrain.fusion.batching.memory import Memory
from dasktrain.fusion.batching.shortcuts import SHORTCUTS, is_quicker_place_by_place
from dasktrain.fusion.torch_internals import tree_leaves, tree_map_only
from dasktrain.fusion.tracing.trace import Operation, Value, aten

_TESTS_OF_PLACES = 8
_NUMBERS_TESTED = 1 << 16
"""An operation on few numbers is tested several times, as two roundings often agree by chance."""


def widen(operation: Operation, memory: Memory) -> list[Call]:
    """Calls that do `operation` in all places. This overwrites the operation's memories."""
    if is_quicker_place_by_place(operation, memory.device):
        return place_by_place(operation, memory)
    for way in (_by_shortcut, _directly, _through_vmap):
        _fill(operation, memory, torch.Generator().manual_seed(0), places=1)  # a way may run it
        # Whatever torch refuses here, it is only this way that fails: the last one runs the very
        # call that the model has made.
        refusals = (NoSuchWay, RuntimeError, TypeError, ValueError, IndexError, Warning)
        with contextlib.suppress(*refusals), warnings.catch_warnings(action="error"):
            if _passes(calls := way(operation, memory), operation, memory):
                return calls
    return place_by_place(operation, memory)


def place_by_place(operation: Operation, memory: Memory) -> list[Call]:
    """A call for each place."""
    values = [*operation.values, *filter(None, operation.results)]
    places = {value: memory.wide(value).unbind() for value in values}

    def call(place: int) -> Call:
        arguments, keywords = operation.bound(lambda value: places[value][place])
        results = [places[value][place] if value else None for value in operation.results]
        return copying_into(results, operation.operator, arguments, keywords)

    return [call(place) for place in range(memory.width)]


def _by_shortcut(operation: Operation, memory: Memory) -> list[Call]:
    if operation.operator not in SHORTCUTS:
        raise NoSuchWay
    arguments = tree_map_only((Value, Tensor), memory.wide, operation.arguments)
    with Repeater() as repeater:
        results = SHORTCUTS[operation.operator](*arguments, **operation.keywords)
    if results is None:
        raise NoSuchWay
    return repeater.calls + _storing(results, repeater.new_storages, operation, memory)


def _directly(operation: Operation, memory: Memory) -> list[Call]:
    """For copies, matrix products, and operators that work number by number."""
    operator, targets = operation.operator, operation.outputs
    if len(targets) != 1:
        raise NoSuchWay
    target, rank = memory.wide(targets[0]), len(targets[0].shape)

    def lined_up(value: Value | Tensor) -> Tensor:
        wide = memory.wide(value)
        return wide[(slice(None), *[None] * (rank + 1 - wide.ndim))]

    if operator in (aten.clone.default, torch_internals.to_copy, aten.copy_.default):
        source = operation.arguments[operator is aten.copy_.default]
        return [partial(target.copy_, lined_up(source))]
    if operator in (aten.mm.default, aten.addmm.default):
        product = torch.bmm if operator is aten.mm.default else torch.baddbmm
        factors = map(lined_up, operation.arguments)
        return [partial(product, *factors, **operation.keywords, out=target)]
    if Tag.pointwise not in operator.tags:
        raise NoSuchWay
    arguments, keywords = operation.bound(lined_up)
    if operator is aten.relu.default:  # whose own `out` is filled by a copy
        return [partial(torch.clamp_min, *arguments, 0, out=target)]
    return [call_into([None if operation.written else target], operator, arguments, keywords)]


def _through_vmap(operation: Operation, memory: Memory) -> list[Call]:
    """The calls that `vmap` makes. Repeating them is far quicker than asking it again."""
    wide = {value: memory.wide(value) for value in operation.values}

    def for_one(tensors: Sequence[Tensor]) -> list[Tensor]:
        arguments, keywords = operation.bound(dict(zip(wide, tensors, strict=True)).__getitem__)
        results = tree_leaves(operation.operator(*arguments, **keywords))
        new = [each for each, value in zip(results, operation.results, strict=True) if value]
        return new or [tensors[0]]

    with _without_a_fallback(), Repeater() as repeater:
        # Batch norm updates its statistics only if they lie side by side.
        given = {v: t.contiguous() if v in operation.written else t for v, t in wide.items()}
        results = torch.vmap(for_one)(list(given.values()))
    back: list[Call] = [partial(wide[v].copy_, given[v]) for v in wide if given[v] is not wide[v]]
    return repeater.calls + back + _storing(results, repeater.new_storages, operation, memory)


@contextlib.contextmanager
def _without_a_fallback() -> Iterator[None]:
    """Have `vmap` raise for an operator that it could only loop over, with a warning in the log."""
    was_enabled = torch_internals.has_vmap_fallback()
    torch_internals.set_vmap_fallback(False)
    try:
        yield
    finally:
        torch_internals.set_vmap_fallback(was_enabled)


def _storing(
    results: Sequence[Tensor], new: set[Any], operation: Operation, memory: Memory
) -> list[Call]:
    """The calls that take results to their memories. One with a `new` storage may need none."""
    calls: list[Call] = []
    for value, result in zip(filter(None, operation.results), results, strict=False):
        if result.untyped_storage() in new and memory.adopt(value, result):
            new.remove(result.untyped_storage())
        else:
            calls.append(partial(memory.wide(value).copy_, result))
    return calls


def _passes(calls: Sequence[Call], operation: Operation, memory: Memory) -> bool:
    generator = torch.Generator().manual_seed(1)
    outputs = [memory.wide(v) for v in operation.outputs]
    _fill(operation, memory, generator, places=memory.width)
    expected = _in_the_last_place(operation, memory)
    for call in calls:
        call()
    if not all(_is_close(wide[-1], one) for wide, one in zip(outputs, expected, strict=True)):
        return False
    numbers = max(1, sum(wide[0].numel() for wide in outputs))
    for _ in range(min(_TESTS_OF_PLACES, -(-_NUMBERS_TESTED // numbers))):
        _fill(operation, memory, generator, places=1)
        for call in calls:
            call()
        if not all(torch.equal(w := wide.nan_to_num(), w[0].expand_as(w)) for wide in outputs):
            return False
    return True


def _fill(operation: Operation, memory: Memory, generator: torch.Generator, places: int) -> None:
    """Give the arguments numbers that any operator takes. With one of `places`, the same in all.

    Whole numbers are 0, which is an index into anything.
    """
    for value in operation.values:
        whole = memory.whole(value)
        drawn = torch.rand((min(places, 2), whole.shape[1]), generator=generator)
        if not value.dtype.is_floating_point:
            drawn = drawn < (0.5 if value.dtype == torch.bool else 0)
        whole.copy_(drawn[0])
        whole[-1] = drawn[-1]


def _in_the_last_place(operation: Operation, memory: Memory) -> list[Tensor]:
    """The results and the changed arguments of the model's own call, made on copies."""
    copies = {value: memory.wide(value)[-1].clone() for value in operation.values}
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
