"""Reading a split in batches: by slicing tensors in memory if possible, else by `DataLoader`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from dasktrain import stop_signal
from dasktrain.data.nested import map_parts, map_tensors
from dasktrain.data.splits import Arrays, Batch, Split, inputs_and_targets
from dasktrain.errors import TrialError
from dasktrain.seeds import derive_seed, seed_all
from dasktrain.spec.schema.settings import Component
from dasktrain.spec.schema.trainer import EVERY_SPLIT, Trainer
from dasktrain.training.components import build_function, find_reference
from dasktrain.training.devices import Replica
from dasktrain.training.loading.passes import BatchStream, Pass, Position, can_seek, copy_at

Function = Callable[..., Any]


class Batches:
    """Reads one split in batches, on this process's device.

    Floating-point inputs are cast to `dtype`, which is the dtype of the model's weights. With
    `has_grace`, loader workers survive a stop signal, so that the trial can still checkpoint.
    """

    def __init__(
        self,
        name: str,
        split: Split,
        trainer: Trainer,
        replica: Replica,
        dtype: torch.dtype,
        *,
        has_grace: bool = False,
    ) -> None:
        self._has_grace = has_grace
        self._name, self._split, self._replica = name, split, replica
        self.device, self.is_stream = replica.device, split.is_stream
        self._options = options = trainer.loader_of(name)
        self.batch_size = options.batch_size or trainer.batch_size
        self._dtypes = (dtype, torch.promote_types(dtype, torch.float32))
        inputs, targets = trainer.transform, trainer.target_transform
        self._collate = _Collate(
            _function("loader.collate_fn", options.collate_fn),
            _function("transform", inputs.get(name) or inputs.get(EVERY_SPLIT)),
            _function("target_transform", targets.get(name) or targets.get(EVERY_SPLIT)),
            needs_targets=not trainer.has_model_loss,
        )
        self._batch_keys: list[tuple[int, list[int]]] = []
        self._loader: Iterable[Any] | None = None
        plain = self._collate.is_plain and not options.num_workers
        self._pinned = bool(options.pin_memory) and replica.device.type == "cuda"
        self.is_in_memory = plain and not self._pinned and isinstance(split.source, Arrays)
        self._arrays: Arrays | None = split.source.on(self.device) if self.is_in_memory else None
        needs_indexing = options.shuffle or options.sampler or options.persistent_workers
        if split.is_stream and needs_indexing:
            raise TrialError(
                f"{name} is an IterableDataset, which cannot be shuffled, sampled "
                "or read by persistent workers"
            )

    def take(self, rows: Tensor) -> Batch:
        """The given `rows` of an in-memory split, as one batch."""
        assert self._arrays is not None
        return self._on_device(*self._arrays.take(rows), len(rows), len(rows))

    def count(self) -> int | None:
        """How many batches a pass has, or `None` for a stream without a length."""
        if not hasattr(self._split.source, "__len__"):
            return None
        rows = len(self._sampler() if self._options.sampler else self._split)
        return rows // self.batch_size if self._options.drop_last else -(-rows // self.batch_size)

    def read(self, seed: int | None, position: Position | None = None) -> Pass:
        """Start a pass over the split, or resume an earlier one at `position`.

        A `seed` reseeds the global random generators, so that the pass does not depend on what ran
        before. `None` leaves them as they are.
        """
        replica, position = self._replica, position or Position()
        if seed is None:
            seed = 0
        else:
            seed_all(seed, replica.device)
        plan = None if self.is_stream else self._plan_batches()
        # All ranks have drawn the same row order. From here on, dropout and noise must differ.
        if replica.processes > 1:
            seed_all(derive_seed(seed, replica.rank), replica.device)
        if plan is None:
            return self._read_stream(seed, position)
        return Pass(self._read_rows(plan, seed, position.batches), position, len(plan))

    def _read_rows(
        self, plan: list[tuple[Tensor, int, int]], seed: int, first: int
    ) -> Generator[Batch]:
        plan = plan[first:]
        if self._arrays is not None:
            for rows, count, total in plan:
                yield self._on_device(*self._arrays.take(rows), count, total)
            return
        self._batch_keys[:] = [
            (derive_seed(seed, self._replica.rank, number), rows.tolist())
            for number, (rows, _, _) in enumerate(plan, first)
        ]
        if self._loader is None:
            self._loader = self._new_loader(_BatchDataset(self._split.source, self._collate), seed)
        for (inputs, targets), (_, count, total) in zip(self._loader, plan, strict=True):
            yield self._on_device(inputs, targets, count, total)

    def _read_stream(self, seed: int, position: Position) -> Pass:
        source, is_read_here = self._split.source, not self._options.num_workers
        seeks = is_read_here and can_seek(source)
        restart = None
        if seeks:
            restart = functools.partial(copy_at, source, self._split.first_state)
            is_new = position.stream_state is None
            source = restart() if is_new else copy_at(source, position.stream_state)
        stream = BatchStream(
            source=source,
            restart=restart,
            collate=self._collate,
            size=self.batch_size,
            drop_last=bool(self._options.drop_last),
            replica=self._replica,
            seed=seed,
            first=position.batches if seeks else 0,
        )
        loaded = iter(() if position.is_over else self._new_loader(stream, seed))
        done = 0 if position.is_over else position.batches - stream.first
        if sum(1 for _ in itertools.islice(loaded, done)) < done:
            raise TrialError(
                f"{self._name} ends before batch {position.batches}, where the checkpoint was "
                "taken; a stream must give the same samples each time that a trial reads it"
            )
        batches = (self._on_device(*each) for each in loaded)
        return Pass(batches, position, stream=stream if is_read_here else None)

    def close(self) -> None:
        """End persistent workers, which live as long as their loader."""
        self._loader = None

    def order_of_rows(self) -> Tensor:
        """The indices into the source for one pass. Shuffling draws from torch's generator."""
        options, split = self._options, self._split
        if options.sampler:
            order = torch.tensor([int(row) for row in self._sampler()], dtype=torch.long)
        elif self._name == "train" and options.shuffle is not False:
            order = torch.randperm(len(split))
        else:
            order = torch.arange(len(split))
        if options.drop_last:
            order = order[: len(order) - len(order) % self.batch_size]
        if not len(order):
            raise TrialError(
                f"{self._name} gives no batch of {self.batch_size} from {len(split)} rows"
            )
        if split.rows is not None:
            order = split.rows[order]
        if self._arrays is not None:
            order = order.to(self._arrays.first_input.device)
        return order

    def _plan_batches(self) -> list[tuple[Tensor, int, int]]:
        """For each batch: the indices into the source to read, `Batch.rows` and `Batch.total`.

        A process whose part of a batch is empty reads the whole batch as a filler.
        """
        plan, replica = [], self._replica
        for rows in torch.split(self.order_of_rows(), self.batch_size):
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
                "worker_init_fn": functools.partial(
                    _init_worker,
                    _function("loader.worker_init_fn", options.worker_init_fn),
                    self._has_grace,
                ),
                # Only a forked worker inherits the imports from the code snapshot.
                "multiprocessing_context": "fork",
            }
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=None if self.is_stream else self._batch_keys,
            collate_fn=_unchanged,
            pin_memory=self._pinned,
            # Without its own generator, the loader would draw from the global one, and so change
            # dropout's random numbers.
            generator=torch.Generator().manual_seed(seed),
            **arguments,
        )

    def _on_device(self, inputs: Any, targets: Any, rows: int, total: int) -> Batch:
        device, (input_dtype, target_dtype) = self.device, self._dtypes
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


