"""Pickling functions and classes that cannot be imported, with a hash that is reproducible."""

from __future__ import annotations

import dis
import functools
import hashlib
import io
import linecache
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

# Attributes that Python and libraries add to a class. Some of them differ between processes.
_UNHASHED_CLASS_MEMBERS = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"),
    *("_abc_impl", "__dataclass_fields__", "__dataclass_params__", "__annotations__"),
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__"),
}
_MAIN = ("__main__", "__mp_main__")


def short_name(value: Any) -> str:
    return re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))


def import_name(value: Any, project: Path) -> str | None:
    """The `module:attribute` under which a runner can import this same object, or `None`."""
    module = found = sys.modules.get(getattr(value, "__module__", None) or "")
    qualified = getattr(value, "__qualname__", None)
    if module is None or not isinstance(qualified, str):
        return None
    for part in qualified.split("."):
        found = getattr(found, part, None)
    same = found is value or (isinstance(value, types.MethodType) and found == value)
    return (
        f"{module.__name__}:{qualified}" if same and _runner_can_import(module, project) else None
    )


def _runner_can_import(module: types.ModuleType, project: Path) -> bool:
    if module.__name__ in _MAIN:
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return True
    root = Path(os.path.abspath(file))
    for _ in range(module.__name__.count(".") + 1 + (root.stem == "__init__")):
        root = root.parent
    return (
        module.__name__.partition(".")[0] == "dasktrain"
        or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
        or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
        or root.resolve() == project
    )


class Pickled:
    """An object that is pickled by value, and referred to as `name@hash`.

    The hash covers the object's code and everything that the code refers to, but no file names,
    line numbers or addresses. The pickle itself cannot be hashed instead, since its bytes differ
    from one process to the next.
    """

    def __init__(self, value: Any, project: Path) -> None:
        self._value, self._project = value, project
        self._modules: dict[str, types.ModuleType] = {}
        """Modules that the object uses and a runner cannot import. They are pickled by value."""
        self.reference = f"{short_name(value)}@{self._hash(value, {}, ())[:12]}"

    def content(self) -> bytes:
        """The bytes to store: a line with this Python's bytecode version, and then the pickle."""
        import cloudpickle

        project, file = self._project, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, types.CodeType) and (source := _source_of(value)):
                    return _with_source, (*self.dispatch_table[types.CodeType](value), *source)
                return _custom_reduction(value, project) or super().reducer_override(value)

        names = self._modules.keys() - cloudpickle.list_registry_pickle_by_value()
        for name in names:
            cloudpickle.register_pickle_by_value(self._modules[name])
        try:
            file.write(f"{sys.implementation.cache_tag}\n".encode())
            Pickler(file).dump(self._value)
        finally:
            for name in names:
                cloudpickle.unregister_pickle_by_value(self._modules[name])
        return file.getvalue()

    def _hash(self, value: Any, seen: dict[int, Any], enclosing: tuple[int, ...]) -> str:
        content = hashlib.sha256()
        for part in self._describe(value, seen, enclosing):
            content.update(f"{part}\0".encode() if isinstance(part, str) else part)
        return content.hexdigest()

    def _describe(
        self, value: Any, seen: dict[int, Any], enclosing: tuple[int, ...]
    ) -> Iterator[str | bytes | memoryview]:
        """Yield the strings and bytes that make up the hash of `value`.

        `seen` numbers the functions, classes and modules described so far, by id. `enclosing` has
        the ids of the objects that contain `value`. An object in either yields only a back
        reference, which breaks cycles.
        """
        if value is None or type(value) in (bool, int, float, complex, str):
            yield repr(value)
        elif type(value) in (bytes, memoryview):
            yield from (f"bytes[{len(value)}]", value)
        elif id(value) in seen:
            yield f"met {seen[id(value)][0]}"
        elif id(value) in enclosing:
            yield f"up {enclosing.index(id(value))}"
        elif isinstance(value, types.ModuleType):
            yield value.__name__
            if self._note_if_by_value(value):
                seen[id(value)] = (len(seen), value)
                yield Path(str(value.__file__)).read_bytes()
                for module in filter(None, map(_module_of, list(vars(value).values()))):
                    if self._note_if_by_value(module):
                        yield from self._describe(module, seen, enclosing)
        elif name := import_name(value, self._project):
            yield name
        elif type(value) in (set, frozenset):
            yield repr(sorted(self._hash(item, dict(seen), enclosing) for item in value))
        else:
            if isinstance(value, types.FunctionType | type):
                seen[id(value)] = (len(seen), value)
                self._note_if_by_value(_module_of(value))
            parts = _custom_reduction(value, self._project) or _parts(value)
            yield f"{type(value).__name__}[{len(parts)}]"
            for part in parts:
                yield from self._describe(part, seen, (*enclosing, id(value)))

    def _note_if_by_value(self, module: types.ModuleType | None) -> bool:
        """Whether `module` has to be pickled by value, in which case it is added to `_modules`."""
        if module is None or module.__name__ in _MAIN or _runner_can_import(module, self._project):
            return False
        self._modules[module.__name__] = module
        return True


