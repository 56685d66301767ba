"""A split as batches on the device: sliced from memory where it can be, else by `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

from dasktrain.errors import TrialError
from dasktrain.spec.settings import Component
from dasktrain.spec.trainer import EVERY_SPLIT, Trainer
from dasktrain.training.components import build_function, find_reference
from dasktrain.training.data.splits import Arrays, Split, inputs_and_targets
from dasktrain.training.devices import Replica
from dasktrain.training.nested import map_parts, map_tensors
from dasktrain.training.seeds import derive_seed, seed_all

Function = Callable[..., Any]


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    rows: int
    """How many rows of the batch belong to this process.

    0 marks a filler batch, which the process runs only to stay in step with the other ranks.
    """
    total: int
    """How many rows the batch has across all processes."""

    @property
    def size(self) -> int:
        """How many rows `inputs` holds."""
        return self.rows or self.total


class Batches:
    """Reads one split in batches, on this process's device.

    Floating-point inputs are cast to `dtype`, which is the dtype of the model's weights.
    """

    def __init__(
        self, name: str, split: Split, trainer: Trainer, replica: Replica, dtype: torch.dtype
    ) -> None:
        self._name, self._split, self._replica = name, split, replica
        self._options = options = trainer.loader_of(name)
        self._batch_size = options.batch_size or trainer.batch_size
        self._dtypes = (dtype, torch.promote_types(dtype, torch.float32))
        self._collate = _Collate(
            _function("loader.collate_fn", options.collate_fn),
            transform_of("transform", trainer.transform, name),
            transform_of("target_transform", trainer.target_transform, name),
        )
        self._batch_keys: list[tuple[int, list[int]]] = []
        self._loader: Iterable[Any] | None = None
        plain = self._collate == _Collate(None, None, None) and not options.num_workers
        self._pinned = bool(options.pin_memory) and replica.device.type == "cuda"
        in_memory = plain and not self._pinned and isinstance(split.source, Arrays)
        self._arrays: Arrays | None = split.source.on(replica.device) if in_memory else None
        needs_indexing = options.shuffle or options.sampler or options.persistent_workers
        if split.is_stream and (needs_indexing or replica.processes > 1):
            raise TrialError(
                f"{name} is an IterableDataset, which cannot be shuffled, sampled, "
                "read by persistent workers or shared between processes"
            )

    def __len__(self) -> int:
        if not hasattr(self._split.source, "__len__"):
            raise TrialError(f"{self._name} has no length; give the scheduler its number of steps")
        rows = len(self._sampler() if self._options.sampler else self._split)
        return rows // self._batch_size if self._options.drop_last else -(-rows // self._batch_size)

    def read(self, seed: int | None) -> Iterator[Batch]:
        """Yield one pass over the split.

        A `seed` reseeds the global random generators, so that the pass does not depend on what ran
        before. `None` leaves them as they are.
        """
        rank, processes = self._replica.rank, self._replica.processes
        if seed is None:
            seed = 0
        else:
            seed_all(seed, self._replica.device)
        if self._split.is_stream:
            stream = _BatchStream(
                self._split.source, self._collate, self._batch_size, self._options.drop_last
            )
            for inputs, targets, rows in self._new_loader(stream, seed):
                yield self._on_device(inputs, targets, rows, rows)
            return
        plan = self._plan_batches()
        # All ranks have drawn the same row order. From here on, dropout and noise must differ.
        if processes > 1:
            seed_all(derive_seed(seed, rank), self._replica.device)
        if self._arrays is not None:
            for rows, count, total in plan:
                yield self._on_device(*self._arrays.take(rows), count, total)
            return
        self._batch_keys[:] = [
            (derive_seed(seed, rank, number), rows.tolist())
            for number, (rows, _, _) in enumerate(plan)
        ]
        if self._loader is None:
            self._loader = self._new_loader(_BatchDataset(self._split.source, self._collate), seed)
        for (inputs, targets), (_, count, total) in zip(self._loader, plan, strict=True):
            yield self._on_device(inputs, targets, count, total)

    def close(self) -> None:
        """End persistent workers, which live as long as their loader."""
        self._loader = None

    def _plan_batches(self) -> list[tuple[Tensor, int, int]]:
        """For each batch: the indices into the source to read, `Batch.rows` and `Batch.total`.

        A process whose part of a batch is empty reads the whole batch as a filler.
        """
        options, split, replica = self._options, self._split, self._replica
        if options.sampler:
            order = torch.tensor([int(row) for row in self._sampler()], dtype=torch.long)
        elif self._name == "train" and options.shuffle is not False:
            order = torch.randperm(len(split))
        else:
            order = torch.arange(len(split))
        if options.drop_last:
            order = order[: len(order) - len(order) % self._batch_size]
        if not len(order):
            raise TrialError(
                f"{self._name} gives no batch of {self._batch_size} from {len(split)} rows"
            )
        if split.rows is not None:
            order = split.rows[order]
        if self._arrays is not None:
            order = order.to(self._arrays.first_input.device)
        plan = []
        for rows in torch.split(order, self._batch_size):
            own_rows = (
                rows.tensor_split(replica.processes)[replica.rank]
                if replica.processes > 1
                else rows
            )
            count = own_rows.numel()
            plan.append((own_rows if count else rows, count, rows.numel()))
        return plan

    def _sampler(self) -> Any:
        sampler = self._options.sampler
        assert sampler is not None
        make = find_reference("trainer.loader.sampler", sampler.type)
        return make(self._split, **sampler.arguments)

    def _new_loader(self, dataset: Dataset[Any], seed: int) -> Iterable[Any]:
        options, arguments = self._options, dict[str, Any]()
        if options.num_workers:
            arguments = {
                "num_workers": options.num_workers,
                "prefetch_factor": options.prefetch_factor,
                "persistent_workers": bool(options.persistent_workers),
                "timeout": options.timeout or 0,
                "worker_init_fn": _function("loader.worker_init_fn", options.worker_init_fn),
                # Only a forked worker inherits the imports from the code snapshot.
                "multiprocessing_context": "fork",
            }
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=None if self._split.is_stream else self._batch_keys,
            collate_fn=_unchanged,
            pin_memory=self._pinned,
            # Without its own generator, the loader would draw from the global one, and so change
            # dropout's random numbers.
            generator=torch.Generator().manual_seed(seed),
            **arguments,
        )

    def _on_device(self, inputs: Any, targets: Any, rows: int, total: int) -> Batch:
        device, (input_dtype, target_dtype) = self._replica.device, self._dtypes
        if self._options.num_workers and device.type == "cpu":
            # Copy the targets out of shared memory: the metrics keep them for many batches, and
            # each tensor from a loader worker holds a file descriptor open.
            targets = map_tensors(Tensor.clone, targets)
        return Batch(
            to_device(inputs, device, input_dtype),
            to_device(targets, device, target_dtype),
            rows,
            total,
        )


def to_device(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """`value` on `device`, with its floating-point tensors as `dtype`."""
    if not isinstance(value, Tensor):
        # Use the object's own `to` if it has one: a batch of graphs knows how to move itself, and a
        # PackedSequence must leave its batch sizes on the CPU.
        if device.type != "cpu" and callable(getattr(type(value), "to", None)):
            value = value.to(device)
        if isinstance(value, PackedSequence):
            return value._replace(data=to_device(value.data, device, dtype))
        return map_parts(lambda part: to_device(part, device, dtype), value)
    if value.dtype is not dtype and value.is_floating_point():
        value = value.to(dtype)
    return value if value.device == device else value.to(device, non_blocking=device.type != "cpu")


def transform_of(key: str, transforms: Mapping[str, Component], split: str) -> Function | None:
    return _function(key, transforms.get(split) or transforms.get(EVERY_SPLIT))


def _function(key: str, component: Component | None) -> Function | None:
    return build_function(f"trainer.{key}", component) if component else None


def _unchanged(batch: Any) -> Any:
    return batch


def _copy_arrays(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else map_tensors(Tensor.clone, value)


@dataclass(frozen=True)
class _Collate:
    """From samples to the inputs and targets of a batch."""

    collate: Function | None
    transform: Function | None
    target_transform: Function | None

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, Any]:
        if self.transform or self.target_transform:
            samples = [self._transformed(sample) for sample in samples]
        return inputs_and_targets((self.collate or default_collate)(list(samples)))

    def _transformed(self, sample: Any) -> Any:
        # Copy the sample: a transform may work in place, and the data set is cached for the
        # runner's next trials.
        inputs, target = (_copy_arrays(part) for part in inputs_and_targets(sample))
        transform = self.transform or _unchanged
        target = (self.target_transform or _unchanged)(target)
        if isinstance(sample, Mapping):
            (target_key,) = sample.keys() - inputs.keys()
            if len(inputs) == 1:
                return {key: transform(one) for key, one in inputs.items()} | {target_key: target}
            return {**transform(inputs), target_key: target}
        return (transform(inputs), target) if len(sample) == 2 else (*transform(inputs), target)


@dataclass
class _BatchDataset(Dataset[Any]):
    """A data set whose items are whole batches, keyed by (seed, row indices).

    A loader worker reseeds for each batch, so the batch does not depend on which worker makes it or
    on what that worker made before.
    """

    source: Any
    collate: _Collate

    def __getitem__(self, key: tuple[int, list[int]]) -> tuple[Any, Any]:
        seed, rows = key
        if get_worker_info() is not None:
            seed_all(seed)
        if get_many := getattr(self.source, "__getitems__", None):
            return self.collate(get_many(rows))
        return self.collate([self.source[row] for row in rows])


@dataclass
class _BatchStream(IterableDataset[Any]):
    """Groups the samples of an `IterableDataset` into batches of (inputs, targets, row count)."""

    source: Iterable[Any]
    collate: _Collate
    size: int
    drop_last: bool | None

    def __iter__(self) -> Iterator[tuple[Any, Any, int]]:
        samples = []
        for sample in self.source:
            samples.append(sample)
            if len(samples) == self.size:
                yield *self.collate(samples), len(samples)
                samples = []
        if samples and not self.drop_last:
            yield *self.collate(samples), len(samples)
