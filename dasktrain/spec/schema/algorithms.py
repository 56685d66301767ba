"""The arguments of the built-in samplers and pruners."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from dasktrain.spec.schema.settings import Count, Settings

MOST_EPOCHS_OF_A_SHORT_TRIAL = 64
"""`pruner: auto` judges a trial of up to so many epochs, or reports, from its first on."""


class NoArguments(Settings):
    pass


class TpeSettings(Settings):
    startup_trials: Annotated[int, Field(ge=0)] = 10
    multivariate: bool | None = None
    """`None` means Optuna's own default."""


class GpSettings(Settings):
    startup_trials: Annotated[int, Field(ge=2)] = 10
    """Points are drawn at random until so many trials have a value."""
    refine: bool = True
    """Whether it also looks close to the best trials, which pays when their values are final."""


class AshaSettings(Settings):
    first_rung: Count = 1
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    pause: bool = False
    max_paused: Count = 8
    """How many trials may wait at each rung. It bounds the checkpoints on the disk."""
    adaptive: bool = False
    """Whether long trials skip the lowest rungs, and are compared by means of their reports."""


SAMPLERS: dict[str, type[Settings]] = {
    "random": NoArguments,
    "grid": NoArguments,
    "tpe": TpeSettings,
    "gp": GpSettings,
}
PRUNERS: dict[str, type[Settings]] = {"asha": AshaSettings}
