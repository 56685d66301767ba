"""One resumable pass over a split, including passes over an `IterableDataset`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from dasktrain import heartbeat
from dasktrain.data.splits import Batch
from dasktrain.seeds import derive_seed, generators_kept, seed_all
from dasktrain.training.devices import Replica


class Position(NamedTuple):
    batches: int = 0
    """The number of batches that the pass has yielded so far."""
    is_over: bool = False
    stream_state: Any = None
    """The `state_dict` of a stream that can seek."""


class Pass:
    """Iterates over the batches of one pass, starting at `position`.

    `stream` is the source of the batches if this process reads it, and not a loader worker.
    """

    def __init__(
        self,
        batches: Generator[Batch],
        position: Position,
        length: int | None = None,
        stream: BatchStream | None = None,
    ) -> None:
        self.length = length
        """How many batches the whole pass has. `None` for a stream."""
        self._most = length
        self.taken, self.is_over = position.batches, position.is_over
        self._batches, self._stream, self._first = batches, stream, position
        self._ahead: tuple[Batch, Position] | None = None
        """A batch that `look_ahead` has read, and the position before it."""

    @classmethod
    def that_is_over(cls, batches: int) -> Pass:
        return cls((each for each in list[Batch]()), Position(batches, is_over=True), batches)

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
        heartbeat.beat()
        has_stream_ended = self._stream is not None and self._stream.has_ended
        self.is_over = len(batches) < wanted or self.taken == self._most or has_stream_ended
        return batches

    def look_ahead(self) -> None:
        """Set `is_over` if no batch is left. For a stream, this has to read one batch ahead."""
        if self.length is None and not (self.is_over or self._ahead):
            position = copy.deepcopy(self.position())
            batch = next(self._batches, None)
            self._ahead, self.is_over = batch and (batch, position), batch is None

    def position(self) -> Position:
        if self._ahead:
            return self._ahead[1]
        if (self.taken, self.is_over) == self._first[:2]:
            return self._first
        if self._stream and can_seek(self._stream.source):
            return Position(self.taken, self.is_over, self._stream.source.state_dict())
        return Position(self.taken, self.is_over)

    def close(self) -> None:
        """End the loader's workers, unless they are persistent."""
        self._batches.close()


def can_seek(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def copy_at(source: Any, state: Any) -> Any:
    """A copy of the seekable stream `source`, with `state` loaded.

    Each pass takes a new copy, since some streams return to a loaded state whenever they are read.
    """
    source = copy.copy(source)
    source.load_state_dict(copy.deepcopy(state))
    return source


@dataclass(kw_only=True)
class BatchStream(IterableDataset[Any]):
    """Batches a stream as (inputs, targets, `Batch.rows`, `Batch.total`).

    Every rank reads all samples, and collates only its own share of each batch.
    """

    source: Any
    restart: Callable[[], Any] | None
    """Returns the stream at its start, for when the previous pass left it exhausted."""
    collate: Callable[[Sequence[Any]], tuple[Any, Any]]
    size: int
    drop_last: bool
    replica: Replica
    seed: int
    """The seed of the batches. It is independent of training, so that a resume can replay them."""
    first: int = 0
    """The number of the first batch that `source` will yield."""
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
            heartbeat.beat()  # a resume may replay many batches that no pass takes
            yield batch
            if self.has_ended:
                return

    def _reseed(self, *parts: int) -> None:
        worker = get_worker_info()
        seed_all(derive_seed(self.seed, "stream", worker.id if worker else 0, *parts))

    def _own_part(self, samples: list[Any]) -> list[Any]:
        """This rank's share of `samples`, divided as `Tensor.tensor_split` would divide them."""
        rank, (each, rest) = self.replica.rank, divmod(len(samples), self.replica.processes)
        start = rank * each + min(rank, rest)
        return samples[start : start + each + (rank < rest)]
