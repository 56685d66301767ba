"""One pass over a split, and the place in it that a checkpoint holds."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from dasktrain.data.splits import Batch
from dasktrain.seeds import derive_seed, generators_kept, seed_all
from dasktrain.training.devices import Replica


class Place(NamedTuple):
    batches: int = 0
    """How many have been taken."""
    is_over: bool = False
    stream_state: Any = None
    """The `state_dict` of a stream that can seek."""


class Pass:
    """The batches of one pass, from `place` on.

    `stream` is the one that they come from, if this process reads it itself.
    """

    def __init__(
        self,
        batches: Generator[Batch],
        place: Place,
        length: int | None = None,
        stream: BatchStream | None = None,
    ) -> None:
        self.length = length
        """How many batches the whole pass has. `None` for a stream."""
        self._most = length
        self.taken, self.is_over = place.batches, place.is_over
        self._batches, self._stream, self._first = batches, stream, place
        self._ahead: tuple[Batch, Place] | None = None
        """A batch that `look_ahead` has read, and the place before it."""

    @classmethod
    def that_is_over(cls, batches: int) -> Pass:
        return cls((each for each in list[Batch]()), Place(batches, is_over=True), batches)

    def __iter__(self) -> Iterator[Batch]:
        while batches := self.take(1):
            yield batches[0]

    def limit(self, most: int | None) -> Pass:
        if most is not None:
            self._most = min(most, self._most or most)
        return self

    def take(self, count: int) -> list[Batch]:
        """The next `count` batches, or as many as are left."""
        if self.is_over:
            return []
        wanted = count if self._most is None else min(count, self._most - self.taken)
        batches = [self._ahead[0]] if self._ahead else []
        self._ahead = None
        batches += itertools.islice(self._batches, wanted - len(batches))
        self.taken += len(batches)
        has_stream_ended = self._stream is not None and self._stream.has_ended
        self.is_over = len(batches) < wanted or self.taken == self._most or has_stream_ended
        return batches

    def look_ahead(self) -> None:
        """Make `is_over` true if no batch is left. A stream shows that only when it is read."""
        if self.length is None and not (self.is_over or self._ahead):
            place = copy.deepcopy(self.place())
            batch = next(self._batches, None)
            self._ahead, self.is_over = batch and (batch, place), batch is None

    def place(self) -> Place:
        if self._ahead:
            return self._ahead[1]
        if (self.taken, self.is_over) == self._first[:2]:
            return self._first
        if self._stream and can_seek(self._stream.source):
            return Place(self.taken, self.is_over, self._stream.source.state_dict())
        return Place(self.taken, self.is_over)

    def close(self) -> None:
        """End the loader's workers, unless they are persistent."""
        self._batches.close()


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
