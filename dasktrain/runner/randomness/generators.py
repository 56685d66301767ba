"""The global random generators of `random`, NumPy and torch, each by the name of its module."""

from __future__ import annotations

import hashlib
import importlib
import pickle
import sys
from typing import Any, NamedTuple


class Functions(NamedTuple):
    get_state: str
    set_state: str
    seed: str


CUDA = "torch.cuda"
FUNCTIONS = {
    "random": Functions("getstate", "setstate", "seed"),
    "numpy.random": Functions("get_state", "set_state", "seed"),
    "torch": Functions("get_rng_state", "set_rng_state", "manual_seed"),
    CUDA: Functions("get_rng_state", "set_rng_state", "manual_seed"),
}
"""Each generator's functions. CUDA comes last, since seeding torch also seeds CUDA."""


def in_use() -> list[str]:
    """The generators that are imported. CUDA counts once initialised, so as not to start it."""
    imported = (name for name in FUNCTIONS if name in sys.modules)
    return [name for name in imported if name != CUDA or sys.modules[name].is_initialized()]


def get_state(name: str) -> Any:
    return getattr(sys.modules[name], FUNCTIONS[name].get_state)()


def set_state(name: str, state: Any) -> None:
    module = importlib.import_module(name)
    if name == CUDA:  # CUDA's lazy init would apply a queued seed over the restored state
        module.init()
    getattr(module, FUNCTIONS[name].set_state)(state)


def seed(name: str, value: int) -> None:
    getattr(importlib.import_module(name), FUNCTIONS[name].seed)(value)


def digest(state: Any) -> str:
    """A hash of a generator's state. Tensors become lists, as equal ones may pickle differently."""
    plain = state.tolist() if hasattr(state, "tolist") else state
    return hashlib.sha256(pickle.dumps(plain)).hexdigest()


def current_digest(name: str) -> str:
    return digest(get_state(name))
