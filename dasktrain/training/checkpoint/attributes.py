"""The plain data that training has changed in the attributes of a user's objects.

Callbacks keep their patience in an attribute, modules the outputs of an epoch's steps, and layers
an annealed temperature. No framework's checkpoint has these, so a trial that pauses would train
differently.
"""

from __future__ import annotations

import hashlib
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdRef

from dasktrain.training.torch_internals import version_of

_SEQUENCES = (list, tuple, set, deque)
_MAPPINGS = (dict, defaultdict, OrderedDict, Counter)
_INTEGERS = {each.itemsize: each for each in (torch.int8, torch.int16, torch.int32, torch.int64)}
_SAMPLED = 1000
_MOST_DEPTH = 50
_IN_PLACE = "in place"
_BUFFER = "buffer "
MODULE_NAMES = frozenset(vars(torch.nn.Module()))


class Attributes:
    """Tracks the attributes of `owners`, such as callbacks and a model's layers, by name.

    Create it as training begins, before any restore.
    """

    def __init__(self, owners: Mapping[str, Any], left_out: Iterable[str] = ()) -> None:
        self._owners, self._left_out = owners, {*MODULE_NAMES, *left_out}
        self._at_first = self._data()
        self._marks = {key: mark_of(value) for key, value in self._at_first.items()}

    def note_changes(self) -> dict[Any, Any]:
        """Return the attributes that were ever seen to change, even if they have changed back."""
        data = self._data()
        self._marks = {k: x for k, x in self._marks.items() if k in data and mark_of(data[k]) == x}
        return {key: value for key, value in data.items() if key not in self._marks}

    def state(self) -> bytes:
        torch.save(self.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def restore(self, state: bytes, device: torch.device) -> None:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        self.load_state_dict(torch.load(io.BytesIO(state), place, weights_only=False))

    def state_dict(self) -> dict[Any, Any]:
        changed = self.note_changes()
        kept = [key for key, value in changed.items() if self._at_first.get(key, changed) is value]
        return changed | {_IN_PLACE: kept}

    def load_state_dict(self, values: dict[Any, Any]) -> None:
        """Restore the attributes. One changed in place is filled in place, as it may be shared."""
        in_place = values.pop(_IN_PLACE, ())
        for (key, name), value in values.items():
            self._marks.pop((key, name), None)
            if (owner := self._owners.get(key)) is None:
                continue
            restored = filled(_held(owner).get(name), value) if (key, name) in in_place else value
            if name.startswith(_BUFFER):
                owner.register_buffer(name.removeprefix(_BUFFER), restored, persistent=False)
            else:
                vars(owner)[name] = restored

    def _data(self) -> dict[tuple[str, str], Any]:
        return {
            (key, name): value
            for key, owner in self._owners.items()
            for name, value in _held(owner).items()
            if name not in self._left_out and is_data(value)
        }


def _held(owner: Any) -> dict[str, Any]:
    """An object's attributes, and a module's buffers that its `state_dict` leaves out.

    A layer's cache is often such a buffer, with its length in an attribute, so both are needed.
    """
    held: dict[str, Any] = vars(owner)
    buffers = held.get("_non_persistent_buffers_set", ())
    return held | {_BUFFER + name: getattr(owner, name, None) for name in buffers}


def filled(target: Any, value: Any) -> Any:
    """`target` with the contents of `value`, or `value` itself if `target` cannot take them."""
    if len({(type(each), getattr(each, "shape", None)) for each in (target, value)}) > 1:
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        with torch.no_grad():
            target[...] = value
    elif isinstance(value, list | deque | set | dict):
        target.clear()
        (target.extend if isinstance(value, list | deque) else target.update)(value)
    else:
        return value
    return target


def digest(array: Any) -> object:
    return hashlib.sha256(array.tobytes()).digest()


def mark_of(value: Any, of_array: Callable[[Any], object] = digest) -> object:
    """A fingerprint that stays equal for as long as `value` is unchanged."""
    if type(value) in _SEQUENCES + _MAPPINGS:
        parts = value.items() if isinstance(value, dict) else value
        return [mark_of(each, of_array) for each in parts]
    if isinstance(value, torch.Tensor):  # a change through `.data` leaves the version as it is
        return WeakIdRef(value), version_of(value), _checksum(value)
    if isinstance(value, np.ndarray):
        return of_array(value)
    return repr(value)


def _checksum(tensor: torch.Tensor) -> object:
    """The sum of a tensor's bits, and a sample. A hash would copy what may be a whole data set.

    The sum of the values would not do: the gradients of a softmax, for one, add up to zero.
    """
    integer = _INTEGERS.get(tensor.element_size())
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    if integer is None or is_special or tensor.layout != torch.strided:
        return None
    bits, count = tensor.detach().resolve_conj().resolve_neg().view(integer), tensor.numel()
    sample = bits.take(torch.arange(0, count, count // _SAMPLED + 1, device=bits.device))
    return digest(torch.cat([sample, bits.sum(dtype=integer)[None]]).cpu().numpy())


def is_data(value: Any, depth: int = 0) -> bool:
    """Whether `value` is plain data, which a copy can replace, unlike a parameter or a module."""
    if depth > _MOST_DEPTH:  # it may contain itself
        return False
    if type(value) in _MAPPINGS:
        is_picklable = getattr(value, "default_factory", None) in (None, int, float, list, dict)
        return is_picklable and all(is_data(each, depth + 1) for each in value.items())
    if type(value) in _SEQUENCES:
        return all(is_data(each, depth + 1) for each in value)
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return value is None or type(value) in (torch.Tensor, bool, int, float, str)
