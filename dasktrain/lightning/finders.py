"""Lightning's finders of a batch size and a learning rate, whose choice holds after a resume."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities.parsing import (
    lightning_getattr,
    lightning_hasattr,
    lightning_setattr,
)


class Finders:
    """Saves what the finders chose, both a `Tuner`'s and those among the trainer's callbacks."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        """The attributes of the module that the finders set."""

    def note(self, trainer: Trainer) -> bool:
        """Record the finders' attributes, and return whether a `Tuner` runs this `fit`."""
        for each in (finders := _finders(trainer)):
            name = each._batch_arg_name if isinstance(each, BatchSizeFinder) else each._attr_name
            self._names.update([name] if name else ["lr", "learning_rate"])
        return any(each._early_exit for each in finders)

    def state(self, trainer: Trainer) -> dict[str, Any]:
        module = trainer.lightning_module
        names = (name for name in self._names if lightning_hasattr(module, name))
        return {name: lightning_getattr(module, name) for name in names}

    def restore(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self._names.update(state)
        for name, value in state.items():
            lightning_setattr(trainer.lightning_module, name, value)
        for each in _finders(trainer):
            each.on_fit_start = lambda *_: None
            if isinstance(each, BatchSizeFinder):
                each.optimal_batch_size = state.get(each._batch_arg_name)


def _finders(trainer: Trainer) -> list[Any]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [each for each in callbacks if isinstance(each, BatchSizeFinder | LearningRateFinder)]
