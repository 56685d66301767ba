"""The memories of a tape, each with a row for every place of a stack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dasktrain.fusion.tracing.trace import Value

ROW_ALIGNMENT = 256
"""Rows begin at multiples of this many bytes. A kernel then divides each into the same vectors and
the same remainder, which it may round differently."""


def aligned(size: int) -> int:
    return -(-size // ROW_ALIGNMENT) * ROW_ALIGNMENT


def new_rows(width: int, size: int, device: torch.device) -> Tensor:
    """`size` bytes of zeros for each of `width` places."""
    return torch.zeros((width, aligned(size)), dtype=torch.uint8, device=device)[:, :size]


def in_rows(rows: Tensor, value: Value) -> Tensor:
    """The value in each row, as one tensor whose first axis is the place."""
    item = value.dtype.itemsize
    return rows.new_empty(0, dtype=value.dtype).set_(
        rows.untyped_storage(),
        int(rows.storage_offset()) // item + value.offset,
        (len(rows), *value.shape),
        (rows.stride(0) // item, *value.strides),
    )


class Memory:
    """Holds every tensor of a step for good, so that a step allocates next to nothing."""

    def __init__(
        self, width: int, sizes: Sequence[tuple[int, torch.device]], given: Sequence[Tensor]
    ) -> None:
        self.width, self._sizes = width, sizes
        self._rows, self.device = dict(enumerate(given)), given[0].device
        self._spare: dict[tuple[int, torch.device], list[Tensor]] = defaultdict(list)

    def rows(self, number: int) -> Tensor:
        if number not in self._rows:
            spare = self._spare[self._sizes[number]]
            self._rows[number] = (
                spare.pop() if spare else new_rows(self.width, *self._sizes[number])
            )
        return self._rows[number]

    def release(self, number: int) -> None:
        """No later operation needs this memory, so another can use it while it is cached."""
        self._spare[self._sizes[number]].append(self.rows(number))

    def wide(self, value: Value | Tensor) -> Tensor:
        """A value or a constant, with a first axis for the place."""
        if isinstance(value, Tensor):
            return value.expand(self.width, *value.shape)
        return in_rows(self.rows(value.memory), value)

    def whole(self, value: Value) -> Tensor:
        """All of the value's memory, as numbers of its type."""
        count = self._sizes[value.memory][0] // value.dtype.itemsize
        return self.wide(Value(value.memory, value.dtype, (count,), (1,), 0))

    def adopt(self, value: Value, wide: Tensor) -> bool:
        """Make this new tensor the value's memory, if it is laid out as that would be."""
        size = self._sizes[value.memory][0]
        sides = zip(value.shape, value.strides, wide.stride()[1:], strict=True)
        fits = (
            value.memory not in self._rows
            and (wide.dtype, value.offset, wide.storage_offset()) == (value.dtype, 0, 0)
            and wide.stride(0) * wide.itemsize == size == aligned(size)
            and wide.untyped_storage().nbytes() == size * self.width
            and all(length == 1 or ours == theirs for length, ours, theirs in sides)
        )
        if fits:
            flat = wide.new_empty(0, dtype=torch.uint8).set_(wide.untyped_storage())
            self._rows[value.memory] = flat.view(self.width, size)
        return fits
