"""Deriving seeds, and saving and restoring the state of the global random generators."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed `random`, NumPy, torch on the CPU, and torch on `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed is slower: it formats a stack trace for each device type that is not
    # initialised yet.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def generator_states(device: torch.device | None = None) -> dict[str, Any]:
    """The state of each generator that `seed_all` seeds."""
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if device is not None and device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def set_generator_states(states: dict[str, Any], device: torch.device | None = None) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device is not None and device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextlib.contextmanager
def generators_kept(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global random generators on exit, whatever was seeded or drawn inside."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)
