"""The arguments of the built-in samplers and pruners."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from dasktrain.spec.schema.settings import Count, Settings

MOST_EPOCHS_OF_A_SHORT_TRIAL = 64
"""The most epochs (or reports) a trial may have for `pruner: auto` to prune from epoch 1."""


class NoArguments(Settings):
    pass


class TpeSettings(Settings):
    startup_trials: Annotated[int, Field(ge=0)] = 10
    multivariate: bool | None = None
    """Whether TPE models the keys jointly. `None` uses Optuna's default."""


class GpSettings(Settings):
    startup_trials: Annotated[int, Field(ge=2)] = 10
    """The sampler draws random points until this many trials have a score."""
    refine: bool = True
    """Whether the sampler also searches near the best trials, which helps with final scores."""


class AshaSettings(Settings):
    first_rung: Count = 1
    reduction_factor: Annotated[int, Field(ge=2)] = 3
    pause: bool = False
    max_paused: Count = 8
    """The maximum number of paused trials per rung, which bounds the checkpoints on disk."""
    adaptive: bool = False
    """Whether long trials skip the lowest rungs, and are compared by means of their reports."""
    timed: bool = False
    """Whether the measured cost of a restart decides where trials pause, and whether they do."""


SAMPLERS: dict[str, type[Settings]] = {
    "random": NoArguments,
    "grid": NoArguments,
    "tpe": TpeSettings,
    "gp": GpSettings,
}
PRUNERS: dict[str, type[Settings]] = {"asha": AshaSettings}
