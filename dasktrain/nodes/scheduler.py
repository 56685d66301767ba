"""The master's own Dask scheduler and client, with one TLS port and nothing else open."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler

from dasktrain.errors import RunFailed
from dasktrain.nodes.cluster import Cluster, pickled_plugin
from dasktrain.nodes.credentials import EVERY_INTERFACE
from dasktrain.nodes.network import Answer, Network
from dasktrain.protocol import link
from dasktrain.protocol.join_file import JoinFile, join_address
from dasktrain.protocol.node_messages import GREETING, OWN_PLUGIN


class _Scheduler(Scheduler):
    def start_http_server(self, routes: Any, dashboard_address: Any, *args: Any, **kw: Any) -> None:
        if dashboard_address:
            super().start_http_server(routes, dashboard_address, *args, **kw)  # type: ignore[no-untyped-call]

    async def listen(self, *args: Any, **kwargs: Any) -> None:
        # Without a default host, Dask finds its own address by routing to a public one.
        await super().listen(*args, default_host="127.0.0.1", **kwargs)  # type: ignore[no-untyped-call]


@dataclass
class OwnCluster(Cluster):
    network: Network
    scheduler: Scheduler
    client: Client
    address: str
    """The address at which this machine reaches the scheduler."""
    plugin_name: str = OWN_PLUGIN

    @property
    def port(self) -> int:
        return int(self.scheduler.port)

    async def watch(self) -> None:
        """Raise `RunFailed` once the client has lost its connection to the scheduler.

        Dask's client would reconnect by itself, but then be unable to run anything.
        """
        first = self.client.scheduler_comm
        while self.client.scheduler_comm is first and self.client.status == "running":
            await asyncio.sleep(1)
        raise RunFailed("the master lost the link to its own scheduler; run it again to continue")

    def is_connected(self, worker: str) -> bool:
        return worker in self.scheduler.workers

    async def drop(self, worker: str) -> None:
        if self.is_connected(worker):
            removal = self.scheduler.remove_worker(
                worker, stimulus_id=f"drop-{worker}", close=False
            )
            await self.network.run(removal)


@contextlib.asynccontextmanager
async def start_cluster(
    network: Network,
    host: str,
    port: int,
    join: JoinFile,
    answer: Answer,
    *,
    scratch: Path,
    dashboard: int | None,
) -> AsyncIterator[OwnCluster]:
    async def call(message: bytes) -> bytes:
        return pickle.dumps(await answer(pickle.loads(message)))

    link.use_own_settings()
    stack, name = contextlib.AsyncExitStack(), OWN_PLUGIN

    async def start() -> OwnCluster:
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
        scheduler.handlers |= {GREETING: link.versions, f"{name}_call": call}
        scheduler.handlers[f"{name}_refuse"] = lambda **_: None  # a refusing worker says why itself
        # Register the plugin before workers join, or the scheduler would have to connect to them.
        await scheduler.register_worker_plugin(None, pickled_plugin(name), name, idempotent=False)
        stack.push_async_callback(_close, scheduler)
        await scheduler
        local_host = "::1" if host == "::" else "127.0.0.1" if host in EVERY_INTERFACE else host
        address = join_address(local_host, scheduler.port)
        client = Client(address, security=security, asynchronous=True, set_as_default=False)
        return OwnCluster(network, scheduler, await stack.enter_async_context(client), address)

    try:
        yield await network.run(start())
    finally:
        await network.run(stack.aclose())


async def _close(scheduler: Scheduler) -> None:
    for comm in scheduler.stream_comms.values():
        comm.abort()  # a graceful close would wait for a node that is frozen
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(scheduler.close(), 3)
