"""Values that belong together, such as an object's attributes, and how training has changed them.

They are restored all or not at all. A new object, a text or a lone flag usually stands for what is
done once in each process, such as a download, so only a change of numbers is worth restoring.
"""

from __future__ import annotations

import itertools
import numbers
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dasktrain.data.nested import map_parts
from dasktrain.training.checkpoint.attributes import digest, filled, is_data, mark_of

Read = Callable[[], Mapping[Any, Any]]
Write = Callable[[Any, Any], object]
_MOST_VALUES = 100_000
"""A container that starts with more values is taken for a constant, as checking it is slow."""
_MOST_HASHED = 1_000_000
_FLAGS = (bool, type(None), torch.Size, torch.device, torch.dtype)


@dataclass
class Changes:
    data: dict[Any, Any] = field(default_factory=dict)
    """What `Holder.restore` takes. It is empty if the changes cannot all be restored."""
    lost: str | None = None
    """Which numbers are then lost, and why."""


class Holder:
    """Tracks what `read` gives. `model` has the addresses of tensors that are saved elsewhere."""

    def __init__(self, read: Read, write: Write, model: Container[int], is_global: bool) -> None:
        self._read, self._write, self._model, self._is_global = read, write, model, is_global
        self._constants = {name for name, value in read().items() if _is_constant(value)}
        self.at_first = self._values()
        data = {name: value for name, value in self.at_first.items() if self._is_data(value)}
        self._marks: dict[Any, object] = {
            name: mark_of(value, _sampled) for name, value in data.items()
        }
        self._arrays = {name: _arrays_in(value) for name, value in data.items()}
        self._numbers = {name for name, x in data.items() if _is_numeric(x) and list(_leaves(x))}

    def changes(self) -> Changes:
        values, data = self._values(), {}
        others = [name for name in self.at_first if name not in values]
        flags: list[Any] = []
        objects = {name for name, value in values.items() if not self._is_data(value)}
        for name, value in values.items():
            is_same = name in self.at_first and self.at_first[name] is value
            if name in objects or (self._is_global and self._is_loaded(name, value)):
                others += [name] if name in self._marks or not is_same else []
                if is_same and name in self._marks and self._is_wrapped(value):
                    return Changes(lost=f"{name}, whose items cannot be saved,")
            elif name not in self._marks or mark_of(value, _sampled) != self._marks[name]:
                self._marks[name] = object()  # it may change back
                arrays = list(map(id, self._arrays.get(name, ())))
                data[name] = value, is_same, is_same and arrays == list(map(id, _arrays_in(value)))
                if not _is_numeric(value):
                    (flags if isinstance(value, _FLAGS) else others).append(name)
        if self._is_global or objects:
            others += flags  # a flag may be about the object beside it
        if not others:
            return Changes(data if len(data) > len(flags) else {})
        lost = [name for name in data if name in self._numbers and name not in others]
        return Changes(
            lost=f"{lost[0]}, which cannot be saved without {others[0]}," if lost else None
        )

    def restore(self, data: Mapping[Any, Any]) -> None:
        """Restore `data`. What changed in place is filled in place, as others may refer to it."""
        live = self._read()
        for name, (value, in_place, has_its_arrays) in data.items():
            self._marks[name] = object()
            value = _with_arrays_of(live.get(name), value) if has_its_arrays else value
            self._write(name, filled(live.get(name), value) if in_place else value)

    def _values(self) -> dict[Any, Any]:
        return {name: x for name, x in self._read().items() if name not in self._constants}

    def _is_data(self, value: object) -> bool:
        is_plain = is_data(value) or type(value) in (nn.Parameter, *_FLAGS)
        return is_plain and not self._is_models(value)

    def _is_models(self, value: object) -> bool:
        return any(address_of(each) in self._model for each in _arrays_in(value))

    def _is_wrapped(self, value: object) -> bool:
        """Whether `value` has numbers in containers of the user's own, such as named tuples."""
        return _is_numeric(value) and not (self._is_models(value) or is_data(value))

    def _is_loaded(self, name: Any, value: object) -> bool:
        """Whether `value` looks like a table that was loaded on first use."""
        sizes = (np.prod(np.shape(each)) for each in _arrays_in(value))
        return name not in self._numbers and sum(sizes) > _MOST_VALUES


def address_of(value: object) -> int | None:
    """Where a tensor's memory begins, which its views share."""
    if type(value) not in (Tensor, nn.Parameter):
        return None
    assert isinstance(value, Tensor)
    return value.untyped_storage().data_ptr() or None if value.layout == torch.strided else None


def _sampled(array: Any) -> object:
    """A fingerprint from a large array's sum and a sample, since it may be a whole data set."""
    if array.size > _MOST_HASHED and array.dtype.kind in "biufc":
        return repr(array.sum()), digest(array.flat[:: array.size // _MOST_HASHED + 1])
    return digest(array)


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    if depth and isinstance(value, list | tuple | set | deque | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each, depth - 1)
    else:
        yield value


def _arrays_in(value: object) -> list[Any]:
    return [each for each in _leaves(value) if isinstance(each, Tensor | np.ndarray)]


def _is_numeric(value: object) -> bool:
    kinds = numbers.Number, Tensor, np.ndarray, np.generic, type(None)
    return not isinstance(value, _FLAGS) and all(isinstance(x, kinds) for x in _leaves(value))


def _is_constant(value: object) -> bool:
    leaves = list(itertools.islice(_leaves(value), _MOST_VALUES + 1))
    return len(leaves) > _MOST_VALUES or np.memmap in map(type, leaves)


def _with_arrays_of(live: Any, saved: Any) -> Any:
    """`saved`, after its tensors and arrays have been copied into those of `live`."""
    arrays = iter(_arrays_in(live))

    def rebuild(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return filled(next(arrays, None), value)
        if isinstance(value, deque):
            return deque(map(rebuild, value), value.maxlen)
        return map_parts(rebuild, value)

    return saved if isinstance(saved, Tensor | np.ndarray) else rebuild(saved)
