"""A node's GPUs: which there are, and the locks on those in use."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import re
import socket
from collections import Counter
from collections.abc import MutableMapping, Sequence
from pathlib import Path

from dasktrain.errors import InputError
from dasktrain.protocol.wire import WHOLE_CARD, Offer, card_share

LOCKS = Path("/tmp")
"""The folder of the cards' lock files, which all workers of a machine have to share.

It is not `TMPDIR`, because queues give each job its own.
"""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_JOB_CORE_VARIABLES = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS")


def parse_ids(text: str) -> tuple[str, ...]:
    ids = tuple(part.strip() for part in text.split(",")) if text.strip() else ()
    if not all(re.fullmatch(r"[\w/:.-]+", one) for one in ids) or len(set(ids)) < len(ids):
        raise InputError(f'--gpu-ids {text}: list each GPU once, as in "0,1" or "GPU-8f2e..."')
    return ids


def offered_gpus(
    given: Sequence[str] | None, environment: MutableMapping[str, str] = os.environ
) -> tuple[str, ...]:
    """The ids of the GPUs to offer: `given`, else `CUDA_VISIBLE_DEVICES`, else all that NVML lists.

    Call this before any runner starts, since runners inherit the `CUDA_DEVICE_ORDER` it may set.
    """
    mask = environment.get("CUDA_VISIBLE_DEVICES")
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
        instances = _mig_instances(len(uuids))
        given = [card for n in range(len(uuids)) for card in instances.get(n, [str(n)])]
        if instances:  # CUDA's numbers are not NVML's where some cards are split
            given = [uuids[int(card)] if card.isdecimal() else card for card in given]
    # These ids follow NVML's order. By default CUDA would number the fastest card first.
    environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return tuple(given)


def make_offer(cpus: int | None, gpu_ids: Sequence[str] | None, job: str | None = None) -> Offer:
    """This node's offer. Given values are not checked; `None` means all this process may use."""
    if cpus is None:
        from dask.system import cpu_count

        # Not every queue binds a job to the cores that it was given.
        given = (os.environ.get(name, "") for name in _JOB_CORE_VARIABLES)
        cpus = min(cpu_count(), next((int(n) for n in given if n.isdecimal()), cpu_count()))
    cards = offered_gpus(gpu_ids)
    return Offer(socket.gethostname(), cpus, cards, job, card_names=card_names(cards))


def card_names(cards: Sequence[str]) -> tuple[str, ...]:
    """Names that mean the same card on every node. Containers may share a host name."""
    boot = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
    return tuple(f"{socket.gethostname()}/{boot}/{_lock_name(card)}" for card in cards)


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


def _mig_instances(cards: int) -> dict[int, list[str]]:
    """For each card that MIG has split, by its index, the ids of its instances."""
    import pynvml

    found: dict[int, list[str]] = {}
    for index in range(cards):
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        with contextlib.suppress(pynvml.NVMLError):  # most cards and older drivers have no MIG
            if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                found[index] = []
        for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)) if index in found else ():
            with contextlib.suppress(pynvml.NVMLError):  # no instance has this place
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
                found[index].append(pynvml.nvmlDeviceGetUUID(instance))
    return found


def _lock_path(card: str) -> Path:
    return LOCKS / f"dasktrain-gpu-{_lock_name(card)}.lock"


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
            with contextlib.suppress(PermissionError, FileNotFoundError):  # another user's file
                _lock_path(card).unlink()
            os.close(self._locks.pop(card))

    def _lock(self, card: str) -> bool:
        path = _lock_path(card)
        while card not in self._locks:
            # In a shared folder, O_CREAT is refused on another user's file.
            create = 0 if os.path.lexists(path) else os.O_CREAT | os.O_EXCL
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o444)
            except (FileExistsError, FileNotFoundError):
                if not LOCKS.is_dir():
                    raise
                continue  # another worker has just made or removed it
            if os.fstat(descriptor).st_uid == os.getuid():
                os.fchmod(descriptor, 0o444)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                return False
            if os.fstat(descriptor).st_nlink:
                self._locks[card] = descriptor
            else:  # its last holder has removed it meanwhile
                os.close(descriptor)
        return True
