"""A node's GPUs: which there are, and who has which."""

from __future__ import annotations

import fcntl
import functools
import os
import re
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dasktrain.errors import InputError
from dasktrain.wire import Offer, per_card

LOCKS = Path("/tmp")
"""Not `TMPDIR`: queues give each job its own, and the locks are for all of a machine."""


def parse_ids(text: str) -> tuple[str, ...]:
    ids = tuple(part.strip() for part in text.split(",")) if text.strip() else ()
    if not all(re.fullmatch(r"[\w/:.-]+", one) for one in ids) or len(set(ids)) < len(ids):
        raise InputError(f'--gpu-ids {text}: list each GPU once, as in "0,1" or "GPU-8f2e..."')
    return ids


def make_offer(cpus: int | None, gpu_ids: Sequence[str] | None, job: str | None = None) -> Offer:
    """What was given is believed; the rest is what this process may use."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None or gpu_ids is not None:
        # These numbers are NVML's, and CUDA would else count the fastest card first.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if gpu_ids is None and mask is None:
        gpu_ids = [str(index) for index in range(len(_nvml_cards()))]
    elif gpu_ids is None:
        gpu_ids = []
        for entry in (part.strip() for part in str(mask).split(",")):
            if not entry.isdecimal() and not entry.startswith(("GPU-", "MIG-")):
                break  # as CUDA does, at "-1", "NoDevFiles" or nothing
            gpu_ids.append(entry)
    if cpus is None:
        from dask.system import cpu_count

        cpus = cpu_count()
    return Offer(socket.gethostname(), cpus, tuple(dict.fromkeys(gpu_ids)), job)


@functools.cache
def _nvml_cards() -> list[str]:
    """The UUID of each card. Without a driver there are none."""
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
    except pynvml.NVMLError:
        return []


def _lock_name(card: str) -> str:
    """A name that means the same card to every process of the machine."""
    for index, uuid in enumerate(_nvml_cards()):
        if card == str(index) or (card.startswith("GPU-") and uuid.startswith(card)):
            return uuid
    # Slurm can show each job its own cards as 0, 1, ...
    job = os.environ.get("SLURM_JOB_ID", "") if card.isdecimal() else ""
    return f"{job}-{card}".strip("-").replace("/", "_")


class Cards:
    """Hands out whole cards and shares of cards. One in use is locked against other workers."""

    def __init__(self, ids: Sequence[str]) -> None:
        self._ids = ids
        self._users: Counter[str] = Counter()
        self._locks: dict[str, int] = {}

    def take(self, gpus: float) -> tuple[str, ...] | None:
        """The cards for one slot, or `None` if too few are free."""
        wanted, sharers = (1, per_card(gpus)) if 0 < gpus < 1 else (int(gpus), 1)
        taken: list[str] = []
        for card in sorted(self._ids, key=self._users.__getitem__):
            if len(taken) < wanted and self._users[card] < sharers and self._lock(card):
                self._users[card] += 1
                taken.append(card)
        if len(taken) < wanted:
            self.give_back(taken)
            return None
        return tuple(taken)

    def give_back(self, cards: Sequence[str]) -> None:
        for card in cards:
            self._users[card] -= 1
            if not self._users[card]:
                os.close(self._locks.pop(card))

    def _lock(self, card: str) -> bool:
        if card not in self._locks:
            path = LOCKS / f"dasktrain-gpu-{_lock_name(card)}.lock"
            # In a shared folder, O_CREAT is refused on another user's file.
            create = 0 if path.exists() else os.O_CREAT
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o444)
            if os.fstat(descriptor).st_uid == os.getuid():
                os.fchmod(descriptor, 0o444)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            self._locks[card] = descriptor
        return True
