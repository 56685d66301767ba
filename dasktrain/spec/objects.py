"""Pipelines built in Python: real functions and classes become names, and pickles."""

from __future__ import annotations

import dis
import hashlib
import math
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dasktrain.spec.plain import MAX_DEPTH
from dasktrain.spec.settings import KeyPath
from dasktrain.spec.source import Source

# What Python, dataclasses and pickling put on a class, and what differs between processes.
_CLASS_NOISE = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"),
    *("_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__annotations__"),
}


class Freezer:
    """Turns Python data into plain data. `pickles` gets what no import name can stand for."""

    def __init__(self, project: Path, *, names_only: bool = False) -> None:
        self._names_only = names_only
        self.pickles: dict[str, bytes] = {}
        self._project = project

    def freeze(self, data: Any, label: str) -> Source:
        try:
            return Source(label, self._plain(data, ()))
        except _Unusable as error:
            raise Source(label, data).error(*error.args) from None

    def _plain(self, value: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH:
            raise _Unusable(path[:3], f"is nested more than {MAX_DEPTH} levels deep")
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, float) and not math.isfinite(value):
            raise _Unusable(path, "must be a finite number, as JSON has no other")
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            for key in value:
                if type(key) is not str:
                    raise _Unusable(path, f"the key {key!r} must be text")
            return {key: self._plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [self._plain(item, (*path, i)) for i, item in enumerate(value)]
        if hasattr(value, "state_dict") and not isinstance(value, type):
            raise _Unusable(path, "each trial builds its own; give the class, or a function")
        if callable(value):
            return self._name(value, path)
        kind = type(value).__name__
        raise _Unusable(path, f"a {kind} is not plain data; give a function that returns it")

    def _name(self, value: Any, path: KeyPath) -> str:
        if self._importable(value):
            return f"{value.__module__}:{value.__qualname__}"
        name = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        if self._names_only:  # what it refers to may not be defined yet
            return f"{name}@"
        content = hashlib.sha256()
        local_modules: dict[str, types.ModuleType] = {}
        try:
            for part in self._describe(value, {}, local_modules):
                content.update(part if isinstance(part, bytes) else f"{part}\0".encode())
            reference = f"{name}@{content.hexdigest()[:12]}"
            self.pickles[reference] = _pickle(value, local_modules)
        except Exception as error:  # pickling runs the object's own code, which may raise anything
            problem = f"{name} cannot be pickled ({error}); make what it refers to inside it"
            raise _Unusable(path, problem) from error
        return reference

    def _importable(self, value: Any) -> bool:
        """Whether a runner will find this very object under its own name."""
        module = found = sys.modules.get(getattr(value, "__module__", None) or "")
        for part in getattr(value, "__qualname__", "<none>").split("."):
            found = getattr(found, part, None)
        return module is not None and found is value and self._reachable(module)

    def _reachable(self, module: types.ModuleType) -> bool:
        if module.__name__ in ("__main__", "__mp_main__"):
            return False
        file = getattr(module, "__file__", None)
        if file is None:
            return True
        root = Path(os.path.abspath(file))
        for _ in range(module.__name__.count(".") + 1 + (root.stem == "__init__")):
            root = root.parent
        installed = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
        return (
            root.resolve() == self._project
            or module.__name__.partition(".")[0] == "dasktrain"
            or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
            or any(Path(file).is_relative_to(folder) for folder in installed)
        )

    def _describe(
        self, value: Any, seen: dict[int, Any], modules: dict[str, types.ModuleType]
    ) -> Iterator[str | bytes]:
        """The code of `value` and of all it refers to, less file names, lines and addresses.

        Its pickle would not do for a hash: that differs from one process to the next.
        """
        parts: Any
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            yield repr(value)
            return
        if isinstance(value, types.ModuleType):
            yield value.__name__
            if not self._reachable(value) and value.__name__ != "__main__":
                modules[value.__name__] = value
                yield Path(str(value.__file__)).read_bytes()
            return
        if self._importable(value):
            yield f"{value.__module__}:{value.__qualname__}"
            return
        if id(value) in seen:
            yield "cycle"
            return
        if isinstance(value, types.FunctionType | type):
            home = sys.modules.get(value.__module__)
            if home and home.__name__ != "__main__" and not self._reachable(home):
                modules[home.__name__] = home
        if isinstance(value, set | frozenset):
            yield repr(sorted(repr(list(self._describe(item, seen, modules))) for item in value))
            return
        parts = _parts(value)
        yield f"{type(value).__name__}[{len(parts)}]"
        for part in parts:
            if isinstance(part, memoryview):
                yield part.tobytes()
            else:
                yield from self._describe(part, {**seen, id(value): value}, modules)


class _Unusable(Exception):
    """Holds the path of a value, and what is wrong with it."""


def _parts(value: Any) -> list[Any]:
    """What makes up an object that has no import name."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, types.CodeType):
        arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
        return [value.co_code, value.co_consts, value.co_names, arguments]
    if isinstance(value, types.FunctionType):
        used = sorted(set(_global_names(value.__code__)) & value.__globals__.keys())
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = {name: value.__globals__[name] for name in used}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, named]
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if k not in _CLASS_NOISE}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
        return [value.__name__]
    if hasattr(value, "__wrapped__") and callable(value):
        return [value.__wrapped__]
    if hasattr(value, "untyped_storage"):  # a tensor's own pickle holds its address
        flat = value.detach().cpu().contiguous().flatten()
        raw = flat.view(sys.modules["torch"].uint8).numpy()
        return [str(value.dtype), tuple(value.shape), memoryview(raw)]
    import copyreg

    reduce = copyreg.dispatch_table.get(type(value), lambda item: item.__reduce_ex__(4))
    reduced = reduce(value)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _pickle(value: Any, modules: Mapping[str, types.ModuleType]) -> bytes:
    import cloudpickle

    new = [modules[name] for name in modules.keys() - cloudpickle.list_registry_pickle_by_value()]
    for module in new:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    finally:
        for module in new:
            cloudpickle.unregister_pickle_by_value(module)
