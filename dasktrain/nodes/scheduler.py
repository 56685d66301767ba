"""The Dask scheduler and client, with one TLS port and nothing else open."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler, wait

from dasktrain.errors import RunFailed
from dasktrain.nodes.credentials import EVERY_INTERFACE
from dasktrain.nodes.network import Network
from dasktrain.protocol import link, wire
from dasktrain.protocol.join_file import JoinFile, join_address
from dasktrain.worker.plugin import serve_slot


class _Scheduler(Scheduler):
    def start_http_server(self, routes: Any, dashboard_address: Any, *args: Any, **kw: Any) -> None:
        if dashboard_address:
            super().start_http_server(routes, dashboard_address, *args, **kw)  # type: ignore[no-untyped-call]

    async def listen(self, *args: Any, **kwargs: Any) -> None:
        # Without a default host, Dask finds its own address by routing to a public one.
        await super().listen(*args, default_host="127.0.0.1", **kwargs)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Cluster:
    """Its methods are for the master's main thread. Dask's objects run in that of `network`."""

    network: Network
    scheduler: Scheduler
    client: Client
    address: str
    """How this machine reaches the scheduler."""

    @property
    def port(self) -> int:
        return int(self.scheduler.port)

    async def run_slot(self, step: str, node: str, order: wire.SlotOrder) -> str | None:
        """Submit a slot's future and wait for it to end. Returns its error as text, if any."""
        return await self.network.run(self._run_slot(step, node, order))

    async def _run_slot(self, step: str, node: str, order: wire.SlotOrder) -> str | None:
        units = len(order.cards) * wire.GPU_UNITS // wire.per_card(order.gpus)
        future = self.client.submit(
            serve_slot,
            pickle.dumps(order),
            key=f"{step}-{order.slot}",
            workers=[node],
            resources={"CPU": order.cpus, "GPU": units},
        )
        try:
            with self.client.as_current():
                await wait(future)  # never `gather`: that would connect to the node
            return repr(await future.exception()) if future.status == "error" else None
        finally:
            future.release()

    async def watch_client(self) -> None:
        """Raise `RunFailed` once the client has lost its connection to the scheduler.

        Dask's client would reconnect by itself, but then be unable to run anything.
        """
        first = self.client.scheduler_comm
        while self.client.scheduler_comm is first and self.client.status == "running":
            await asyncio.sleep(1)
        raise RunFailed("the master lost the link to its own scheduler; run it again to continue")

    def is_connected(self, node: str) -> bool:
        return node in self.scheduler.aliases

    async def drop(self, node: str) -> None:
        if address := self.scheduler.aliases.get(node):
            removal = self.scheduler.remove_worker(address, stimulus_id=f"drop-{node}", close=False)
            await self.network.run(removal)


@contextlib.asynccontextmanager
async def start_cluster(
    network: Network,
    host: str,
    port: int,
    join: JoinFile,
    answer: Callable[[wire.Call[Any]], Awaitable[Any]],
    *,
    scratch: Path,
    dashboard: int | None,
) -> AsyncIterator[Cluster]:
    async def call(message: bytes) -> bytes:
        return pickle.dumps(await answer(pickle.loads(message)))

    stack = contextlib.AsyncExitStack()

    async def start() -> Cluster:
        security = link.security(join)
        scheduler = _Scheduler(
            host=host or "0.0.0.0",
            port=port,
            protocol="tls",
            security=security,
            dashboard=dashboard is not None,
            dashboard_address=None if dashboard is None else f"127.0.0.1:{dashboard}",
            local_directory=str(scratch),
        )
        scheduler.handlers |= {wire.GREETING: link.versions, wire.CALL: call}
        stack.push_async_callback(_close, scheduler)
        await scheduler
        local_host = "::1" if host == "::" else "127.0.0.1" if host in EVERY_INTERFACE else host
        address = join_address(local_host, scheduler.port)
        client = Client(address, security=security, asynchronous=True, set_as_default=False)
        return Cluster(network, scheduler, await stack.enter_async_context(client), address)

    try:
        yield await network.run(start())
    finally:
        await network.run(stack.aclose())


async def _close(scheduler: Scheduler) -> None:
    for comm in scheduler.stream_comms.values():
        comm.abort()  # a graceful close would wait for a node that is frozen
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(scheduler.close(), 3)
