"""Search, train and evaluate PyTorch models on Dask, with a resume that can be trusted."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dasktrain.api import run
    from dasktrain.errors import DasktrainError, InputError, RunFailed
    from dasktrain.pipeline import Pipeline
    from dasktrain.record import Record
    from dasktrain.results.finding import find
    from dasktrain.results.run import Run, StepResult, open_run
    from dasktrain.runner.trial import Trial
    from dasktrain.search.view import Search, SearchTrial

__version__ = "0.12.1"

__all__ = [
    "DasktrainError",
    "InputError",
    "Pipeline",
    "Record",
    "Run",
    "RunFailed",
    "Search",
    "SearchTrial",
    "StepResult",
    "Trial",
    "find",
    "open_run",
    "run",
]

# Each name is imported when first used: a runner, or `--help`, needs almost none of them.
_NAMES_BY_MODULE = {
    "api": ("run",),
    "errors": ("DasktrainError", "InputError", "RunFailed"),
    "pipeline": ("Pipeline",),
    "record": ("Record",),
    "results.finding": ("find",),
    "results.run": ("Run", "StepResult", "open_run"),
    "runner.trial": ("Trial",),
    "search.view": ("Search", "SearchTrial"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"dasktrain.{module}"), name)
    raise AttributeError(f"module 'dasktrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
