"""Randomness. Each epoch is seeded afresh, so a checkpoint needs no generator's state."""

from __future__ import annotations

import hashlib
import random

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


def hold_out(count: int, share: float, data_seed: int, name: str) -> tuple[list[int], list[int]]:
    """Split the indices of `count` rows at random into (remaining, held out).

    The fraction `share` is held out for the split `name`, and each side gets at least one row.
    """
    # NumPy promises that RandomState never changes, so every node draws the same rows.
    order = np.random.RandomState(derive_seed(data_seed, name) % 2**32).permutation(count)
    taken = min(max(1, round(count * share)), count - 1)
    return np.sort(order[taken:]).tolist(), np.sort(order[:taken]).tolist()
