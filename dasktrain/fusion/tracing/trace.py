"""A trace: one model's step on one batch, as a list of ATen operators on numbered storages.

Views need no operator, since a `Value` says where in its storage a tensor lies. A tensor that is
the same for every trial and batch is a constant: it is computed while recording, and the trace
holds the tensor itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dasktrain.fusion.torch_internals import schema_of, tree_leaves, tree_map_only

aten = torch.ops.aten


@dataclass(frozen=True)
class Value:
    """The storage number and layout of a traced tensor that may differ between trials."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, storage: int) -> Value:
        offset = int(tensor.storage_offset())
        return cls(storage, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


@dataclass(frozen=True)
class Operation:
    operator: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    results: Sequence[Value | None] = ()
    """The operator's results, with `None` for each that has no new storage."""
    written: Sequence[Value] = ()
    """The arguments that the operator changes in place."""

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def values(self) -> list[Value]:
        """The traced values among the operation's arguments and keywords."""
        leaves = tree_leaves((self.arguments, self.keywords))
        return [each for each in leaves if isinstance(each, Value)]

    @property
    def outputs(self) -> list[Value]:
        return [*filter(None, self.results), *self.written]

    def bound(self, tensor_for: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with `tensor_for(value)` in place of each value."""
        arguments, keywords = tree_map_only(Value, tensor_for, (self.arguments, self.keywords))
        return arguments, keywords


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    storages: list[tuple[int, torch.device]] = field(default_factory=list)
    """The size in bytes and the device of each storage. The trace's inputs come first."""
    results: list[Value | Tensor | None] = field(default_factory=list)
    read: dict[int, str] = field(default_factory=dict)
    """For each input storage whose value Python read, the source line. The trace depends on it."""

    @property
    def written(self) -> set[int]:
        return {value.storage for each in self.operations for value in each.written}

    @property
    def made(self) -> set[int]:
        """The storages of the operations' results."""
        return {value.storage for each in self.operations for value in each.results if value}

    def dead_storages(self) -> list[list[int]]:
        """For each operation, the intermediate storages that no later operation uses."""
        made = self.made - {each.storage for each in self.results if isinstance(each, Value)}
        dead = []
        for operation in reversed(self.operations):
            used = {value.storage for value in (*operation.values, *operation.outputs)}
            dead.append(sorted(made & used))
            made -= used
        return dead[::-1]

    def does_the_same_as(self, other: Trace) -> bool:
        ours, theirs = (tree_leaves(list(map(vars, each.operations))) for each in (self, other))
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and bool(((one == other) | (one != one)).all())
    return type(one) is type(other) and (one == other or one != one)


def tensors_among(*values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def written_by(
    operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Tensor]:
    if operator is aten.native_batch_norm.default:  # its schema omits the running statistics
        return tensors_among(arguments[3:5]) if arguments[5] else []
    return tensors_among(
        [
            arguments[position] if position < len(arguments) else keywords.get(parameter.name)
            for position, parameter in enumerate(schema_of(operator).arguments)
            if parameter.alias_info and parameter.alias_info.is_write
        ]
    )


def storage_bytes(tensor: Tensor) -> Tensor:
    """The bytes of the storage behind `tensor`."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
