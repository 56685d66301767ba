"""Detecting changes to Python state outside a model: globals, closures, defaults and classes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from numbers import Real
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from dasktrain.fusion.tracing.signature import plain_digest
from dasktrain.project.code import ProjectCode

_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "dasktrain"}


def outside_state(run: Callable[[], object]) -> dict[tuple[CodeType, str], object]:
    """Digest every variable that the user's functions can reach when `run` first calls them."""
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
        return plain_digest(value)
    return None
