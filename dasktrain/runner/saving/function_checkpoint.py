"""The checkpoint file of a function: two pickles, of its epoch and of the user's state."""

from __future__ import annotations

import operator
import pickle
import sys
from pathlib import Path
from typing import Any, BinaryIO

from dasktrain.protocol.trial_files import CHECKPOINT, OWN_FOLDER


def write_checkpoint(folder: Path, epoch: int, state: Any) -> None:
    (folder / OWN_FOLDER).mkdir(exist_ok=True)
    new = folder / f"{CHECKPOINT}.new"
    with new.open("wb") as file:
        pickle.dump(epoch, file)
        _dump(state, file)
    new.replace(folder / CHECKPOINT)


def read_epoch(folder: Path) -> int | None:
    if not (folder / CHECKPOINT).exists():
        return None
    with (folder / CHECKPOINT).open("rb") as file:
        return int(pickle.load(file))


def read_state(folder: Path) -> Any:
    if not (folder / CHECKPOINT).exists():
        return None
    with (folder / CHECKPOINT).open("rb") as file:
        pickle.load(file)
        return pickle.load(file)


def _dump(state: Any, file: BinaryIO) -> None:
    """Pickle `state`, with the memory that several tensors share written once.

    Each tensor hands pickle a new wrapper of its whole storage, which pickle would write again.
    So every wrapper but the first is written as a reference to the first.
    """
    import cloudpickle

    torch = sys.modules.get("torch")
    first_wrappers: dict[tuple[int, object], Any] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if torch is not None and type(value) is torch.storage.TypedStorage:
                key = (value._untyped_storage._cdata, value.dtype)
                if (first := first_wrappers.setdefault(key, value)) is not value:
                    return operator.getitem, ([first], 0)
            return super().reducer_override(value)

    Pickler(file).dump(state)
