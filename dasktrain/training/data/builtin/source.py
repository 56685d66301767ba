"""What each built-in data type provides."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from dasktrain.spec.data import BuiltinData
from dasktrain.training.data.builtin.table import Table, read_table

S = TypeVar("S", bound=BuiltinData)
Learned = Mapping[str, Any]


class DataSource(ABC, Generic[S]):
    """Turns rows into inputs. What it learns from the training rows is plain data."""

    shaping: ClassVar[tuple[str, ...]]
    """The settings that only count while learning."""
    pixels: ClassVar[bool] = False

    def __init__(self, settings: S, locate: Callable[[str], Path]) -> None:
        self.settings, self.locate = settings, locate

    @abstractmethod
    def read(self, path: str) -> Table:
        """The rows of one split, with the target in its column."""

    @abstractmethod
    def new_rows(self, rows: Any, learned: Learned) -> Table:
        """What a user wants predictions for, as a table with no target."""

    @abstractmethod
    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]: ...

    @abstractmethod
    def encode(self, table: Table, learned: Learned) -> Tensor: ...

    @abstractmethod
    def describe(self, learned: Learned) -> list[str]:
        """Lines for the log."""

    def read_table(self, path: str | os.PathLike[str], wanted: Sequence[str]) -> Table:
        name, settings = os.fspath(path), self.settings
        return read_table(self.locate(name), name, wanted, settings.sep, settings.encoding)


def one_column(name: str, cells: Sequence[str]) -> Table:
    return Table("rows", {name: list(cells)}, list(range(1, len(cells) + 1)))
