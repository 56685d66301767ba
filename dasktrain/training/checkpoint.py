"""Copying a trial's state, and storing it in `checkpoint.zip`, `best.zip` and `history.csv`."""

from __future__ import annotations

import copy
import csv
import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dasktrain.errors import TrialError
from dasktrain.protocol.wire import Position

CHECKPOINT, BEST, HISTORY = "checkpoint.zip", "best.zip", "history.csv"
_FORMAT = 1
_MEMBERS = ("parameters.npz", "log.pkl", "state.pt")

Row = dict[str, float]
"""One epoch of the history: `epoch`, `lr` and the metrics."""


@dataclass(frozen=True)
class SavedState:
    """A copy of a trial's weights, history and training state, as one zip file holds them.

    It shares no memory with the live model, so training can go on while it is written.
    """

    weights: dict[str, Any]
    history: list[Row]
    state: dict[str, Any]

    def write(self, path: Path) -> None:
        numpy_weights = {name: each for name, each in self.weights.items() if _fits_numpy(each)}
        rest = {
            "format": _FORMAT,
            "state": self.state,
            "weights": {
                name: each.dtype if name in numpy_weights else each
                for name, each in self.weights.items()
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
                torch.save(rest, file)

    @classmethod
    def read(cls, path: Path) -> SavedState | None:
        if not path.exists():
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                parts = {name: io.BytesIO(archive.read(name)) for name in _MEMBERS}
        except (zipfile.BadZipFile, KeyError) as error:
            raise TrialError(f"{path.name} is damaged: {error}") from None
        # weights_only=False, because a callback's state can be any object. The trial that wrote
        # this file ran the same code as this one.
        rest = torch.load(parts["state.pt"], map_location="cpu", weights_only=False)
        if rest["format"] > _FORMAT:
            raise TrialError(f"{path.name} was written by a newer dasktrain; install that one")
        arrays = np.load(parts["parameters.npz"])
        weights: Any = OrderedDict()
        for name, each in rest["weights"].items():
            in_npz = isinstance(each, torch.dtype)  # state.pt has only the dtype of those weights
            weights[name] = torch.from_numpy(arrays[name]).to(each) if in_npz else each
        weights._metadata = rest["metadata"]  # torch keeps the layers' version numbers here
        return cls(weights, pickle.load(parts["log.pkl"]), rest["state"])


@dataclass(frozen=True)
class Files:
    """The files of one commit, by name. Calling it with the trial's folder writes them there.

    It can be pickled, so that a rank of a parallel trial can send it to the runner.
    """

    position: Position
    contents: Mapping[str, SavedState | bytes]

    def __call__(self, folder: Path) -> Position:
        for name, content in self.contents.items():
            partial = folder / f".{name}.partial"
            if isinstance(content, SavedState):
                content.write(partial)
            else:
                partial.write_bytes(content)
            partial.replace(folder / name)
        return self.position


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's state dict on the CPU."""
    weights = model.state_dict()
    for name, value in weights.items():
        weights[name] = cpu_copy(value)
    return weights


def cpu_copy(value: Any) -> Any:
    """A deep copy with its tensors on the CPU."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is dict:
        return {key: cpu_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(cpu_copy(item) for item in value)
    return copy.deepcopy(value)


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