def _module_of(value: Any) -> types.ModuleType | None:
    if isinstance(value, types.ModuleType):
        return value
    code = value if isinstance(value, types.FunctionType | type) else type(value)
    return sys.modules.get(code.__module__)


def _custom_reduction(value: Any, project: Path) -> tuple[Any, ...] | None:
    """A `__reduce__` tuple for an object that cloudpickle refuses or gets wrong, else `None`."""
    if isinstance(value, functools.cached_property):
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if isinstance(value, functools._lru_cache_wrapper) and not import_name(value, project):
        return _cached, (value.__wrapped__, value.cache_parameters())
    # `random.choice` is a method of the module's global generator, so it is pickled by name.
    # Pickled by value it would bring a copy of the generator, which the trial's seed never reaches.
    owner = getattr(value, "__self__", None) if callable(value) else None
    if owner is not None and not isinstance(owner, types.ModuleType):
        module, name = sys.modules.get(type(owner).__module__), getattr(value, "__name__", "")
        if module and getattr(module, name, None) is value and _runner_can_import(module, project):
            return getattr, (module, name)
    return None


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Rebuild an `lru_cache` wrapper.

    Stored pickles name this function: never move or rename it.
    """
    return functools.lru_cache(**parameters)(function)


def _source_of(code: types.CodeType) -> tuple[str, dict[int, str]] | None:
    """A name for this version of the code's file or cell, and the code's lines by number."""
    lines = linecache.getlines(code.co_filename)
    last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    if not 0 < last <= len(lines):
        return None
    version = hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()[:6]
    code_lines = dict(enumerate(lines[code.co_firstlineno - 1 : last], code.co_firstlineno))
    return f"<{os.path.basename(code.co_filename)} {version}>", code_lines


def _with_source(make: Any, arguments: Any, name: str, code_lines: dict[int, str]) -> Any:
    """Rebuild a code object, and put its source lines in `linecache` for tracebacks.

    Stored pickles name this function: never move or rename it.
    """
    known = dict(enumerate(linecache.getlines(name), 1)) | code_lines
    lines = [known.get(number, "\n") for number in range(1, max(known, default=0) + 1)]
    linecache.cache[name] = (0, None, lines, name)
    return make(*arguments).replace(co_filename=name)


def _parts(value: Any) -> list[Any]:
    """The values that are hashed in place of an object that has no import name."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, types.CodeType):
        arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_varnames)
        return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, arguments]
    if isinstance(value, types.FunctionType):
        used = sorted(set(_global_names(value.__code__)) & value.__globals__.keys())
        named = {name: value.__globals__[name] for name in used}
        defaults = (value.__defaults__, value.__kwdefaults__)
        return [value.__code__, defaults, value.__closure__, named, vars(value)]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if k not in _UNHASHED_CLASS_MEMBERS}
        return [value.__name__, value.__bases__, members]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType | TypeVar):
        return [value.__name__]  # a TypeVar's pickle holds a random id
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # its own pickle holds its address
        dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided([dense.numel()], [1])  # one element is contiguous at any stride
        raw = flat.view(torch.uint8).numpy() if flat.numel() else b""
        return [str(value.dtype), tuple(value.shape), memoryview(raw)]
    import cloudpickle

    known = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = known(value) if known else value.__reduce_ex__(4)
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
