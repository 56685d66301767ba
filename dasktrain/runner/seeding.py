"""Seeding the global generators, whether their libraries are imported before a trial or in it."""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from importlib import machinery
from types import ModuleType
from typing import Any

_SEED_FUNCTIONS = {"numpy.random": "seed", "torch": "manual_seed"}


class Seeder:
    """Seeds `random`, NumPy and torch.

    It is also an import hook, which seeds a library that is first imported during a trial.
    Otherwise a runner's first trial would differ from its later ones.
    """

    def __init__(self) -> None:
        self._seed: int | None = None
        sys.meta_path.insert(0, self)

    def seed(self, seed: int) -> None:
        self._seed = seed
        random.seed(seed)
        for name in _SEED_FUNCTIONS.keys() & sys.modules.keys():
            getattr(sys.modules[name], _SEED_FUNCTIONS[name])(seed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name not in _SEED_FUNCTIONS or self._seed is None:
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        loader: Any = spec.loader if spec else None
        if loader is not None:
            execute = loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                state = random.getstate()  # the import may draw from `random`
                execute(module)
                random.setstate(state)
                getattr(module, _SEED_FUNCTIONS[name])(self._seed)

            loader.exec_module = execute_and_seed
        return spec
