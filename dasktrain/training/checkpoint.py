"""`checkpoint.zip`, `best.zip` and `history.csv`: copying the state, writing it, reading it."""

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

CHECKPOINT, BEST, HISTORY = "checkpoint.zip", "best.zip", "history.csv"
_FORMAT = 1
_MEMBERS = ("parameters.npz", "log.pkl", "state.pt")

Row = dict[str, float]


@dataclass(frozen=True)
class SavedState:
    """One moment of a trial. It shares no memory with the training that goes on."""

    weights: dict[str, Any]
    history: list[Row]
    state: dict[str, Any]

    def write(self, path: Path) -> None:
        plain = {name: each for name, each in self.weights.items() if _fits_numpy(each)}
        rest = {
            "format": _FORMAT,
            "state": self.state,
            "weights": {
                name: each.dtype if name in plain else each for name, each in self.weights.items()
            },
            "metadata": getattr(self.weights, "_metadata", None),
        }
        with zipfile.ZipFile(path, "w") as archive:
            # np.savez would take a weight named "file" for its own argument.
            with _member(archive, "parameters.npz") as file, zipfile.ZipFile(file, "w") as arrays:
                for name, tensor in plain.items():
                    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
                    with _member(arrays, f"{name}.npy") as array_file:
                        np.save(array_file, wide.numpy())
            with _member(archive, "log.pkl") as file:
                pickle.dump(self.history, file, protocol=4)
            with _member(archive, "state.pt") as file:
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
        # A callback's state is any object, and the trial that wrote it ran the same code.
        rest = torch.load(parts["state.pt"], map_location="cpu", weights_only=False)
        if rest["format"] > _FORMAT:
            raise TrialError(f"{path.name} was written by a newer dasktrain; install that one")
        arrays = np.load(parts["parameters.npz"])
        weights: Any = OrderedDict()
        for name, each in rest["weights"].items():
            plain = isinstance(each, torch.dtype)
            weights[name] = torch.from_numpy(arrays[name]).to(each) if plain else each
        weights._metadata = rest["metadata"]  # the layers' versions, where torch keeps them
        return cls(weights, pickle.load(parts["log.pkl"]), rest["state"])


@dataclass(frozen=True)
class Files:
    """What one commit writes. It can be pickled, and is called with the trial's folder."""

    contents: Mapping[str, SavedState | bytes]

    def __call__(self, folder: Path) -> None:
        for name, content in self.contents.items():
            partial = folder / f".{name}.partial"
            if isinstance(content, SavedState):
                content.write(partial)
            else:
                partial.write_bytes(content)
            partial.replace(folder / name)


def weights_of(model: nn.Module) -> dict[str, Any]:
    """A copy of the model's state dict on the CPU."""
    weights = model.state_dict()
    for name, value in weights.items():
        weights[name] = copied(value)
    return weights


def copied(value: Any) -> Any:
    """A deep copy with its tensors on the CPU."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item) for item in value)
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


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    # A ZipInfo has a fixed date, so that the same state always gives the same bytes.
    return archive.open(zipfile.ZipInfo(name), "w", force_zip64=True)
