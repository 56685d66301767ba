"""Turning torch operators into calls that can be replayed quickly on preallocated tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tag, Tensor

from dasktrain.fusion import torch_internals
from dasktrain.fusion.torch_internals import (
    TorchDispatchMode,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from dasktrain.fusion.tracing.trace import aten, tensors_among, written_by

Call = Callable[[], object]


class CannotBatch(Exception):
    """The batching strategy that is being tried does not apply to the operation."""


class CallRecorder(TorchDispatchMode):
    """A dispatch mode that records each operator as a call to replay on the same tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.new_storages: set[Any] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if Tag.data_dependent_output in operator.tags:
            raise CannotBatch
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
            self.calls.append(call_into(new, operator, args, kwargs))
        return result


def call_into(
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
        return copying_into(targets, operator, args, kwargs)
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


def copying_into(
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


@functools.cache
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
