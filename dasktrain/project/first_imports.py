"""The imports with which a source file begins, which may run ahead of the file itself."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from typing import NamedTuple


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()
    """The names of a `from module import ...`."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


def first_imports(source: bytes) -> Iterator[Import | None]:
    """The absolute imports that come before any other statement. `None` stands for all the rest."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # running the file reports it
        yield None
        return
    for statement in statements:
        match statement:
            case ast.Expr(value=ast.Constant()):
                continue
            case ast.Import(names=aliases):
                yield from (Import(alias.name) for alias in aliases)
            case ast.ImportFrom(module=str(module), names=aliases, level=0):
                yield Import(module, tuple(alias.name for alias in aliases))
            case _:
                yield None
                return
