"""The interface that each built-in data type implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from dasktrain.data.tables.reading import read_chunks
from dasktrain.data.tables.table import Table
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import BuiltinData

S = TypeVar("S", bound=BuiltinData)
Learned = Mapping[str, Any]
_LEAST_CHANCE = 0.01


class DataSource(ABC, Generic[S]):
    """Reads one built-in data type, and turns its rows into the model's inputs.

    `learn` fits the preprocessing on the training rows, and returns it as plain data that can be
    saved as JSON. `encode` applies it.
    """

    preprocessing_keys: ClassVar[tuple[str, ...]]
    """The settings that only `learn` uses, and so cannot change once preprocessing is inherited."""
    pixels: ClassVar[bool] = False
    """Whether `encode` returns bytes that are to be scaled to [0, 1]."""

    def __init__(self, settings: S, locate: Callable[[str], Path]) -> None:
        self.settings, self.locate = settings, locate

    @abstractmethod
    def read(self, path: str) -> Table:
        """Read the rows of one split as a table that includes the target column."""

    @abstractmethod
    def new_rows(self, rows: Any, learned: Learned) -> Table:
        """The `rows` given to `Record.predict`, as a table with no target."""

    @abstractmethod
    def new_chunks(
        self, path: str, learned: Sequence[Learned], size: int, kept: Sequence[str]
    ) -> Iterator[Table]:
        """Read the input of `dasktrain predict` in chunks. `learned` has an entry per model."""

    @abstractmethod
    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]: ...

    @abstractmethod
    def encode(self, table: Table, learned: Learned) -> Tensor: ...

    def count_unknown(
        self, table: Table, learned: Learned, counts: dict[str, UnknownCells]
    ) -> None:
        """Count the unseen categories and unexpected empty cells of each column in `counts`."""
        return

    @abstractmethod
    def describe(self, learned: Learned) -> list[str]:
        """Lines for the trial's log that describe the learned preprocessing."""

    def read_table(self, path: str, wanted: Sequence[str]) -> Table:
        (table,) = self.read_chunks(path, wanted)
        return table

    def read_chunks(
        self, path: str, wanted: Sequence[str], size: int | None = None, kept: Sequence[str] = ()
    ) -> Iterator[Table]:
        return read_chunks(self.locate(path), path, wanted, self.settings, size, kept)


def one_column(name: str, cells: Sequence[str]) -> Table:
    return Table("rows", {name: list(cells)}, list(range(1, len(cells) + 1)))


@dataclass
class UnknownCells:
    """Counts of the cells in one column of new rows that were not seen in training."""

    name: str
    known: list[str]
    usual_share: float
    """The share of the training rows whose value was too rare to get a category."""
    rows: int = 0
    filled: int = 0
    unknown: int = 0
    example: str = ""
    empty: int = 0
    """The number of empty cells, if the column had none in the training rows."""

    def refuse_if_all(self) -> None:
        if 0 < self.filled == self.unknown and self.usual_share**self.filled < _LEAST_CHANCE:
            known = ", ".join(f'"{each:.40}"' for each in self.known[:5])
            raise InputError(
                f'the model knows no value of the column "{self.name}", such as '
                f'"{self.example:.40}"; write them as in training ({known}), or leave them empty'
            )

    def lines(self) -> list[str]:
        kinds = (
            (
                self.unknown,
                f'hold a value that the model does not know, such as "{self.example:.40}"',
            ),
            (self.empty, "are empty, which none was in training"),
        )
        return [f'"{self.name}": {n:,} of {self.rows:,} cells {what}' for n, what in kinds if n]
