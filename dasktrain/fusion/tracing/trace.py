"""What one model does with one batch, as a list of torch's operators on numbered memories.

A *memory* is the storage behind some tensors. Views need no operator, since a `Value` says where in
its memory a tensor lies. A tensor that is the same for every trial and batch is a constant: it is
computed while recording, and appears on the tape as itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dasktrain.fusion.torch_internals import schema_of, tree_leaves, tree_map

aten = torch.ops.aten


@dataclass(frozen=True)
class Value:
    """A tensor that may differ between trials."""

    memory: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, memory: int) -> Value:
        offset = int(tensor.storage_offset())
        return cls(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)


@dataclass(frozen=True)
class Operation:
    operator: Any
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    results: Sequence[Value | None] = ()
    """`None` for a result that has no new memory."""
    written: Sequence[Value] = ()
    """The arguments that it changes."""

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def values(self) -> list[Value]:
        """Those among the arguments."""
        leaves = tree_leaves((self.arguments, self.keywords))
        return [each for each in leaves if isinstance(each, Value)]

    @property
    def outputs(self) -> list[Value]:
        return [*filter(None, self.results), *self.written]

    def bound(self, tensor_for: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments and keywords, with `tensor_for(value)` in place of each value."""
        both: tuple[tuple[Any, ...], dict[str, Any]] = tree_map(
            lambda each: tensor_for(each) if isinstance(each, Value) else each,
            (self.arguments, self.keywords),
        )
        return both


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    memories: list[tuple[int, torch.device]] = field(default_factory=list)
    """The bytes and the device of each. Those that the recording was given come first."""
    results: list[Value | Tensor | None] = field(default_factory=list)
    read: dict[int, str] = field(default_factory=dict)
    """Given memories that Python has read, and where. The tape holds only for their values."""

    @property
    def written(self) -> set[int]:
        return {value.memory for each in self.operations for value in each.written}

    @property
    def made(self) -> set[int]:
        """The memories of the operations' results."""
        return {value.memory for each in self.operations for value in each.results if value}

    def spent_memories(self) -> list[list[int]]:
        """For each operation, the memories that operations have made and that it is last to use."""
        made = self.made - {each.memory for each in self.results if isinstance(each, Value)}
        spent = []
        for operation in reversed(self.operations):
            used = {value.memory for value in (*operation.values, *operation.outputs)}
            spent.append(sorted(made & used))
            made -= used
        return spent[::-1]

    def does_the_same_as(self, other: Trace) -> bool:
        ours, theirs = list(self._leaves()), list(other._leaves())
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))

    def _leaves(self) -> Iterator[Any]:
        for operation in self.operations:
            yield from tree_leaves(vars(operation))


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


def whole_memory(tensor: Tensor) -> Tensor:
    """The bytes of the storage behind `tensor`."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
