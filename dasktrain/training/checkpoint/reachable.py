"""The data that training changes beyond the layers: in helper objects, generators and globals.

A flag or a lazily built object out there usually stands for something that is done once in each
process, such as a patch or a download. It is therefore left for the next process to set again.
"""

from __future__ import annotations

import abc
import argparse
import contextlib
import functools
import random
import sys
import sysconfig
import typing
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from dasktrain.training.checkpoint.attributes import MODULE_NAMES, filled, is_data, mark_of

_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
}
_PLAIN_BASES = (object, abc.ABC, typing.Generic, SimpleNamespace, argparse.Namespace)
_MOST_OBJECTS = 1000
"""More objects than this in one container are taken for a data set, and are not searched."""
_MOST_VALUES = 100_000
"""A container that starts with more values is taken for a constant, as checking it is slow."""
_MOST_HOLDERS = 10_000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_Read = Callable[[], Mapping[Any, Any]]
_Write = Callable[[Any, Any], object]


class _Holder:
    """Named values that belong together, such as an object's attributes or a function's globals."""

    def __init__(self, read: _Read, write: _Write, keeps_flags: bool) -> None:
        self._read, self._write, self._keeps_flags = read, write, keeps_flags
        self.at_first = dict(read())
        self._marks = {name: mark_of(x) for name, x in self.at_first.items() if _is_state(x)}

    def changes(self) -> tuple[dict[Any, Any], list[Any]]:
        """The changed data, each with whether it changed in place, and what cannot go with it."""
        data, others = {}, []
        for name, value in self._read().items():
            is_same = name in self.at_first and self.at_first[name] is value
            if not _is_state(value):
                others += [name] if name in self._marks or not is_same else []
            elif name not in self._marks or mark_of(value) != self._marks[name]:
                self._marks.pop(name, None)  # it may change back
                data[name] = value, is_same
        flags = [name for name, (value, _) in data.items() if isinstance(value, bool)]
        others += [] if self._keeps_flags else flags
        return ({}, []) if others and len(flags) == len(data) else (data, others)

    def restore(self, data: Mapping[Any, Any]) -> None:
        live = self._read()
        for name, (value, in_place) in data.items():
            self._marks.pop(name, None)
            self._write(name, filled(live.get(name), value) if in_place else value)


