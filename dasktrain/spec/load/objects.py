"""Pipelines built in Python: functions and classes are replaced by import names, or pickled."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dasktrain.spec.document import Document
from dasktrain.spec.pickling import Pickled, import_name, short_name
from dasktrain.spec.plain import MAX_DEPTH
from dasktrain.spec.schema.settings import KeyPath


class Freezer:
    """Turns a pipeline built in Python into plain data.

    A callable becomes its import name. One that has no import name becomes `name@hash`, and its
    pickle is added to `pickles`. With `names_only` nothing is pickled, which is enough to check
    keys and types.
    """

    def __init__(self, project: Path, *, names_only: bool = False) -> None:
        self._names_only = names_only
        self.pickles: dict[str, bytes] = {}
        self._project = project

    def freeze(self, data: Any, label: str) -> Document:
        self._error = Document(label, data).error  # locates a bad value in the original data
        return Document(label, self._plain(data, ()))

    def _plain(self, value: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise self._error(path[:3], f"is nested more than {MAX_DEPTH} levels deep")
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, float) and not math.isfinite(value):
            raise self._error(path, "must be a finite number, as JSON has no other")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            for key in value:
                if type(key) is not str:
                    raise self._error(path, f"the key {key!r} must be text")
            return {key: self._plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [self._plain(item, (*path, i)) for i, item in enumerate(value)]
        if hasattr(value, "state_dict") and not isinstance(value, type):
            raise self._error(path, "each trial builds its own; give the class, or a function")
        if callable(value):
            return self._name(value, path)
        kind = type(value).__name__
        raise self._error(path, f"a {kind} is not plain data; give a function that returns it")

    def _name(self, value: Any, path: KeyPath) -> str:
        if _is_argument(path):
            problem = "arguments are plain data; give a name as text, and look it up in your code"
            raise self._error(path, problem)
        if name := import_name(value, self._project):
            return name
        if self._names_only:  # the globals that the callable uses may not be defined yet
            return f"{short_name(value)}@{id(value):x}"
        try:
            pickled = Pickled(value, self._project)
            if pickled.reference not in self.pickles:
                self.pickles[pickled.reference] = pickled.content()
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            problem = f"cannot be pickled ({error}); make what it refers to inside it"
            raise self._error(path, f"{short_name(value)} {problem}") from None
        return pickled.reference


def _is_argument(path: KeyPath) -> bool:
    """Whether the value at `path` is an argument for the user's code, such as one in `params`.

    A callable is refused there, since the user's code would get its name instead of the object.
    """
    start = path.index("when") + 1 if "when" in path else 0
    keys = ".".join(part for part in path[start:] if isinstance(part, str)).split(".")
    for position, key in enumerate(keys):
        if key in ("params", "model", "data"):
            return key == "params" or not {"type", "choice"}.issuperset(keys[position + 1 :])
        if key in ("trainer", "tags"):
            break
    return False
