"""Reading a split in blocks. A block is consecutive batches of one shape, stacked together."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dasktrain.data.nested import map_parts, map_tensors, tensors_in
from dasktrain.data.splits import Batch
from dasktrain.fusion.refusal import unfusable
from dasktrain.seeds import seed_all
from dasktrain.training.loading.batches import Batches


class Block(NamedTuple):
    tensors: list[Tensor]
    """The input and target tensors of the batches, stacked along a new first axis."""
    example: Batch
    """A batch that shows how `tensors` are nested. Its own tensors are not used."""
    rows: int

    @property
    def steps(self) -> int:
        return self.tensors[0].shape[0]

    def first_tensors(self) -> list[Tensor]:
        """Contiguous copies of the first batch's tensors."""
        return [each[0].clone(memory_format=torch.contiguous_format) for each in self.tensors]

    def batch_of(self, tensors: Sequence[Tensor]) -> Batch:
        inputs, targets = with_tensors(self.example[:2], tensors)
        return Batch(inputs, targets, self.rows, self.rows)


def with_tensors(structure: Any, tensors: Sequence[Tensor]) -> Any:
    each = iter(tensors)
    return map_tensors(lambda _: next(each), structure)


def read_blocks(
    batches: Batches, seed: int, most_steps: int, limit: int | None
) -> Iterator[list[Block]]:
    """Yield a pass's first `limit` batches as lists of blocks, `most_steps` batches per list."""
    if batches.is_stream:
        raise unfusable("the data is an IterableDataset, whose trials would not stay in sync")
    if not batches.is_in_memory:
        yield from _loaded(batches, seed, most_steps, limit)
        return
    seed_all(seed, batches.device)
    size, order = batches.batch_size, batches.order_of_rows()
    for rows in torch.split(order[: limit and limit * size], most_steps * size):
        batch, (steps, rest) = batches.take(rows), divmod(len(rows), size)
        tensors, end = list(tensors_in(batch[:2])), steps * size
        full = [Block([torch.unflatten(t[:end], 0, (steps, size)) for t in tensors], batch, size)]
        last = [Block([t[None, end:] for t in tensors], batch, rest)] if rest else []
        yield full + last if steps else last


def _loaded(batches: Batches, seed: int, most: int, limit: int | None) -> Iterator[list[Block]]:
    shapes: dict[int, list[torch.Size]] = {}
    with contextlib.closing(batches.read(seed).limit(limit)) as rows:
        while taken := rows.take(most):
            blocks = []
            for size, run in itertools.groupby(taken, lambda batch: batch.rows):
                alike = list(run)
                _check_parts(alike[0][:2])
                tensors = [list(tensors_in(batch[:2])) for batch in alike]
                for found in ([each.shape for each in of_batch] for of_batch in tensors):
                    if found != (first := shapes.setdefault(size, found)):
                        one, other = ([list(each) for each in both] for both in (first, found))
                        raise unfusable(
                            f"the batches differ in shape ({one}, and {other}), and need padding"
                        )
                columns = zip(*tensors, strict=True)
                blocks.append(Block([torch.stack(each) for each in columns], alike[0], size))
            yield blocks


def _check_parts(value: Any) -> None:
    if isinstance(value, (tuple, list, Mapping)):
        map_parts(_check_parts, value)
    elif not (value is None or isinstance(value, Tensor)):
        raise unfusable(f"a batch holds a {type(value).__name__}, and not only tensors")
