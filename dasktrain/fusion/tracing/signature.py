"""Digests of the Python state in and around a model, which a trace takes to be constant.

They tell which models can share a trace, and detect a model that changes its attributes, or
globals, closures, defaults or classes.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from numbers import Real
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from dasktrain.fusion import torch_internals
from dasktrain.fusion.refusal import unfusable
from dasktrain.project.code import ProjectCode

_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "dasktrain"}


def signature_of(value: object) -> tuple[bytes, list[Tensor]]:
    """A hash that is equal for models that can share a trace, and one tensor per storage held."""
    pickler = _Pickler(describes_tensors=True)
    return pickler.digest_of(value), pickler.tensors


def _plain_digest(value: object) -> bytes:
    """A hash of `value` that ignores its tensors."""
    return _Pickler(describes_tensors=False).digest_of(value)


def plain_state(model: nn.Module, loss: object) -> dict[str, object]:
    """Hashes of the Python state that a forward pass must not change, by their name in errors."""
    own = {
        f"{path}.{name}".lstrip("."): _plain_digest(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in torch_internals.MODULE_REGISTRIES
    }
    state: dict[str, object] = {f"the model's attribute {name}": own[name] for name in own}
    state["the loss"] = _plain_digest(loss)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        state[f"{name} for another tensor, and not in place"] = (tensor.untyped_storage(),)
    return state


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a model without its tensors' values, to hash it. The result is never loaded."""

    def __init__(self, *, describes_tensors: bool) -> None:
        self._file, self._describes_tensors = io.BytesIO(), describes_tensors
        super().__init__(self._file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[Any, int] = {}

    def digest_of(self, value: object) -> bytes:
        try:
            self.dump(value)
        except (TypeError, pickle.PicklingError, RuntimeError) as error:
            cause = f"the model holds what cannot be compared between trials ({error})"
            raise unfusable(cause) from None
        return hashlib.sha256(self._file.getvalue()).digest()

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, Tensor):
            return self._reduced(each) if self._describes_tensors else (str, ())
        if isinstance(each, nn.Module):
            state = {
                name: _without_numbers(value) if "_hooks" in name else value
                for name, value in vars(each).items()
            }
            return str, (type(each).__qualname__,), state
        if isinstance(each, weakref.ref):
            return str, (), [each()]
        return super().reducer_override(each)

    def _reduced(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided:
            raise unfusable("the model holds a sparse tensor")
        storage = tensor.untyped_storage()
        number = self._numbers.setdefault(storage, len(self._numbers))
        if number == len(self.tensors):
            self.tensors.append(tensor)
        layout = (tensor.shape, tensor.stride(), tensor.storage_offset(), storage.nbytes())
        kind = (tensor.dtype, tensor.device, tensor.requires_grad)
        hooks = torch_internals.gradient_hooks_of(tensor)
        return str, (repr((number, layout, kind)),), list(map(_without_numbers, hooks))


def _without_numbers(hooks: Any) -> Any:
    """A hook registry without its handle ids, which differ between equal models."""
    return list(hooks.values()) if isinstance(hooks, dict) else hooks


def outside_state(run: Callable[[], object]) -> dict[tuple[CodeType, str], object]:
    """Call `run`, and hash each variable that a user's function can reach on its first call."""
    state: dict[tuple[CodeType, str], object] = {}
    seen: set[CodeType] = set()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and (code := frame.f_code) not in seen:
            seen.add(code)
            if not _is_trusted(frame.f_globals.get("__name__")):
                state.update(((code, name), _digest(value)) for name, value in _reached(frame))

    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(profiler)
    return state


def global_counts(code: ProjectCode) -> dict[str, str]:
    """The numeric globals of the project's modules, and the lengths of their global lists."""
    folders = tuple(f"{each}/" for each in (code.project, code.snapshot, code.sandbox) if each)
    return {
        f"{name} of {module.__name__}": repr(len(value) if type(value) is list else value)
        for module in _modules_in(folders, len(sys.modules))
        for name, value in vars(module).items()
        if type(value) is list or (type(value) is not bool and isinstance(value, Real))
    }


@functools.lru_cache(maxsize=1)
def _modules_in(folders: tuple[str, ...], imported: int) -> list[ModuleType]:
    """The imported modules under `folders`. The module count `imported` is only a cache key."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and not _is_trusted(name)
        if (file := str(vars(module).get("__file__"))).startswith(folders)
        if "-packages/" not in file
    ]


def _is_trusted(module: object) -> bool:
    return str(module).partition(".")[0] in _TRUSTED


def _reached(frame: FrameType) -> Iterator[tuple[str, object]]:
    code = frame.f_code
    found = [(name, frame.f_globals[name]) for name in code.co_names if name in frame.f_globals]
    for name, value in frame.f_locals.items():
        if name in code.co_freevars or not isinstance(value, Tensor):
            found.append((name, value))
    owners: set[int] = set()
    for name, value in found:  # `found` grows with the attributes that the code names
        parents = type(value).__mro__ if isinstance(value, nn.Module) else [value]
        for owner in value.__mro__ if isinstance(value, type) else parents:
            if not isinstance(owner, type | ModuleType | FunctionType):
                yield name, value
            elif id(owner) not in owners:
                owners.add(id(owner))
                if not _is_trusted(getattr(owner, "__module__", owner.__name__)):
                    own = vars(owner)
                    found += [(f"{owner.__name__}.{n}", own[n]) for n in code.co_names if n in own]


def _digest(value: Any) -> object:
    if isinstance(value, Tensor):
        return repr(value.item()) if value.numel() == 1 else None  # only scalars may be counters
    if isinstance(value, itertools.count):
        return repr(value)
    with contextlib.suppress(Exception):  # locks, files and the like cannot be pickled
        return _plain_digest(value)
    return None
