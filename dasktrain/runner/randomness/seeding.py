"""Seeding the global generators, and noticing a function that replaces the seed with its own."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Sequence
from importlib import machinery
from types import ModuleType
from typing import Any

from dasktrain.runner.randomness import generators

_SEEDED = ("random", "numpy.random", "torch")


class Seeder:
    """Seeds `random`, NumPy and torch.

    It is also an import hook, which seeds a library that is first imported during a trial.
    Otherwise a runner's first trial would differ from its later ones.
    """

    def __init__(self) -> None:
        self._seed: int | None = None
        self._watch: SeedWatch | None = None
        sys.meta_path.insert(0, self)

    def seed(self, seed: int, watch: SeedWatch | None = None) -> None:
        self._seed, self._watch = seed, watch
        for name in filter(sys.modules.__contains__, _SEEDED):
            self._seed_one(name)

    def _seed_one(self, name: str) -> None:
        assert self._seed is not None
        generators.seed(name, self._seed)
        if self._watch:
            self._watch.add(name, self._seed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name not in _SEEDED or self._seed is None:
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        loader: Any = spec.loader if spec else None
        if loader is not None:
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                state = random.getstate()  # the import may draw from `random`
                execute(module)
                random.setstate(state)
                self._seed_one(name)

            loader.exec_module = execute_and_seed
        return spec


class SeedWatch:
    """Finds out whether a trial seeds a generator itself, and draws nothing from its given seed."""

    def __init__(self) -> None:
        self._as_seeded: dict[str, str] = {}
        """The digest of each generator that still has the given seed, before any draw."""
        self._has_used_it = self._has_reseeded = False

    def add(self, name: str, given: int) -> None:
        """Watch a generator that has just been seeded."""
        module, function = sys.modules[name], generators.FUNCTIONS[name].seed
        seed, imported = getattr(module, function), len(sys.modules)

        @functools.wraps(seed)
        def reseed(*arguments: Any, **keywords: Any) -> Any:
            # Importing a library, such as Lightning, may draw from `random`.
            may_be_an_imports = name == "random" and len(sys.modules) > imported
            self._has_used_it |= self._has_moved(name) and not may_be_an_imports
            self._has_used_it |= any(type(each) is int and each == given for each in arguments)
            self._has_reseeded = True
            self._as_seeded.pop(name, None)
            return seed(*arguments, **keywords)

        self._as_seeded[name] = generators.current_digest(name)
        reseed.__module__, reseed.__qualname__ = name, function  # where pickle looks for it
        setattr(module, function, reseed)

    @property
    def is_replaced(self) -> bool:
        is_used = self._has_used_it or any(map(self._has_moved, self._as_seeded))
        return self._has_reseeded and not is_used

    def _has_moved(self, name: str) -> bool:
        before = self._as_seeded.get(name)
        return before is not None and before != generators.current_digest(name)
