"""Which modules the fork server may import for a step's runners without affecting user code."""

from __future__ import annotations

import ast
import sys
import warnings
from collections.abc import Callable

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


def _statements(source: bytes) -> list[ast.stmt]:
    """The top-level statements, or none if `source` is invalid. The runner reports that error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _begins_with_torch(module: str, read: ReadSource) -> bool:
    """Whether the top-level package of `module` imports torch before it does anything else."""
    for statement in _statements(_source(module.partition(".")[0], read) or b""):
        match statement:
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(name), level=0):
                names = [name]
            case _:
                return False
        for top in (name.partition(".")[0] for name in names):
            if top not in {*_ORDER_INDEPENDENT, "torch"} or _source(top, read) is not None:
                return False
            if top == "torch":
                return True
    return False
