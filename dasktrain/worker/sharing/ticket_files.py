"""Tickets as files beside the GPU locks.

A ticket counts only while its writer holds an `flock` on it, so a killed run's ticket goes with it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import json
import math
import os
import secrets
import stat
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from dasktrain.protocol.tickets import MAX_PRIORITY, Ticket
from dasktrain.worker import devices

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FOLDER = "dasktrain-tickets"
_MAX_BYTES = 1 << 18
_MAX_GPUS = 1024
_MAX_NODES = 100_000
_MAX_TEXT = 4096
_FROZEN_SECONDS = 10


class Posted(NamedTuple):
    ticket: Ticket
    is_frozen: bool
    """Whether its writer has stopped renewing it, as after Ctrl-Z."""


@contextlib.contextmanager
def _folder() -> Iterator[int]:
    descriptor = os.open(devices.LOCKS / FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class TicketFile:
    """The file in which one node posts its run's ticket."""

    def __init__(self) -> None:
        self._name = f"{secrets.token_hex(8)}.json"
        self._descriptor: int | None = None
        self._posted: Ticket | None = None

    def post(self, ticket: Ticket | None) -> None:
        """Write, renew or withdraw the ticket. Call this every second or two. Raises `OSError`."""
        if ticket is None:
            self.withdraw()
        elif self._descriptor and ticket == self._posted and self._is_intact(self._descriptor):
            os.utime(self._descriptor)
        else:
            self._write(ticket)

    def withdraw(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError), _folder() as folder:
                os.unlink(self._name, dir_fd=folder)
            os.close(self._descriptor)
            self._descriptor = None

    def _is_intact(self, descriptor: int) -> bool:
        """Whether the file still exists, as someone may have cleaned /tmp."""
        return os.fstat(descriptor).st_nlink > 0

    def _write(self, ticket: Ticket) -> None:
        with contextlib.suppress(FileExistsError):
            (devices.LOCKS / FOLDER).mkdir()
        with _folder() as folder:
            if os.fstat(folder).st_uid == os.getuid():
                os.fchmod(folder, 0o777 | stat.S_ISVTX)
            new = f"{self._name}.{secrets.token_hex(4)}"
            descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.fchmod(descriptor, 0o644)
                os.write(descriptor, json.dumps(dataclasses.asdict(ticket)).encode())
                os.rename(new, self._name, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.close(descriptor)
                os.unlink(new, dir_fd=folder)
                raise
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._posted = descriptor, ticket


def read_tickets() -> list[Posted]:
    """The tickets of this machine's live runs, one for each. Any other file is passed over."""
    found: dict[str, Posted] = {}
    with contextlib.suppress(OSError), _folder() as folder:
        for name in sorted(name for name in os.listdir(folder) if name.endswith(".json")):
            with contextlib.suppress(OSError):
                if posted := _read(folder, name):
                    found[posted.ticket.run] = posted
    return list(found.values())


def _read(folder: int, name: str) -> Posted | None:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            return None
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        ticket = parse(os.read(descriptor, _MAX_BYTES))
        return Posted(ticket, time.time() - status.st_mtime > _FROZEN_SECONDS) if ticket else None
    else:
        if not os.fstat(descriptor).st_nlink:  # its writer has just replaced it
            return _read(folder, name)
        os.unlink(name, dir_fd=folder)  # its writer is dead
        return None
    finally:
        os.close(descriptor)


@functools.lru_cache(maxsize=64)
def parse(data: bytes) -> Ticket | None:
    """The ticket in a file's bytes, or `None` if it is damaged or absurd."""
    try:
        ticket = _validator().validate_json(data, strict=True)
    except ValueError:
        return None
    return ticket if _is_plausible(ticket) else None


@functools.cache
def _validator() -> TypeAdapter[Ticket]:
    from pydantic import TypeAdapter

    return TypeAdapter(Ticket)


def _is_plausible(ticket: Ticket) -> bool:
    sets = [each.gpus for group in (ticket.holds, ticket.wants) for each in group]
    gpus = {gpu for names in sets for gpu in names}
    texts = [ticket.run, ticket.user, ticket.folder, *gpus, *(h.label for h in ticket.holds)]
    return (
        abs(ticket.priority) <= MAX_PRIORITY
        and (not ticket.wants or time.time() / 2 < ticket.since < 2 * time.time())
        and math.isfinite(ticket.since)
        and 1 <= ticket.nodes <= _MAX_NODES
        and ticket.elsewhere >= 0
        and max(len(gpus), len(sets)) <= _MAX_GPUS
        and all(0 < len(names) == len(set(names)) for names in sets)
        and all(hold.trials >= 0 for hold in ticket.holds)
        and all(min(w.size, w.count) >= 1 and w.size * w.count <= len(w.gpus) for w in ticket.wants)
        and all(len(text) <= _MAX_TEXT for text in texts)
    )