class Reachable:
    """Tracks what `roots` hold, and the globals that their code names. Libraries are not entered.

    The roots' own attributes and weights are saved by others. Create it as training begins.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._holders: dict[str, _Holder] = {}
        self._queue: deque[tuple[str, object]] = deque()
        self._seen = {id(each): each for each in roots.values()}
        layers = [each for each in roots.values() if isinstance(each, nn.Module)]
        self._weights = {id(x) for each in layers for x in each.parameters(recurse=False)}
        for key, each in roots.items():
            self._follow(key, {"class": type(each)})
            if isinstance(each, nn.Module) or not hasattr(each, "state_dict"):
                held = _attributes(each).items()
                self._follow(key, {n: x for n, x in held if n not in MODULE_NAMES or "hook" in n})
        self._search()

    def add(self, key: str, value: object) -> None:
        """Track one more object, under a key that every process would give it."""
        self._queue.append((key, value))
        self._search()

    def add_callback(self, key: str, callback: object) -> None:
        """Track the attributes of a root that nothing else saves."""
        self._hold(key, lambda: _attributes(callback), functools.partial(setattr, callback), False)
        self._search()

    def state(self) -> tuple[dict[str, Any], str | None]:
        """What `restore` takes, and the reason why a resume would train differently, if any."""
        state = {}
        for key, holder in self._holders.items():
            data, others = holder.changes()
            if others:
                changed = next(name for name in data if name not in others)
                return {}, (
                    f"training has changed {changed} in {key}, and has set {others[0]} beside it, "
                    "which a new process may have to set itself"
                )
            if data:
                state[key] = data
        return state, None

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, data in state.items():
            if key in self._holders:
                self._holders[key].restore(data)

    def _hold(self, key: str, read: _Read, write: _Write, keeps_flags: bool = True) -> None:
        constants = {name for name, value in read().items() if _is_constant(value)}

        def own() -> dict[Any, Any]:
            values = read().items()
            return {n: x for n, x in values if n not in constants and id(x) not in self._weights}

        holder = self._holders[key] = _Holder(own, write, keeps_flags)
        self._follow(key, holder.at_first)

    def _follow(self, key: str, values: Mapping[Any, Any]) -> None:
        for position, (name, value) in enumerate(values.items()):
            if not (id(value) in self._seen or is_data(value)):
                name = name if isinstance(name, str) else position  # a hook's number varies
                self._queue.append((f"{key}.{name}".lstrip("."), value))

    def _search(self) -> None:
        """Visit the nearest objects first, so that a large tree of them hides no others."""
        while self._queue and len(self._holders) < _MOST_HOLDERS:
            key, value = self._queue.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(key, value)

    def _visit(self, key: str, value: Any) -> None:
        kind = type(value)
        if kind in _GENERATORS:
            get, put = _GENERATORS[kind]
            self._hold(key, lambda: {"state": get(value)}, lambda _, state: put(value, state))
        elif issubclass(kind, dict | list | tuple):
            self._visit_container(key, value)
        elif kind is functools.partial:
            self._follow(key, dict(enumerate((value.func, *value.args))) | value.keywords)
        elif kind in (MethodType, staticmethod, classmethod):
            self._follow(key, {"self": getattr(value, "__self__", None), "code": value.__func__})
        elif kind is property:
            self._follow(key, {"get": value.fget, "set": value.fset})
        elif kind is FunctionType:
            self._visit_function(key, value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, nn.Module):
            self._visit_module(key, value)
        elif _is_helper(kind):
            write = functools.partial(object.__setattr__, value)  # a frozen dataclass has no other
            self._hold(key, lambda: _attributes(value), write)
            self._follow(key, {"class": kind})

    def _visit_container(self, key: str, value: Any) -> None:
        def items() -> dict[Any, Any]:
            return dict(dict.items(value) if isinstance(value, dict) else enumerate(value))

        def write(name: Any, item: Any) -> None:
            if isinstance(value, list):
                value[name : name + 1] = [item]
            elif isinstance(value, dict):
                value[name] = item

        if len(value) <= _MOST_OBJECTS and all(map(is_data, items())):
            self._hold(key, items, write)

    def _visit_module(self, key: str, module: nn.Module) -> None:
        """Track a module that is no part of the model, such as a loss or a moving average."""

        def read() -> dict[str, Any]:
            own = {name: x for name, x in vars(module).items() if name not in MODULE_NAMES}
            own.update(module.named_buffers(recurse=False))
            return own | dict(module.named_parameters(recurse=False))

        if not isinstance(module, torch.jit.ScriptModule):
            self._hold(key, read, functools.partial(setattr, module))
            self._follow(key, dict(module.named_children()) | {"class": type(module)})

    def _visit_class(self, kind: type) -> None:
        def read() -> dict[str, Any]:
            return {name: x for name, x in vars(kind).items() if name[:2] != "__" or callable(x)}

        if _is_users(kind.__module__):
            key = f"{kind.__module__}.{kind.__qualname__}"
            self._hold(key, read, functools.partial(setattr, kind), keeps_flags=False)
            self._follow(key, dict(enumerate(kind.__bases__)))

    def _visit_function(self, key: str, function: FunctionType) -> None:
        code = function.__code__
        self._follow(key, {"wrapped": vars(function).get("__wrapped__")})
        if not _is_users(function.__globals__.get("__name__", "")):
            return
        if cells := dict(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            self._hold(
                f"the closure of {key}",
                lambda: {name: x.cell_contents for name, x in cells.items() if _is_bound(x)},
                lambda name, value: setattr(cells[name], "cell_contents", value),
            )
        names = sorted(name for name in _names_in(code) if name[:2] != "__")
        named = [function.__globals__.get(name) for name in names]
        modules = [vars(x) for x in named if type(x) is ModuleType and _is_users(x.__name__)]
        for space in (function.__globals__, *modules):
            where = f"{space['__name__']}, as {code.co_qualname} sees it"
            self._hold(where, functools.partial(_named, space, names), space.__setitem__, False)


def _is_state(value: object) -> bool:
    return type(value) is nn.Parameter or is_data(value)


def _is_constant(value: Any) -> bool:
    is_long = type(value) in (list, tuple, set, dict) and len(value) > _MOST_VALUES
    return is_long or type(value) is np.memmap


def _is_bound(cell: CellType) -> bool:
    with contextlib.suppress(ValueError):
        return cell.cell_contents is not cell
    return False


def _named(space: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: space[name] for name in names if name in space}


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _attributes(value: object) -> dict[str, Any]:
    state: Any = None
    with contextlib.suppress(TypeError):  # a class that is written in C
        state = object.__getstate__(value)  # a pair if the class has `__slots__`
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def _is_helper(kind: type) -> bool:
    """Whether a class is all the user's, and is no data set."""
    is_data_set = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    bases = (each for each in kind.__mro__ if each not in _PLAIN_BASES)
    return not is_data_set and all(_is_users(each.__module__) for each in bases)


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or file is None:  # a notebook's code is sent without its module
        return module == "__main__"
    is_library = "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_library and module.partition(".")[0] != "dasktrain"
