"""Randomness: seeds, the state of the global generators, and rows that are held out."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dasktrain.errors import InputError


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
    """Whatever is seeded or drawn inside, the generators go on afterwards where they stood."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)


def hold_out(count: int, share: float, data_seed: int, name: str) -> tuple[list[int], list[int]]:
    """Split the indices of `count` rows at random into (remaining, held out).

    The fraction `share` is held out for the split `name`, and each side gets at least one row.
    """
    # NumPy promises that RandomState never changes, so every node draws the same rows.
    order = np.random.RandomState(derive_seed(data_seed, name) % 2**32).permutation(count)
    taken = min(max(1, round(count * share)), count - 1)
    return np.sort(order[taken:]).tolist(), np.sort(order[:taken]).tolist()


def hold_out_by_class(
    labels: Sequence[Hashable], share: float, data_seed: int, name: str
) -> tuple[list[int], list[int]]:
    """As `hold_out`, for each class on its own. A class with a single row is never held out."""
    classes: dict[Hashable, list[int]] = {}
    for row, label in enumerate(labels):
        classes.setdefault(label, []).append(row)
    held_out: set[int] = set()
    for number, rows in enumerate(classes.values()):
        held_out.update(
            rows[i] for i in hold_out(len(rows), share, data_seed, f"{name} {number}")[1]
        )
    if not held_out:
        raise InputError(f"stratify: no class has two rows, so {name} would be empty")
    return [row for row in range(len(labels)) if row not in held_out], sorted(held_out)
