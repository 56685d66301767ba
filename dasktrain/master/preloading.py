"""Whether a step's runners are best forked from a process that has imported torch already."""

from __future__ import annotations

import ast
from collections.abc import Callable

from dasktrain.spec.plan import StepPlan

ReadSource = Callable[[str], bytes | None]
"""The content of a file of the snapshot, if it has that file."""


def wants_torch(plan: StepPlan, read: ReadSource) -> bool:
    functions = {example.desc.get("function") for example in plan.examples}
    return plan.uses_trainer or all(_begins_with_torch(str(name), read) for name in functions)


def _source(module: str, read: ReadSource) -> bytes | None:
    own = read(f"{module}.py")
    return read(f"{module}/__init__.py") if own is None else own


def _begins_with_torch(reference: str, read: ReadSource) -> bool:
    """Whether its module imports torch before any of the project's own code can have run.

    That code might set a variable that torch reads as it is imported.
    """
    module = reference.partition(":")[0]
    try:
        statements = [] if "." in module else ast.parse(_source(module, read) or b"").body
    except (SyntaxError, ValueError):
        return False  # the check of the code reports it
    for statement in statements:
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
            if _source(top, read) is not None:
                return False
            if top == "torch":
                return True
    return False
