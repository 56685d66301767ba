"""Keeping the master informed of who else uses a node's GPUs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Collection

import psutil

from dasktrain.protocol.link import Link
from dasktrain.protocol.node_messages import MachineChanged, Offer
from dasktrain.protocol.tickets import Machine, Ticket
from dasktrain.threads import in_daemon_thread
from dasktrain.worker import devices
from dasktrain.worker.sharing.gpu_use import measure
from dasktrain.worker.sharing.ticket_files import FOLDER, TicketFile, read_tickets

_POLL_SECONDS = 0.05
_NVML_SECONDS = 1.0


class MachineWatch:
    """Posts the run's ticket and reads the others', for the length of one session."""

    def __init__(self, offer: Offer, say: Callable[[str], object]) -> None:
        self._gpus, self._say = [name.rpartition("/")[2] for name in offer.gpu_names], say
        self._file = TicketFile()
        self._run: str | None = None
        self._has_failed = False
        self._held: set[str] = set()
        self._programs: dict[str, str] = {}
        self._measuring: asyncio.Future[dict[str, str]] | None = None
        self._measured_at = 0.0

    def post(self, ticket: Ticket | None) -> None:
        self._run = ticket.run if ticket else self._run
        try:
            self._file.post(ticket)
        except OSError as error:
            self._file.withdraw()
            if not self._has_failed:
                self._say(f"cannot post the run's ticket in {devices.LOCKS / FOLDER}: {error}")
            self._has_failed = True

    async def first_look(self) -> Machine | None:
        if not self._gpus:
            return None
        self._look()
        if self._measuring:
            await asyncio.wait([self._measuring], timeout=_NVML_SECONDS)
        return self._look()

    async def keep_telling(
        self, link: Link, node: str, saving_leases: Callable[[], frozenset[str]]
    ) -> None:
        told = None
        while self._gpus:
            if (news := MachineChanged(node, self._look(), saving_leases())) != told:
                await link.call(told := news)
            await asyncio.sleep(_POLL_SECONDS)

    def _look(self) -> Machine:
        posted = read_tickets()
        self._held = {gpu for ticket, _ in posted for hold in ticket.holds for gpu in hold.gpus}
        self._follow_programs()
        others = [each for each in posted if each.ticket.run != self._run]
        frozen = {
            gpu: f"{ticket}, which is suspended"
            for ticket, is_frozen in others
            for hold in ticket.holds
            for gpu in hold.gpus
            if is_frozen
        }
        tickets = tuple(ticket for ticket, is_frozen in others if not is_frozen)
        return Machine(devices.machine_name(), tickets, self._programs, frozen)

    def _follow_programs(self) -> None:
        """Note the programs on the GPUs that no run holds. A sick driver can hang NVML's calls."""
        if self._measuring and self._measuring.done():
            self._programs, self._measuring = self._measuring.result(), None
        if not self._measuring and time.monotonic() > self._measured_at + _NVML_SECONDS:
            unheld = [gpu for gpu in self._gpus if gpu not in self._held]
            self._measured_at = time.monotonic()
            self._measuring = in_daemon_thread(lambda: _occupants(unheld))
        self._programs = {gpu: who for gpu, who in self._programs.items() if gpu not in self._held}


def _occupants(gpus: Collection[str]) -> dict[str, str]:
    """The other programs that occupy `gpus`. A notebook that has started the run is no other."""
    handles = {gpu: handle for gpu in gpus if (handle := devices.nvml_handle(gpu)) is not None}
    own = {os.getpid()}
    with contextlib.suppress(psutil.Error):
        own.update(process.pid for process in psutil.Process().parents() if handles)
    found = {gpu: measure(handle).occupant(own) for gpu, handle in handles.items()}
    hint = "use_busy_gpus=true would run beside it"
    return {gpu: f"{program}; {hint}" for gpu, program in found.items() if program}
