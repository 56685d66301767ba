"""Seeding and restoring the global random generators of `random`, NumPy and torch.

A resumed function first repeats its set-up, such as a random split, which needs the draws of its
first start. The generators therefore get their saved states only in the loop that checkpointed.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import importlib
import os
import pickle
import random
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from dasktrain import disk
from dasktrain.isolation.patches.patching import wrap, wrap_import
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.runner.call_sites import callers, is_library_code
from dasktrain.spec.plain import seed_from


class _Functions(NamedTuple):
    get_state: str
    set_state: str
    seed: str


_CUDA = "torch.cuda"
_FUNCTIONS = {
    "random": _Functions("getstate", "setstate", "seed"),
    "numpy.random": _Functions("get_state", "set_state", "seed"),
    "torch": _Functions("get_rng_state", "set_rng_state", "manual_seed"),
    _CUDA: _Functions("get_rng_state", "set_rng_state", "manual_seed"),
}
"""Each generator's functions, by module. CUDA comes last, since seeding torch also seeds it."""
_SEEDED = [name for name in _FUNCTIONS if name != _CUDA]
_STATES = f"{OWN_FOLDER}/random.pkl"

Digests = dict[str, str]
FromRank0 = Callable[[Digests | None], Digests | None]
"""A broadcast function that takes this rank's RNG digests, and returns those of rank 0."""


def _in_use() -> list[str]:
    """The generators that are imported. CUDA counts once initialised, so as not to start it."""
    imported = (name for name in _FUNCTIONS if name in sys.modules)
    return [name for name in imported if name != _CUDA or sys.modules[name].is_initialized()]


def _get_state(name: str) -> Any:
    return getattr(sys.modules[name], _FUNCTIONS[name].get_state)()


def _set_state(name: str, state: Any) -> None:
    module = importlib.import_module(name)
    if name == _CUDA:  # CUDA's lazy init would apply a queued seed over the restored state
        module.init()
    getattr(module, _FUNCTIONS[name].set_state)(state)


def _set_seed(name: str, value: int) -> None:
    getattr(importlib.import_module(name), _FUNCTIONS[name].seed)(value)


def _digest(state: Any) -> str:
    """A hash of a generator's state. Tensors become lists, as equal ones may pickle differently."""
    plain = state.tolist() if hasattr(state, "tolist") else state
    return hashlib.sha256(pickle.dumps(plain)).hexdigest()


def _current_digest(name: str) -> str:
    return _digest(_get_state(name))


class Seeder:
    """Seeds `random`, NumPy and torch.

    A library that is first imported during a trial is seeded right after its import. Otherwise a
    runner's first trial would differ from its later ones.
    """

    def __init__(self) -> None:
        self._seed: int | None = None
        self._watch: SeedWatch | None = None

    def seed(self, seed: int, watch: SeedWatch | None = None) -> None:
        if self._seed is None:
            for name in _SEEDED:
                wrap_import(name, self._import_and_seed)
        self._seed, self._watch = seed, watch
        for name in filter(sys.modules.__contains__, _SEEDED):
            self._seed_one(name)

    def _seed_one(self, name: str) -> None:
        assert self._seed is not None
        _set_seed(name, self._seed)
        if self._watch:
            self._watch.add(name, self._seed)

    def _import_and_seed(self, execute: Any, module: ModuleType) -> None:
        state = random.getstate()  # the import may draw from `random`
        execute(module)
        random.setstate(state)
        self._seed_one(module.__name__)


class SeedWatch:
    """Detects a trial that reseeds a generator without ever using the seed that it was given."""

    def __init__(self) -> None:
        self._as_seeded: dict[str, str] = {}
        """The digest of each generator that still has the given seed, before any draw."""
        self._has_used_it = self._has_reseeded = False

    def add(self, name: str, given: int) -> None:
        """Wrap the seed function of a generator that has just been seeded, to notice a reseed."""
        imported = len(sys.modules)

        def reseed(seed: Any, /, *arguments: Any, **keywords: Any) -> Any:
            # Importing a library, such as Lightning, may draw from `random`.
            may_be_an_imports = name == "random" and len(sys.modules) > imported
            self._has_used_it |= self._has_moved(name) and not may_be_an_imports
            self._has_used_it |= any(type(each) is int and each == given for each in arguments)
            self._has_reseeded = True
            self._as_seeded.pop(name, None)
            return seed(*arguments, **keywords)

        self._as_seeded[name] = _current_digest(name)
        wrap(sys.modules[name], _FUNCTIONS[name].seed, reseed)

    @property
    def is_replaced(self) -> bool:
        is_used = self._has_used_it or any(map(self._has_moved, self._as_seeded))
        return self._has_reseeded and not is_used

    def _has_moved(self, name: str) -> bool:
        before = self._as_seeded.get(name)
        return before is not None and before != _current_digest(name)


def save_states(folder: Path) -> None:
    disk.write(folder / _STATES, pickle.dumps(_capture()))  # not in place: other ranks link to it


def _capture() -> tuple[tuple[str, str], range, dict[str, Any]] | None:
    """The function and lines of the user's loop that has led to this call, and the RNG states.

    `None` in a library's loop: the Lightning and Hugging Face callbacks restore their own state.
    """
    for frame in callers():
        if is_library_code(frame.f_code):
            break
        if lines := _innermost_loop(frame.f_code, frame.f_lasti):
            states = {name: _get_state(name) for name in _in_use()}
            return _name_of(frame.f_code), lines, states
    return None


def restore_in_loop(folder: Path, is_resuming: Callable[[], bool], from_rank_0: FromRank0) -> None:
    file = folder / _STATES
    if not file.exists() or not (saved := pickle.loads(file.read_bytes())):
        return
    function, lines, states = saved

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if _name_of(frame.f_code) == function else None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        if event != "line" or frame.f_lineno not in lines:
            return on_line
        if frame.f_lineno == lines.start and not is_resuming():
            return on_line  # the loop's own first line may call `restore`
        sys.settrace(earlier)
        frame.f_trace = None
        own = {name: _current_digest(name) for name in _in_use()}
        if (first := from_rank_0(own if is_resuming() else None)) is not None:
            _restore(states, own, first)
        return None

    earlier = sys.gettrace()
    sys.settrace(on_call)


def _restore(states: dict[str, Any], own: Digests, first: Digests) -> None:
    """Restore the generators from the saved `states`, which are rank 0's.

    A rank that has drawn the same numbers as rank 0 resumes from them. Any other rank has a seed of
    its own, and gets a new one so that it repeats no earlier epoch's draws.
    """
    for name, state in states.items():
        saved = _digest(state)
        if first.get(name) == saved:  # the generator is unused, or the function restored it
            continue
        if own.get(name) == first.get(name):
            _set_state(name, state)
        else:
            _set_seed(name, seed_from(own.get(name), saved))


def _name_of(code: CodeType) -> tuple[str, str]:
    return os.path.basename(code.co_filename), code.co_qualname


@functools.cache
def _innermost_loop(code: CodeType, call: int) -> range | None:
    """The source lines of the innermost loop around the bytecode offset `call`."""
    steps = list(dis.get_instructions(code))
    jumps = (step for step in steps if "JUMP_BACKWARD" in step.opname)
    spans = [(j.argval, j.offset) for j in jumps if j.argval <= call <= j.offset]
    if not spans:
        return None
    first, last = max(spans)
    inside = (step.positions for step in steps if first <= step.offset <= last)
    lines = [place.lineno for place in inside if place and place.lineno]
    return range(min(lines), max(lines) + 1)
