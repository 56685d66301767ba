"""Which modules the fork server may import for a step's runners without affecting user code."""

from __future__ import annotations

import sys
from collections.abc import Callable

from dasktrain.project.first_imports import first_imports
from dasktrain.protocol.slot_messages import Preload
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.work import Work

ReadSource = Callable[[str], bytes | None]
"""A function that reads a file of the run's code snapshot, or returns `None` if it is missing."""

_ORDER_INDEPENDENT = {*sys.stdlib_module_names, "dasktrain", "numpy"}
"""Modules that the user may import before torch without preventing the preloading of torch.
Any other module might set an environment variable that torch reads, or need to come first."""


def preload_for(plan: StepPlan, read: ReadSource) -> Preload:
    return min(_preload(work, read) for work in plan.distinct_code)


def _preload(work: Work, read: ReadSource) -> Preload:
    if work.uses_torch:  # dasktrain's own code imports it first, so the order is known
        return Preload.TRAINER
    if work.entry_module and _begins_with_torch(work.entry_module, read):
        return Preload.TORCH
    return Preload.NOTHING


def _source(module: str, read: ReadSource) -> bytes | None:
    package = read(f"{module}/__init__.py")
    return read(f"{module}.py") if package is None else package


def _begins_with_torch(module: str, read: ReadSource) -> bool:
    """Whether the top-level package of `module` imports torch before it does anything else."""
    for each in first_imports(_source(module.partition(".")[0], read) or b""):
        if not each or _source(each.package, read) is not None:
            return False
        if each.package not in _ORDER_INDEPENDENT:
            return each.package == "torch"
    return False
