"""An `IterableDataset` in batches, read so that a trial can find its place in it again."""

from __future__ import annotations

import contextlib
import copy
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from dasktrain.training.devices import Replica
from dasktrain.training.seeds import derive_seed, generator_states, generators_kept, seed_all


def can_seek(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def at_place(source: Any, state: Any) -> Any:
    """A copy of a stream that can seek, at `state` if there is one.

    Each pass takes a new copy, since some streams return to a loaded state whenever they are read.
    """
    source = copy.copy(source)
    if state is not None:
        source.load_state_dict(copy.deepcopy(state))
    return source


class SharedDraws:
    """Notices when a stream and the training draw from the same global generator.

    Such a stream cannot be read up to its place again, as the draws in between would be missing.
    """

    def __init__(self) -> None:
        self.is_found = False
        self._latest = self._states()
        self._drawn_from: set[str] = set()

    def after_training(self) -> None:
        self._drawn_from |= self._moved()

    def after_reading(self) -> None:
        self.is_found |= bool(self._moved() & self._drawn_from)

    def after_collating(self) -> None:
        self._latest = self._states()

    def _moved(self) -> set[str]:
        before, self._latest = self._latest, self._states()
        return {name for name, state in before.items() if state != self._latest[name]}

    @staticmethod
    def _states() -> dict[str, Any]:
        states = generator_states()
        as_bytes = {"torch": states["torch"].numpy().tobytes()}
        return states | as_bytes | {"numpy": pickle.dumps(states["numpy"])}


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
    seed: int | None
    """Seeds each batch apart from the training. With `None`, both share the generators."""
    first: int = 0
    """The number of the batch at which `source` stands."""
    draws: SharedDraws | None = None
    has_ended: bool = field(default=False, init=False)

    def __iter__(self) -> Iterator[tuple[Any, Any, int, int]]:
        samples: Iterator[Any] | None = None
        for number in itertools.count(self.first):
            with contextlib.nullcontext() if self.seed is None else generators_kept():
                if self.draws:
                    self.draws.after_training()
                self._reseed(number)
                samples = iter(self.source) if samples is None else samples
                taken = list(itertools.islice(samples, self.size))
                if self.restart and not (taken or number):
                    self.source = self.restart()
                    samples = iter(self.source)
                    taken = list(itertools.islice(samples, self.size))
                if self.draws:
                    self.draws.after_reading()
                self.has_ended = len(taken) < self.size
                if not taken or (self.has_ended and self.drop_last):
                    return
                own = self._own_part(taken)
                self._reseed(number, self.replica.rank)
                batch = (*self.collate(own or taken), len(own), len(taken))
                if self.draws:
                    self.draws.after_collating()
            yield batch
            if self.has_ended:
                return

    def _reseed(self, *parts: int) -> None:
        if self.seed is not None:
            worker = get_worker_info()
            seed_all(derive_seed(self.seed, "stream", worker.id if worker else 0, *parts))

    def _own_part(self, samples: list[Any]) -> list[Any]:
        """As `Tensor.tensor_split` divides the rows of other data."""
        rank, (each, rest) = self.replica.rank, divmod(len(samples), self.replica.processes)
        start = rank * each + min(rank, rest)
        return samples[start : start + each + (rank < rest)]
