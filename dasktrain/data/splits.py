"""A trial's data and its splits, each of which is tensors in memory or any `Dataset`."""

from __future__ import annotations

import copy
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from dasktrain.data.nested import map_tensors, tensors_in
from dasktrain.errors import TrialError
from dasktrain.spec.schema.data import Stratify

TARGET_KEYS = ("target", "targets", "label", "labels", "y")
"""The keys under which a dict sample may hold its target, and `forward` may take its labels."""
_SHARE_OF_FREE_MEMORY = 0.25
_HASHED_VALUES = 1024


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


class Arrays:
    """Inputs and targets as tensors in memory.

    With `pixels`, the inputs are stored as bytes and scaled to [0, 1] when they are read.
    """

    def __init__(self, inputs: Any, targets: Any, *, pixels: bool = False) -> None:
        self.inputs = inputs
        self.targets = targets
        self.pixels = pixels
        self.first_input = next(tensors_in(inputs))
        self._gpu_copy: Arrays | None = None

    def __len__(self) -> int:
        return len(self.first_input)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        inputs, targets = map_tensors(lambda t: t[index], (self.inputs, self.targets))
        return self._scaled(inputs), targets

    def take(self, rows: Tensor) -> tuple[Any, Any]:
        inputs = map_tensors(lambda t: t.index_select(0, rows), self.inputs)
        targets = map_tensors(lambda t: t.index_select(0, rows), self.targets)
        return self._scaled(inputs), targets

    @functools.cached_property
    def hashes(self) -> Any:
        """A checksum of each row's first input, or of evenly spaced values of a large one."""
        inputs = self.first_input
        if inputs.layout != torch.strided or not inputs.numel():
            return np.zeros(0, np.uint32)
        step = -(-inputs[0].numel() // _HASHED_VALUES)
        chunks = torch.split(inputs, 4096)
        blocks = (chunk.reshape(len(chunk), -1)[:, ::step].cpu() for chunk in chunks)
        copies = (block.new_empty(block.shape).copy_(block) for block in blocks)
        rows = (row for block in copies for row in block.view(torch.uint8).numpy())
        return np.fromiter(map(zlib.crc32, rows), np.uint32)

    def _scaled(self, inputs: Any) -> Any:
        # Divide by a tensor: with a scalar, CUDA multiplies by the inverse and rounds differently.
        return inputs / inputs.new_full((), 255) if self.pixels else inputs

    def on(self, device: torch.device) -> Arrays:
        """A cached copy on the GPU `device`, or `self` if it would take too much GPU memory."""
        if device.type == "cpu":
            return self
        if self._gpu_copy is None:
            both = (self.inputs, self.targets)
            size = sum(tensor.nbytes for tensor in tensors_in(both))
            if size > _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]:
                return self
            self._gpu_copy = Arrays(*map_tensors(lambda t: t.to(device), both), pixels=self.pixels)
        return self._gpu_copy


@dataclass(frozen=True)
class Split:
    """Some or all `rows` of a source. Holding rows out copies no data."""

    source: Any
    rows: Tensor | None = None

    @property
    def is_stream(self) -> bool:
        return isinstance(self.source, IterableDataset)

    @functools.cached_property
    def first_state(self) -> Any:
        """The initial `state_dict` of a seekable stream, from which every trial starts."""
        return copy.deepcopy(self.source.state_dict())

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.source[index if self.rows is None else int(self.rows[index])]

    def select(self, rows: Sequence[int]) -> Split:
        chosen = torch.as_tensor(rows, dtype=torch.long)
        return Split(self.source, chosen if self.rows is None else self.rows[chosen])


@dataclass(frozen=True, kw_only=True)
class Data:
    train: list[Split]
    """The training split of each stage, or a single one that all stages share."""
    others: dict[str, Split]
    """The loaded splits besides `train`, by name."""
    held_out: list[Split] = field(default_factory=list)
    """Each stage's `val` split, if it was held out from the stage's training rows."""
    val_split: float | None = None
    stratified: Stratify = False
    """The value of `trainer.stratify` with which `val` was held out."""
    declared_splits: tuple[str, ...] = ()
    """The names of all splits of built-in data, including those that this step does not load."""
    preprocessing: dict[str, Any] | None = None
    """What a built-in data type learned from the training rows, as plain data."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The model factory's arguments, such as `classes`, that are known from loading."""
    vectors: tuple[Tensor, Tensor] | None = None
    """Positions in the vocabulary, and the pretrained vectors of those words."""
    notes: tuple[str, ...] = ()
    """How the data was read, for the log."""
    measured: dict[str, Any] = field(default_factory=dict)
    """A cache of the facts that took a pass over the data, for the runner's next trials."""

    def scored(self, stage: int) -> dict[str, Split]:
        """The splits that stage number `stage` is scored on, by name: all except `train`."""
        if not self.held_out:
            return self.others
        return {"val": self.held_out[min(stage, len(self.held_out) - 1)], **self.others}


