"""The objects and hooks that a model's layers have built while training, as on first use.

A layer notes in an attribute that it has built one. A resume restores that attribute, so it has to
restore the object too.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Container, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.hooks import RemovableHandle

from dasktrain.training.checkpoint.attributes import MODULE_NAMES, is_data
from dasktrain.training.checkpoint.files import Frozen, freeze, thaw
from dasktrain.training.checkpoint.reachable import Reachable
from dasktrain.training.torch_internals import BACKWARD_HOOK_KIND, hooks_of

_HOOK_DICTS = sorted(name for name in MODULE_NAMES if "_hooks" in name)
_Objects = dict[tuple[str, str, int | None], Any]
"""Objects by the name of their layer, that of its attribute, and for a hook its key in that."""


class BuiltObjects:
    """Tracks what a model's `layers` build. What `callbacks` hold or define is left to them.

    The data that is `reachable` from both is saved and restored along with the objects.

    Create it as training begins, before any restore. `early` has the `id` of whatever an earlier
    forward pass has built. `host` names a layer that also does I/O, as a LightningModule does: its
    attributes that cannot be pickled are left out, and are no obstacle.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        callbacks: Mapping[str, object],
        early: Container[int] = (),
        host: str | None = None,
    ) -> None:
        self._layers, self._callbacks, self._host = layers, callbacks, host
        self._at_first = {k: x for k, x in objects_in(layers).items() if id(x) not in early}
        hosts = {key: each for key, each in layers.items() if key == host}
        inner = {key: each for key, each in layers.items() if key != host}
        self.reachable = Reachable(inner, {**hosts, **callbacks})

    def state(self) -> tuple[Frozen | None, str | None]:
        """What `restore` takes, and the reason why a resume would train differently, if any."""
        now = objects_in(self._layers)
        built, removed = self._built(now), self._at_first.keys() - now.keys()
        # A callback that has added a hook must find itself new on a resume, to add it again.
        added = now.keys() - built.keys() - self._at_first.keys()
        reached, flaw = self.reachable.state(with_callbacks=not added)
        if flaw:
            return None, flaw
        paths = self._paths(built) if built else {}
        for (key, name, hook), value in list(built.items()):
            try:
                if hook is not None and name not in _HOOK_DICTS:
                    raise TypeError("a parameter's hooks are not saved")
                _Pickler(paths, []).dump(value)
            except Exception as error:
                if hook is not None or key != self._host:
                    what = ".".join(filter(None, (key, name)))
                    what = what if hook is None else f"a hook in {what}"
                    return None, f"training has built {what}, which cannot be saved ({error})"
                del built[key, name, hook]
        attributes = {(key, name): x for (key, name, hook), x in built.items() if hook is None}
        hooks: dict[tuple[str, str], list[Any]] = {
            (key, name): [] for key, name, _ in (*built, *removed) if name in _HOOK_DICTS
        }
        for key in (key for key, name in hooks if name == "_backward_hooks"):
            attributes[key, BACKWARD_HOOK_KIND] = getattr(self._layers[key], BACKWARD_HOOK_KIND)
        for place in now:
            if place[:2] in hooks and (place in built or place in self._at_first):
                hooks[place[:2]].append((_HookKey(place[2] or 0), built.get(place)))
        pickler = _Pickler(paths, self._first_hooks())
        pickler.dump((attributes, hooks))
        return freeze((pickler.file.getvalue(), pickler.tensors, reached)), None

    def restore(self, state: Frozen | None, device: torch.device) -> None:
        """Restore `state`. Restore the `Attributes` first, since its objects may refer to them."""
        if state is None:  # an earlier release wrote the checkpoint
            return
        pickled, tensors, reached = thaw(state, device)
        self.reachable.restore(reached)
        owners = {**self._callbacks, **self._layers}

        @functools.cache
        def find(reference: tuple[Any, ...]) -> Any:
            kind, key, *names = reference
            if kind == "path":
                return functools.reduce(getattr, names, owners[key])
            if kind == "new hook":  # its saved key may be taken in this process
                return RemovableHandle(OrderedDict()).id
            return (tensors if kind == "tensor" else self._first_hooks())[key]

        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(find)})
        attributes, hooks = unpickler(io.BytesIO(pickled)).load()
        for key, name, hook in self._built(objects_in(self._layers)):
            if name in _HOOK_DICTS:  # the start of the epoch, which has run again, added it
                del vars(self._layers[key])[name][hook]
        for (key, name), value in attributes.items():
            setattr(self._layers[key], name, value)
        for (key, name), saved in hooks.items():
            if not isinstance(self._layers[key], LazyModuleMixin):  # its hook changes its class
                live = vars(self._layers[key])[name]
                entries = [(hook, live[hook] if x is None else x) for hook, x in saved]
                entries += [(n, x) for n, x in live.items() if (key, name, n) not in self._at_first]
                live.clear()
                live.update(entries)

    def _built(self, now: _Objects) -> _Objects:
        held = [each for callback in self._callbacks.values() for each in _held_by(callback)]
        objects = {id(each) for each in held if not is_data(each)}
        hooks = {each.id for each in held if isinstance(each, RemovableHandle)}
        classes = tuple(
            f"{kind.__qualname__}."
            for callback in self._callbacks.values()
            for kind in type(callback).__mro__[:-1]
        )
        return {
            place: value
            for place, value in now.items()
            if self._at_first.get(place) is not value
            and not (id(value) in objects or place[2] in hooks)
            and not (inspect.isroutine(value) and value.__qualname__.startswith(classes))
        }

    def _first_hooks(self) -> list[int]:
        return [hook for _, _, hook in self._at_first if hook is not None]

    def _paths(self, built: _Objects) -> dict[int, tuple[str, ...]]:
        """Where a resumed trial has each object that is to be referred to and not copied, by id."""
        paths: dict[int, tuple[str, ...]] = {}
        for key, layer in self._layers.items():
            for name, value in _attributes_of(layer).items():
                if (key, name, None) not in built and not isinstance(
                    value, int | float | str | None
                ):
                    paths.setdefault(id(value), (key, name))
        return paths | {id(x): (key,) for key, x in {**self._callbacks, **self._layers}.items()}


