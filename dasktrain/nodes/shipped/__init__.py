"""Code that runs inside a Dask scheduler or worker, which may not have dasktrain.

These modules are sent as source, since bytecode would need the same Python at both ends. At their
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
    """A wrapper that pickles a function, or an instance of a class, with its module's source."""

    def __init__(self, what: Callable[..., Any], *arguments: object) -> None:
        self._what, self._arguments = what, arguments

    def __call__(self, *arguments: Any) -> Any:
        """Call the wrapped function. Dask refuses to submit an object that is not callable."""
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
