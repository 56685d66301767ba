"""One pass over a split, and the place in it that a checkpoint holds."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from dasktrain.data.batch import Batch
from dasktrain.training.loading.streams import BatchStream, can_seek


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
