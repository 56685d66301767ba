"""An `IterableDataset` in batches, read so that a trial can find its place in it again."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dasktrain.seeds import derive_seed, generators_kept, seed_all
from dasktrain.training.devices import Replica


def can_seek(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def at_place(source: Any, state: Any) -> Any:
    """A copy of a stream that can seek, at `state`.

    Each pass takes a new copy, since some streams return to a loaded state whenever they are read.
    """
    source = copy.copy(source)
    source.load_state_dict(copy.deepcopy(state))
    return source


@dataclass(kw_only=True)
class BatchStream(IterableDataset[Any]):
    """Yields the inputs, the targets, `Batch.rows` and `Batch.total` of each batch.

    Each process reads all samples, and collates its own part of them.
    """

    source: Any
    restart: Callable[[], Any] | None
    """Gives the stream at its beginning, for when the state after its last pass is its end."""
    collate: Callable[[Sequence[Any]], tuple[Any, Any]]
    size: int
    drop_last: bool
    replica: Replica
    seed: int
    """Each batch is seeded apart from the training, so that it can be read again without it."""
    first: int = 0
    """The number of the batch at which `source` stands."""
    has_ended: bool = field(default=False, init=False)

    def __iter__(self) -> Iterator[tuple[Any, Any, int, int]]:
        samples: Iterator[Any] | None = None
        for number in itertools.count(self.first):
            with generators_kept():
                self._reseed(number)
                samples = iter(self.source) if samples is None else samples
                taken = list(itertools.islice(samples, self.size))
                if self.restart and not (taken or number):
                    self.source = self.restart()
                    samples = iter(self.source)
                    taken = list(itertools.islice(samples, self.size))
                self.has_ended = len(taken) < self.size
                if not taken or (self.has_ended and self.drop_last):
                    return
                own = self._own_part(taken)
                self._reseed(number, self.replica.rank)
                batch = (*self.collate(own or taken), len(own), len(taken))
            yield batch
            if self.has_ended:
                return

    def _reseed(self, *parts: int) -> None:
        worker = get_worker_info()
        seed_all(derive_seed(self.seed, "stream", worker.id if worker else 0, *parts))

    def _own_part(self, samples: list[Any]) -> list[Any]:
        """As `Tensor.tensor_split` divides the rows of other data."""
        rank, (each, rest) = self.replica.rank, divmod(len(samples), self.replica.processes)
        start = rank * each + min(rank, rest)
        return samples[start : start + each + (rank < rest)]
