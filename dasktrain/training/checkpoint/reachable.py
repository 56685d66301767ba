"""Finding the state beyond a model's layers: in helper objects, random generators and globals."""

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

from dasktrain.training.checkpoint.attributes import MODULE_NAMES, is_data
from dasktrain.training.checkpoint.holder import Holder, Read, Write, address_of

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
_MOST_HOLDERS = 10_000
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Reachable:
    """Tracks what the layers and others hold, and the globals that their code names.

    Libraries are not entered. Create it as training begins, before any restore.
    """

    def __init__(self, layers: Mapping[str, nn.Module], others: Mapping[str, object]) -> None:
        """The attributes and weights of both kinds of objects are saved elsewhere.

        A number that the `layers` reach shapes the training, so its loss is a flaw. The `others`,
        such as callbacks, mostly count for a log.
        """
        self._holders: dict[str, Holder] = {}
        self._generators: dict[str, Any] = {}
        self._needed: set[str] = set()
        self._callbacks: set[str] = set()
        self._queue: deque[tuple[str, object]] = deque()
        self._seen = {id(each): each for each in (*layers.values(), *others.values())}
        self._layers = [each for each in self._seen.values() if isinstance(each, nn.Module)]
        self._model: set[int] = set()
        self._locate_model()
        for roots in (layers, others):
            for key, each in roots.items():
                self._follow(key, {"class": type(each)})
                is_loop = hasattr(each, "train_dataset")  # it replays its data after a restore
                if isinstance(each, nn.Module) or not (is_loop or hasattr(each, "state_dict")):
                    held = _attributes(each).items()
                    own = {n: x for n, x in held if n not in MODULE_NAMES or "hook" in n}
                    self._follow(key, own)
            self._search(is_needed=roots is layers)

    def add(self, key: str, value: object) -> None:
        """Track an object that shapes the training, under a key that any process would give it."""
        self._queue.append((key, value))
        self._search(is_needed=True)

    def add_callback(self, key: str, callback: object) -> None:
        """Track the attributes of one of the `others`, since nothing else saves them."""
        self._hold(key, lambda: _attributes(callback), functools.partial(setattr, callback))
        self._callbacks.add(key)
        self._search(is_needed=False)

    def state(self, *, with_callbacks: bool = True) -> tuple[dict[str, Any], str | None]:
        """What `restore` takes, and the reason why a resume would train differently, if any."""
        self._locate_model()
        state = {key: _GENERATORS[type(x)][0](x) for key, x in self._generators.items()}
        for key, holder in self._holders.items():
            changes = holder.changes()
            if changes.lost and key in self._needed:
                return {}, f"training changes {changes.lost} in {key}"
            if changes.data and (with_callbacks or key not in self._callbacks):
                state[key] = changes.data
        return state, None

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, data in state.items():
            if key in self._holders:
                self._holders[key].restore(data)
            elif generator := self._generators.get(key):
                _GENERATORS[type(generator)][1](generator, data)

    def _locate_model(self) -> None:
        tensors = [
            x for each in self._layers for x in (*each.parameters(False), *each.buffers(False))
        ]
        self._model.clear()
        self._model.update(filter(None, map(address_of, tensors)))

    def _hold(self, key: str, read: Read, write: Write, *, is_global: bool = False) -> None:
        while key in self._holders:  # such as two lambdas of one function
            key += "'"
        holder = self._holders[key] = Holder(read, write, self._model, is_global)
        self._follow(key, holder.at_first)

    def _follow(self, key: str, values: Mapping[Any, Any]) -> None:
        for position, (name, value) in enumerate(values.items()):
            if not (id(value) in self._seen or is_data(value)):
                name = name if isinstance(name, str) else position  # a hook's number varies
                self._queue.append((f"{key}.{name}".lstrip("."), value))

    def _search(self, *, is_needed: bool) -> None:
        """Visit the nearest objects first, so that a large tree of them hides no others."""
        before = set(self._holders)
        while self._queue and len(self._holders) < _MOST_HOLDERS:
            key, value = self._queue.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(key, value, is_needed)
        if is_needed:
            self._needed |= self._holders.keys() - before

    def _visit(self, key: str, value: Any, is_needed: bool) -> None:
        kind = type(value)
        if kind in _GENERATORS:
            self._generators[key] = value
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
        elif _is_helper(kind) and (is_needed or not _is_data_set(kind)):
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
            buffers = dict(module.named_buffers(recurse=False))
            own |= buffers | dict(module.named_parameters(recurse=False))
            return own | dict(module.named_children()) | {"its list of buffers": " ".join(buffers)}

        if not isinstance(module, torch.jit.ScriptModule):
            self._hold(key, read, functools.partial(setattr, module))
            self._follow(key, {"class": type(module)})

    def _visit_class(self, kind: type) -> None:
        def read() -> dict[str, Any]:
            return {name: x for name, x in vars(kind).items() if name[:2] != "__" or callable(x)}

        if _is_users(kind.__module__):
            key = f"{kind.__module__}.{kind.__qualname__}"
            self._hold(key, read, functools.partial(setattr, kind), is_global=True)
            self._follow(key, dict(enumerate(kind.__bases__)))

    def _visit_function(self, key: str, function: FunctionType) -> None:
        code = function.__code__
        self._follow(key, {"wrapped": vars(function).get("__wrapped__")})
        if not _is_users(function.__globals__.get("__name__", "")):
            return
        if cells := dict(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            self._hold(
                f"the closure of {key}",
                lambda: _contents(cells),
                lambda name, value: setattr(cells[name], "cell_contents", value),
            )
        names = sorted(name for name in _names_in(code) if name[:2] != "__")
        named = [function.__globals__.get(name) for name in names]
        modules = [vars(x) for x in named if type(x) is ModuleType and _is_users(x.__name__)]
        for space in (function.__globals__, *modules):
            where = f"{space['__name__']}, as {code.co_qualname} sees it"
            read = functools.partial(_named, space, names)
            self._hold(where, read, space.__setitem__, is_global=True)


def _contents(cells: Mapping[str, CellType]) -> dict[str, Any]:
    contents = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            contents[name] = cell.cell_contents
    return contents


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


def _is_data_set(kind: type) -> bool:
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def _is_helper(kind: type) -> bool:
    """Whether a class is all the user's."""
    bases = (each for each in kind.__mro__ if each not in _PLAIN_BASES)
    return all(_is_users(each.__module__) for each in bases)


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or file is None:  # a notebook's code is sent without its module
        return module == "__main__"
    is_library = "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_library and module.partition(".")[0] != "dasktrain"
