"""Seeding the global generators, and noticing a function that replaces the seed with its own."""

from __future__ import annotations

import random
import sys
from types import ModuleType
from typing import Any

from dasktrain.isolation.patches.patching import wrap, wrap_import
from dasktrain.runner.randomness import generators

_SEEDED = [name for name in generators.FUNCTIONS if name != generators.CUDA]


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
        generators.seed(name, self._seed)
        if self._watch:
            self._watch.add(name, self._seed)

    def _import_and_seed(self, execute: Any, module: ModuleType) -> None:
        state = random.getstate()  # the import may draw from `random`
        execute(module)
        random.setstate(state)
        self._seed_one(module.__name__)


class SeedWatch:
    """Finds out whether a trial seeds a generator itself, and draws nothing from its given seed."""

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

        self._as_seeded[name] = generators.current_digest(name)
        wrap(sys.modules[name], generators.FUNCTIONS[name].seed, reseed)

    @property
    def is_replaced(self) -> bool:
        is_used = self._has_used_it or any(map(self._has_moved, self._as_seeded))
        return self._has_reseeded and not is_used

    def _has_moved(self, name: str) -> bool:
        before = self._as_seeded.get(name)
        return before is not None and before != generators.current_digest(name)
