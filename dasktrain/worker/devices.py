"""A node's GPUs: which there are, and the locks on those in use."""

from __future__ import annotations

import fcntl
import functools
import itertools
import os
import re
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dasktrain.errors import InputError
from dasktrain.protocol.wire import WHOLE_CARD, Offer, card_share

LOCKS = Path("/tmp")
"""The folder of the cards' lock files, which all workers of a machine have to share.

It is not `TMPDIR`, because queues give each job its own.
"""
_JOB_CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS")


def parse_ids(text: str) -> tuple[str, ...]:
    ids = tuple(part.strip() for part in text.split(",")) if text.strip() else ()
    if not all(re.fullmatch(r"[\w/:.-]+", one) for one in ids) or len(set(ids)) < len(ids):
        raise InputError(f'--gpu-ids {text}: list each GPU once, as in "0,1" or "GPU-8f2e..."')
    return ids


def offered_gpus(given: Sequence[str] | None) -> tuple[str, ...]:
    """The ids of the GPUs to offer: `given`, else `CUDA_VISIBLE_DEVICES`, else all that NVML lists.

    Call this before any runner starts, since runners inherit the `CUDA_DEVICE_ORDER` it may set.
    """
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is None and mask is not None:
        entries = (part.strip() for part in mask.split(","))
        # Like CUDA, stop at the first invalid entry, such as "-1", "NoDevFiles" or an empty one.
        valid = itertools.takewhile(
            lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries
        )
        return tuple(dict.fromkeys(valid))
    if given is None:
        uuids, problem = _nvml_cards()
        if problem:
            raise InputError(
                f"NVML cannot list the GPUs ({problem}); "
                "name them with --gpu-ids or CUDA_VISIBLE_DEVICES"
            )
        given = [str(index) for index in range(len(uuids))]
    # These ids follow NVML's order. By default CUDA would number the fastest card first.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return tuple(given)


def make_offer(cpus: int | None, gpu_ids: Sequence[str] | None, job: str | None = None) -> Offer:
    """This node's offer. Given values are not checked; `None` means all this process may use."""
    if cpus is None:
        from dask.system import cpu_count

        # Not every queue binds a job to the cores that it was given.
        given = (os.environ.get(name, "") for name in _JOB_CORE_VARIABLES)
        cpus = min(cpu_count(), next((int(n) for n in given if n.isdecimal()), cpu_count()))
    return Offer(socket.gethostname(), cpus, offered_gpus(gpu_ids), job)


@functools.cache
def _nvml_cards() -> tuple[list[str], str | None]:
    """The UUID of each card, and NVML's error if any. A missing driver is not an error."""
    import pynvml

    uuids = []
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return uuids, None if error.value in absent else str(error)
    return uuids, None


def _lock_name(card: str) -> str:
    """A name that means the same card to every process of the machine."""
    for index, uuid in enumerate(_nvml_cards()[0]):
        if card == str(index) or (card.startswith("GPU-") and uuid.startswith(card)):
            return uuid
    # Slurm can number each job's cards from 0, so a number is unique only within its job.
    job = os.environ.get("SLURM_JOB_ID", "") if card.isdecimal() else ""
    return f"{job}-{card}".strip("-").replace("/", "_")


class CardLocks:
    """Keeps the machine's other workers off the cards that this worker's slots have been given."""

    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._locks: dict[str, int] = {}

    def take(self, cards: Sequence[str], gpus: float) -> tuple[str, ...]:
        """Take a slot's share of all its cards, or of none. Returns the cards that were in use.

        A card is usually in use by another worker. It can also be held by a slot of this worker
        that the master counted as closed too early.
        """
        share = card_share(gpus)
        in_use = [c for c in cards if self._taken[c] + share > WHOLE_CARD or not self._lock(c)]
        if not in_use:
            self._taken.update(dict.fromkeys(cards, share))
        self._unlock_unused()
        return tuple(in_use)

    def give_back(self, cards: Sequence[str], gpus: float) -> None:
        self._taken.subtract(dict.fromkeys(cards, card_share(gpus)))
        self._unlock_unused()

    def _unlock_unused(self) -> None:
        for card in [card for card in self._locks if not self._taken[card]]:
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
