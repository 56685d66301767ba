"""The cells of new rows that a model knows nothing of, counted over all pieces of a table."""

from __future__ import annotations

from dataclasses import dataclass

from dasktrain.errors import InputError

_LEAST_CHANCE = 0.01


@dataclass
class Unknown:
    """The counts of one column."""

    name: str
    known: list[str]
    usual_share: float
    """The share of the training rows whose value was too rare to get a category."""
    rows: int = 0
    filled: int = 0
    unknown: int = 0
    example: str = ""
    empty: int = 0
    """Empty cells count only if the training rows had none."""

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
