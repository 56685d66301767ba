"""Looking at the GPUs of this machine, or of others over ssh. The fields are those of `--json`."""

from __future__ import annotations

import os
import socket
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from dasktrain.core.schedule.allotment import allot
from dasktrain.nodes.ssh_commands import ssh_command
from dasktrain.protocol.tickets import Ticket
from dasktrain.worker import devices
from dasktrain.worker.sharing.gpu_use import GpuUse, Program, measure
from dasktrain.worker.sharing.ticket_files import read_tickets

_SSH_SECONDS = 20


@dataclass(frozen=True)
class Gpu:
    id: str
    load: int | None = None
    """In percent."""
    memory_used: int | None = None
    memory_total: int | None = None
    user: str | None = None
    run: str | None = None
    priority: int | None = None
    trial: str | None = None
    is_suspended: bool = False
    program: Program | None = None
    """The program that is no dasktrain run, if such a one occupies the GPU."""


@dataclass(frozen=True)
class Waiter:
    user: str
    run: str
    priority: int
    seconds: float
    """The time since its step began, or last gave up a GPU."""
    gets: list[str]
    """The GPUs that it gets next."""


@dataclass(frozen=True)
class Host:
    host: str
    gpus: list[Gpu] = field(default_factory=list)
    waiting: list[Waiter] = field(default_factory=list)
    error: str | None = None


def this_host() -> Host:
    posted = read_tickets()
    tickets = [ticket for ticket, is_frozen in posted if not is_frozen]
    holders = {g: (each, hold) for each in posted for hold in each.ticket.holds for g in hold.gpus}
    ids = _gpu_ids([each.ticket for each in posted])
    gpus = []
    for name, gpu in ids.items():
        use = GpuUse() if (handle := devices.nvml_handle(name)) is None else measure(handle)
        figures = (gpu, use.load, use.memory_used, use.memory_total)
        if name in holders:
            (ticket, is_frozen), hold = holders[name]
            whose = (ticket.user, ticket.folder, ticket.priority, hold.label or None)
            gpus.append(Gpu(*figures, *whose, is_suspended=is_frozen))
        else:
            program = use.occupant()
            gpus.append(Gpu(*figures, user=program.user if program else None, program=program))
    promised = allot(tickets).promised
    waiting = [
        Waiter(
            ticket.user,
            ticket.folder,
            ticket.priority,
            max(0, round(time.time() - ticket.since)),
            [ids[name] for name in ids if name in promised and promised[name].ticket is ticket],
        )
        for ticket in tickets
        if ticket.is_waiting
    ]
    waiting.sort(key=lambda each: (-each.priority, not each.gets, -each.seconds))
    return Host(socket.gethostname(), gpus, waiting)


def _gpu_ids(tickets: Sequence[Ticket]) -> dict[str, str]:
    """By lock name, the id of each GPU that the driver, this shell's mask or a ticket names."""
    unmasked = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name}
    known = [*devices.offered_gpus(None, unmasked), *devices.offered_gpus(None, dict(os.environ))]
    named = {g for t in tickets for part in (t.holds, t.wants) for each in part for g in each.gpus}
    ids: dict[str, str] = {}
    for gpu in known:
        ids.setdefault(devices.lock_name(gpu), gpu)
    return ids | {name: name for name in sorted(named - ids.keys(), key=lambda n: (len(n), n))}


def other_hosts(names: Sequence[str], command: str) -> list[Host]:
    """Run `command`, which prints `top --json`, on all the hosts at once."""
    with ThreadPoolExecutor(len(names)) as threads:
        return list(threads.map(lambda name: _other_host(name, command), names))


def _other_host(name: str, command: str) -> Host:
    from pydantic import TypeAdapter

    try:
        ended = subprocess.run(
            [*ssh_command(_SSH_SECONDS), "--", name, command],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SSH_SECONDS,
            check=False,
        )
        # A login script may print too. The JSON is the last line.
        answer = ended.stdout.rstrip().rpartition("\n")[2]
        (host,) = TypeAdapter(dict[str, list[Host]]).validate_json(answer)["hosts"]
    except subprocess.TimeoutExpired:
        return Host(name, error=f"no answer in {_SSH_SECONDS} s")
    except OSError as error:
        return Host(name, error=f"ssh cannot be run: {error.strerror}")
    except (ValueError, KeyError):
        cause = " ".join(ended.stderr.strip().splitlines()[-2:])
        return Host(
            name, error=cause or f"its dasktrain gave no answer (status {ended.returncode})"
        )
    return Host(name, host.gpus, host.waiting, host.error)
