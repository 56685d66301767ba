"""Code that runs inside a Dask scheduler or worker, which may not have dasktrain.

These modules travel as source, since bytecode would need the same Python at both ends. At their
top they import only the standard library and `distributed`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_LOAD = "exec(compile(source, file, 'exec'), names) or eval(expression, names)"


class Shipped:
    """Is unpickled as a function of one of these modules, or as an instance of a class of one."""

    def __init__(self, what: Callable[..., Any], *arguments: object) -> None:
        self._what, self._arguments = what, arguments

    def __call__(self, *arguments: Any) -> Any:
        """Dask submits only what it can call."""
        return self._what(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        module, name = self._what.__module__, self._what.__name__
        inputs = {
            "source": _source_of(module),
            "file": f"<{module}>",
            "names": {"__name__": "shipped_by_dasktrain", "arguments": self._arguments},
            "expression": f"{name}(*arguments)" if inspect.isclass(self._what) else name,
        }
        return eval, (_LOAD, inputs)


@functools.cache
def _source_of(module: str) -> str:
    return inspect.getsource(sys.modules[module])