def as_stages(value: Any) -> list[Split]:
    """The data's `train` entry, which is one data set or one per stage, as a list of splits."""
    if isinstance(value, (list, tuple)) and value and not (_is_pair(value) or _is_samples(value)):
        return [as_split(f"train[{number}]", each) for number, each in enumerate(value)]
    return [as_split("train", value)]


def as_split(name: str, value: Any) -> Split:
    if type(value) is Subset:  # what random_split gives
        split = as_split(name, value.dataset).select(value.indices)
    elif type(value) is TensorDataset and len(value.tensors) > 1:
        split = Split(_arrays(name, *inputs_and_targets(value.tensors)))
    elif _is_samples(value):
        split = Split(value)
    elif _is_pair(value):
        split = Split(_arrays(name, *value))
    elif isinstance(value, IterableDataset):
        return Split(value)
    elif hasattr(value, "__getitem__") and not (
        is_array(value) or isinstance(value, (Mapping, str, tuple, list))
    ):
        split = Split(value)
    else:
        raise TrialError(
            f"data: the split {name} is a {type(value).__name__}; give a Dataset, a list of "
            "dicts, or an (inputs, targets) pair of tensors or arrays"
        )
    if not len(split):
        raise TrialError(f"data: the split {name} has no rows")
    return split


def inputs_and_targets(item: Any, *, needs_targets: bool = True) -> tuple[Any, Any]:
    """Split a sample or batch into (inputs, targets). Optional targets are `None` if missing."""
    if isinstance(item, Mapping):
        for key in TARGET_KEYS:
            if key in item:
                return {name: value for name, value in item.items() if name != key}, item[key]
        if not needs_targets:
            return dict(item), None
        raise TrialError(
            f"data: a sample has the keys {', '.join(map(str, item))}; "
            f"its target must be under one of: {', '.join(TARGET_KEYS)}"
        )
    if not isinstance(item, (tuple, list)) or len(item) < 2:
        if not needs_targets:
            return (item[0] if isinstance(item, (tuple, list)) and item else item), None
        raise TrialError(
            f"data: a sample is a {type(item).__name__} with no target; "
            "give (inputs, target), or a dict"
        )
    return (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]


def as_tensors(value: Any) -> Any:
    """Convert arrays to tensors, also inside tuples and mappings."""
    if isinstance(value, Mapping):
        return {key: as_tensors(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and any(is_array(item) for item in value):
        return tuple(as_tensors(item) for item in value)
    if isinstance(value, Tensor):
        return value.detach()
    if hasattr(value, "toarray"):
        raise TrialError(
            "data: a matrix is sparse; call its .toarray(), or have a Dataset do so for each row"
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TrialError(f"data: an array holds {array.dtype} values; only numbers can be used")
    # Torch needs native byte order, and has few operations on unsigned types above 8 bits.
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    dtype = np.dtype(np.int64) if wide_unsigned else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, dtype, requirements=["C", "W"]))


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def _is_pair(value: Any) -> bool:
    """Whether `value` is the `(inputs, targets)` of a whole split."""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return False
    if isinstance(value[1], list) and value[1] and isinstance(value[1][0], (int, float)):
        return True
    return any(is_array(part) or isinstance(part, Mapping) for part in value)


def _is_samples(value: Any) -> bool:
    """Whether `value` is a list of samples, as opposed to a list of data sets for stages.

    A sample is a dict, or a tuple that ends in a scalar target. Two dicts that have no target key
    are taken for `(inputs, targets)`.
    """
    if not (isinstance(value, list) and value):
        return False
    if all(isinstance(each, Mapping) for each in value[:2]):
        return len(value) > 2 or any(key in value[0] for key in TARGET_KEYS)
    if not (isinstance(value[0], tuple) and value[0]):
        return False
    target = value[0][-1]
    return isinstance(target, (int, float)) or getattr(target, "ndim", None) == 0


def _arrays(name: str, inputs: Any, targets: Any) -> Arrays:
    inputs, targets = as_tensors(inputs), as_tensors(targets)
    lengths = [len(each) if each.ndim else 0 for each in tensors_in((inputs, targets))]
    if len(set(lengths)) != 1:
        raise TrialError(f"data: the inputs and targets of {name} differ in length: {lengths}")
    return Arrays(inputs, targets)
