"""Preallocated storage for a trace's tensors, with one row of bytes per slot of a stack."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dasktrain.fusion.tracing.trace import Value, storage_bytes

ROW_ALIGNMENT = 256
"""Every slot's row starts at a multiple of this many bytes. A kernel then splits all rows alike
into SIMD vectors and a remainder, which it may round differently."""


def aligned(size: int) -> int:
    return -(-size // ROW_ALIGNMENT) * ROW_ALIGNMENT


def new_rows(width: int, size: int, device: torch.device) -> Tensor:
    """Allocate an aligned row of `size` zero bytes for each of `width` slots."""
    return torch.zeros((width, aligned(size)), dtype=torch.uint8, device=device)[:, :size]


def in_rows(rows: Tensor, value: Value) -> Tensor:
    """View `value` in all `rows` as one tensor, whose first axis is the slot."""
    item = value.dtype.itemsize
    return rows.new_empty(0, dtype=value.dtype).set_(
        rows.untyped_storage(),
        int(rows.storage_offset()) // item + value.offset,
        (len(rows), *value.shape),
        (rows.stride(0) // item, *value.strides),
    )


class Memory:
    """A pool that keeps all tensors of a step, so that a step allocates almost nothing."""

    def __init__(
        self, width: int, sizes: Sequence[tuple[int, torch.device]], given: Sequence[Tensor]
    ) -> None:
        self.width, self._sizes = width, sizes
        self._rows, self.device = dict(enumerate(given)), given[0].device
        self._free: dict[tuple[int, torch.device], list[Tensor]] = defaultdict(list)

    def rows(self, number: int) -> Tensor:
        if number not in self._rows:
            free = self._free[self._sizes[number]]
            self._rows[number] = free.pop() if free else new_rows(self.width, *self._sizes[number])
        return self._rows[number]

    def release(self, number: int) -> None:
        """Free storage `number`, so a later operation can reuse it while it is in the CPU cache."""
        self._free[self._sizes[number]].append(self.rows(number))

    def batched(self, value: Value | Tensor) -> Tensor:
        """A traced value or a constant as a tensor whose first axis is the slot."""
        if isinstance(value, Tensor):
            return value.expand(self.width, *value.shape)
        return in_rows(self.rows(value.storage), value)

    def flat(self, value: Value) -> Tensor:
        """The whole storage of `value` as a matrix of its dtype, with one row per slot."""
        count = self._sizes[value.storage][0] // value.dtype.itemsize
        return self.batched(Value(value.storage, value.dtype, (count,), (1,), 0))

    def adopt(self, value: Value, batched: Tensor) -> bool:
        """Use the new tensor `batched` as the storage of `value`, if their layouts match."""
        size = self._sizes[value.storage][0]
        sides = zip(value.shape, value.strides, batched.stride()[1:], strict=True)
        fits = (
            value.storage not in self._rows
            and (batched.dtype, value.offset, batched.storage_offset()) == (value.dtype, 0, 0)
            and batched.stride(0) * batched.itemsize == size == aligned(size)
            and batched.untyped_storage().nbytes() == size * self.width
            and all(length == 1 or ours == theirs for length, ours, theirs in sides)
        )
        if fits:
            self._rows[value.storage] = storage_bytes(batched).view(self.width, size)
        return fits
