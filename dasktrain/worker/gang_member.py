"""One node's side of a multi-node trial: the rendezvous, and agreeing on how the trial ended."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
from typing import Any, NoReturn

import psutil

from dasktrain.errors import InputError
from dasktrain.protocol.attempt_types import Assignment, Death, Outcome
from dasktrain.protocol.join_file import split_address
from dasktrain.protocol.link import Link
from dasktrain.protocol.runner_messages import GangInfo
from dasktrain.protocol.slot_messages import AwaitHalt, Gather, Halt
from dasktrain.worker.downloads import Unfit
from dasktrain.worker.runners import Runner

End = Outcome | Death

_LOOPBACK = "127.0.0.1"
_PROBE_SECONDS = 5
_LOSS_OF_A_PEER = re.compile(
    r"by peer|Broken pipe|remote process exited|Dist(Network|Backend|Store)Error|SIGABRT"
)


class Stale(Exception):
    """The master has given the trial to another attempt, or has stopped it."""


class GangMember:
    def __init__(self, assignment: Assignment, link: Link) -> None:
        self._assignment, self._link = assignment, link
        self._rank = assignment.node_rank
        self._was_halted = False

    async def rendezvous(self) -> GangInfo:
        """Agree on a port of node 0, and on an address of node 0 that all other nodes can reach.

        Node 0 briefly answers on that port with the lease's token, so that a private address which
        leads to another machine is not mistaken for node 0.
        """
        interfaces = _interfaces()
        async with contextlib.AsyncExitStack() as stack:
            endpoints = None
            if not self._rank:
                server = await asyncio.start_server(self._show_token, family=socket.AF_INET, port=0)
                stack.callback(server.close)
                endpoints = (self._by_preference(interfaces), server.sockets[0].getsockname()[1])
            addresses, port = (await self._gather("endpoints", endpoints))[0]
            sources = addresses  # this node's own address, on the route to each of node 0's
            if self._rank:
                sources = await asyncio.gather(*(self._probe(each, port) for each in addresses))
                if not any(sources):
                    raise Unfit(
                        f"it cannot reach the trial's first node at {', '.join(addresses[1:])}, "
                        f"port {port}; a trial over several nodes needs open ports between them"
                    )
            all_sources = await self._gather("sources", list(sources))
        for index, address in enumerate(addresses):
            if all(theirs[index] for theirs in all_sources):
                interface = None if address == _LOOPBACK else interfaces.get(sources[index])
                return GangInfo(self._assignment.nodes, self._rank, address, port, interface)
        if self._rank:
            await self._wait_until_closed()
        raise Unfit("the trial's other nodes reach it, but no one address serves them all")

    def _by_preference(self, interfaces: dict[str, str]) -> list[str]:
        """This node's addresses: loopback, then the one that routes to the master, then others."""
        towards_master = None
        with (
            socket.socket(type=socket.SOCK_DGRAM) as probe,
            contextlib.suppress(OSError, InputError),
        ):
            probe.connect(split_address(self._link.address))  # UDP, so no packet is sent
            towards_master = probe.getsockname()[0]
        others = (address for address in interfaces if not address.startswith("127."))
        return [_LOOPBACK, *sorted(others, key=lambda address: address != towards_master)]

    def _show_token(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._assignment.token.encode())
        writer.close()

    async def _probe(self, address: str, port: int) -> str | None:
        """This node's source address for reaching node 0, if node 0 answers at `address`."""
        token = self._assignment.token.encode()
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_PROBE_SECONDS):
                reader, writer = await asyncio.open_connection(address, port)
                with contextlib.closing(writer):
                    if await reader.readexactly(len(token)) == token:
                        return str(writer.get_extra_info("sockname")[0])
        return None

    async def kill_on_halt(self, runner: Runner) -> None:
        """Kill the runner if it still runs `grace` seconds after another node ended the trial."""
        await self._link.call(AwaitHalt(self._assignment.token))
        await asyncio.sleep(self._assignment.grace)
        self._was_halted = True
        await runner.kill()

    async def conclude(self, end: End) -> End:
        """Combine this node's `end` with the other nodes'. Returns only on node 0.

        A node that has vanished never answers, so the errors that its loss causes on the others
        are never recorded: the master ends the lease first, and the trial resumes later.
        """
        own = None if self._was_halted else end
        reason = own.reason if isinstance(own, Outcome) else None
        was_cut_short = not self._rank and reason in ("pruned", "paused")  # node 0 decides these
        if was_cut_short or _error_of(own):
            await self._link.call(Halt(self._assignment.token))
        ends: tuple[End | None, ...] = await self._gather("end", own)
        if self._rank:
            await self._wait_until_closed()
        failures = [each for each in ends if each and _error_of(each)]
        if was_cut_short or not failures:
            return end
        return min(failures, key=_distance_from_the_cause)

    async def _wait_until_closed(self) -> NoReturn:
        """Hold this node's slot until node 0 has reported the trial's end to the master."""
        await self._gather("closed", None)
        raise Stale

    async def _gather(self, topic: str, value: Any) -> tuple[Any, ...]:
        values = await self._link.call(Gather(self._assignment.token, topic, self._rank, value))
        if values is None:
            raise Stale
        return values


def _error_of(end: End | None) -> str | None:
    return end.how if isinstance(end, Death) else end.error if end else None


def _distance_from_the_cause(end: End) -> tuple[bool, bool]:
    """A sort key that puts the root cause before errors that only follow from losing a peer."""
    return bool(_LOSS_OF_A_PEER.search(_error_of(end) or "")), not isinstance(end, Death)


def _interfaces() -> dict[str, str]:
    """The name of the interface that has each of this node's addresses."""
    return {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    }
