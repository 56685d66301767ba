"""The contents of `checkpoint.zip`, `best.zip` and `history.csv`, and CPU copies of live state."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dasktrain.data.nested import tensors_in
from dasktrain.errors import TrialError

CHECKPOINT, BEST, HISTORY = "checkpoint.zip", "best.zip", "history.csv"
_FORMAT = 2
"""Format 1 holds no position in the data, as it was always written between two epochs."""
_MEASURED = "measured.json"

Row = dict[str, float]
"""One row of the history: `epoch`, `lr` and the metrics, and `step` under `validate_steps`."""


@dataclass(frozen=True)
class SavedState:
    """A copy of a trial's weights, history and training state, as one zip file holds them.

    The copy shares no memory with the live model, so training can continue while it is written.
    """

    weights: dict[str, Any]
    history: list[Row]
    state: dict[str, Any]
    measured: dict[str, Any] = field(default_factory=dict)
    """Statistics of the data, saved so that a resume need not read all rows again."""

    @property
    def size(self) -> int:
        """The total size of the tensors, in bytes."""
        state = [value for name, value in self.state.items() if name != "classes"]  # only counts
        tensors = tensors_in((self.weights, state))
        return sum(each.numel() * each.element_size() for each in tensors)

    def write(self, path: Path) -> None:
        first_names = {id(each): name for name, each in reversed(self.weights.items())}
        numpy_weights = {name: each for name, each in self.weights.items() if _fits_numpy(each)}
        rest = {
            "format": _FORMAT,
            "state": self.state,
            "weights": {
                name: each.dtype if name in numpy_weights else each
                for name, each in self.weights.items()
            },
            "tied": {
                name: first_names[id(each)]
                for name, each in self.weights.items()
                if first_names[id(each)] != name
            },
            "metadata": getattr(self.weights, "_metadata", None),
        }
        with zipfile.ZipFile(path, "w") as archive:
            # The npz is written by hand: np.savez would mistake a weight named "file" for its own
            # `file` argument.
            with (
                _create_member(archive, "parameters.npz") as file,
                zipfile.ZipFile(file, "w") as arrays,
            ):
                for name, tensor in numpy_weights.items():
                    storable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
                    with _create_member(arrays, f"{name}.npy") as array_file:
                        np.save(array_file, storable.numpy())
            with _create_member(archive, "log.pkl") as file:
                pickle.dump(self.history, file, protocol=4)
            with _create_member(archive, "state.pt") as file:
                torch.save(rest, file, pickle_protocol=4)
            with _create_member(archive, _MEASURED) as file:
                file.write(json.dumps(self.measured, sort_keys=True).encode())

    @classmethod
    def read(cls, path: Path) -> SavedState | None:
        if not path.exists():
            return None
        with _opened(path) as archive:
            # weights_only=False, because a callback's state can be any object. The trial that
            # wrote this file ran the same code as this one.
            rest = torch.load(
                io.BytesIO(archive.read("state.pt")), map_location="cpu", weights_only=False
            )
            if rest["format"] > _FORMAT:
                raise TrialError(f"{path.name} was written by a newer dasktrain; install that one")
            arrays = np.load(io.BytesIO(archive.read("parameters.npz")))
            history = pickle.loads(archive.read("log.pkl"))
        weights: Any = OrderedDict()
        for name, each in rest["weights"].items():
            if name in rest.get("tied", ()):
                weights[name] = weights[rest["tied"][name]]
            elif isinstance(each, torch.dtype):  # the values are in the npz
                weights[name] = torch.from_numpy(arrays[name]).to(each)
            else:
                weights[name] = each
        weights._metadata = rest["metadata"]  # torch keeps the layers' version numbers here
        return cls(weights, history, rest["state"])


def read_measured(path: Path) -> dict[str, Any]:
    """Read only a checkpoint's data statistics, which are needed to build the model."""
    if not path.exists():
        return {}
    with _opened(path) as archive:
        is_there = _MEASURED in archive.namelist()
        return json.loads(archive.read(_MEASURED)) if is_there else {}


def count_rows(path: Path) -> int:
    """The length of a checkpoint's history. 0 if there is no such file."""
    if not path.exists():
        return 0
    with _opened(path) as archive:
        return len(pickle.loads(archive.read("log.pkl")))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, KeyError) as error:
        raise TrialError(f"{path.name} is damaged: {error}") from None


def history_csv(history: list[Row]) -> bytes:
    text = io.StringIO()
    columns = dict.fromkeys(name for row in history for name in row)
    writer = csv.DictWriter(text, list(columns) or ["epoch"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue().encode()


def _fits_numpy(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return not (value.is_floating_point() and value.element_size() == 1)


def _create_member(archive: zipfile.ZipFile, name: str) -> Any:
    # A ZipInfo has a fixed date, so that the same state always gives the same bytes.
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)


Frozen = tuple[bytes, list[Tensor]]
"""A pickle that refers to its tensors by number, and those tensors."""


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's state dict. Tied weights stay tied."""
    weights = model.state_dict()
    copies: dict[object, Any] = {}
    for name, value in list(weights.items()):
        is_plain = type(value) is Tensor and value.layout == torch.strided and value.numel()
        key = (value.data_ptr(), value.shape, value.stride(), value.dtype) if is_plain else name
        if key not in copies:
            copies[key] = _on_cpu(value) if isinstance(value, Tensor) else thaw(freeze(value))
        weights[name] = copies[key]
    return weights


def freeze(value: Any) -> Frozen:
    """A deep copy of any object, which remembers which of its tensors were on a GPU."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def thaw(frozen: Frozen, device: torch.device | None = None) -> Any:
    """Rebuild a frozen object, and move the tensors that were on a GPU to `device`."""
    return _Unpickler(frozen, device).load()


_Reference = tuple[int, bool, bool | None]
"""A tensor's number, whether it was on a GPU, and for a parameter its `requires_grad`."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[Tensor] = []
        self._numbers: dict[Tensor, int] = {}

    def persistent_id(self, each: Any) -> _Reference | None:
        if not isinstance(each, Tensor):
            return None
        if each not in self._numbers:
            self._numbers[each] = len(self.tensors)
            self.tensors.append(_on_cpu(each))
        trains = each.requires_grad if isinstance(each, nn.Parameter) else None
        return self._numbers[each], each.device.type != "cpu", trains


class _Unpickler(pickle.Unpickler):
    def __init__(self, frozen: Frozen, device: torch.device | None) -> None:
        super().__init__(io.BytesIO(frozen[0]))
        self._tensors, self._device = frozen[1], device
        self._thawed: dict[int, Tensor] = {}

    def persistent_load(self, reference: _Reference) -> Tensor:
        number, was_on_gpu, trains = reference
        if number not in self._thawed:
            tensor = self._tensors[number]
            tensor = tensor.to(self._device) if was_on_gpu and self._device else tensor
            self._thawed[number] = tensor if trains is None else nn.Parameter(tensor, trains)
        return self._thawed[number]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