def _function(key: str, component: Component | None) -> Function | None:
    return build_function(f"trainer.{key}", component) if component else None


def _init_worker(users_function: Function | None, has_grace: bool, number: int) -> None:
    if has_grace:  # a job queue may signal all processes, but the last step needs its batches
        stop_signal.listen()
    if users_function:
        users_function(number)


def _unchanged(batch: Any) -> Any:
    return batch


def _stacked(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except RuntimeError as error:
        raise TrialError(
            f"data: the samples of a batch cannot be stacked ({error}); if they differ in length, "
            "give every split a trainer.loader.collate_fn that pads them"
        ) from error


def _copy_arrays(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else map_tensors(Tensor.clone, value)


@dataclass(frozen=True)
class _Collate:
    """Applies the transforms to samples, and collates them into a batch's inputs and targets."""

    collate: Function | None
    transform: Function | None
    target_transform: Function | None
    needs_targets: bool

    @property
    def is_plain(self) -> bool:
        return self.collate is self.transform is self.target_transform is None

    def __call__(self, samples: Sequence[Any]) -> tuple[Any, Any]:
        if self.transform or self.target_transform:
            samples = [self._transformed(sample) for sample in samples]
        batch = (self.collate or _stacked)(list(samples))
        return inputs_and_targets(batch, needs_targets=self.needs_targets)

    def _transformed(self, sample: Any) -> Any:
        # Copy the sample: a transform may work in place, and the data set is cached for the
        # runner's next trials.
        parts = inputs_and_targets(sample, needs_targets=self.needs_targets)
        inputs, target = (_copy_arrays(part) for part in parts)
        transform = self.transform or _unchanged
        if target is None and not self.needs_targets:
            if isinstance(inputs, Mapping) and len(inputs) == 1:
                return {key: transform(one) for key, one in inputs.items()}
            return transform(inputs)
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