def objects_in(layers: Mapping[str, nn.Module]) -> _Objects:
    """The layers' hooks, and their attributes that are neither plain data nor in a state dict."""
    found: _Objects = {}
    for key, layer in layers.items():
        hooks = {name: vars(layer).get(name, {}) for name in _HOOK_DICTS}
        for name, value in _attributes_of(layer).items():
            if isinstance(value, nn.Parameter):
                hooks[name] = hooks_of(value)
            elif not (name in MODULE_NAMES or is_data(value) or _is_the_models(value)):
                found[key, name, None] = value
        found |= {(key, name, n): x for name, each in hooks.items() for n, x in each.items()}
    return found


def _attributes_of(layer: nn.Module) -> dict[str, Any]:
    tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return vars(layer) | dict(layer.named_children()) | dict(tensors)


def _is_the_models(value: object) -> bool:
    """Whether `value` has weights, or is a method that TorchScript has cached on first use."""
    if isinstance(value, nn.Module):
        return next(value.parameters(), next(value.buffers(), None)) is not None
    return isinstance(value, Tensor | torch.ScriptMethod)


def _held_by(callback: object) -> list[Any]:
    """A callback's attributes, and the items of those that are lists or dicts."""
    held = list(getattr(callback, "__dict__", {}).values())
    groups = [x.values() if isinstance(x, dict) else x for x in held if isinstance(x, list | dict)]
    return held + [each for group in groups for each in group]


class _HookKey(int):
    """A key of a layer's hooks, which differs from process to process."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, paths: Mapping[int, tuple[str, ...]], first_hooks: list[int]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._paths, self._first_hooks = paths, first_hooks
        self.tensors: list[Tensor] = []

    def persistent_id(self, each: Any) -> tuple[Any, ...] | None:
        if id(each) in self._paths:
            return "path", *self._paths[id(each)]
        if isinstance(each, _HookKey):
            is_first = each in self._first_hooks
            return ("hook", self._first_hooks.index(each)) if is_first else ("new hook", int(each))
        if isinstance(each, Tensor) and not each.is_meta:
            self.tensors.append(each)
            return "tensor", len(self.tensors) - 1
        return None

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, torch.optim.Optimizer):
            raise TypeError("a copy of an optimizer would not follow its scheduler")
        if isinstance(each, RemovableHandle):
            hooks, key, *more = each.__getstate__()  # type: ignore[no-untyped-call]
            return object.__new__, (RemovableHandle,), (hooks, _HookKey(key), *more)
        if type(each) is weakref.ref:
            return weakref.ref, (set() if each() is None else each(),)
        if isinstance(each, FunctionType) and each.__code__.co_flags & inspect.CO_NESTED:
            # cloudpickle would give the function copies of its module's globals.
            name = each.__globals__.get("__name__", "__main__")
            if (
                name != "__main__"
                and getattr(sys.modules.get(name), "__dict__", 0) is each.__globals__
            ):
                parts = name, each.__code__, each.__defaults__, each.__closure__
                return _function, parts, (vars(each), {"__kwdefaults__": each.__kwdefaults__})
        kind = type(each)
        is_delegating = hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__")
        if is_delegating and not isinstance(each, type | ModuleType):
            # Unpickling would ask the empty object for `__setstate__`, which few of them survive.
            reduced = each.__reduce_ex__(self.proto)
            if isinstance(reduced, tuple) and len(reduced) == 5:
                return *reduced, _set_state
        return super().reducer_override(each)


def _set_state(target: object, state: Any) -> None:
    """What pickle does without a `__setstate__`. Checkpoints refer to this function by its name."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(target).update(attributes)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


def _function(module: str, code: Any, defaults: Any, closure: Any) -> FunctionType:
    """A nested function. Checkpoints refer to this function by its name."""
    return FunctionType(code, vars(importlib.import_module(module)), None, defaults, closure)
