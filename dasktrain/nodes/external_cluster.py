"""A master as the guest of someone else's Dask cluster, which it reaches only by the scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import secrets
from collections.abc import AsyncIterator, Callable

from distributed.comm import Comm, connect
from distributed.core import send_recv

from dasktrain.errors import InputError, RunFailed
from dasktrain.nodes.cluster import Cluster, pickled_plugin
from dasktrain.nodes.foreign_scheduler import ForeignScheduler
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.network import Answer, Network
from dasktrain.nodes.shipped import Shipped
from dasktrain.nodes.shipped.proxy import LINES, TICK_SECONDS, Proxy, line_for
from dasktrain.protocol import wire

_RETURN_SECONDS = 600
"""How long the master waits for a scheduler that it has lost."""
_LEAVE_SECONDS = 15
_CLOSE_SECONDS = 2


class ExternalCluster(Cluster):
    """Each time that it connects is a visit, whose plugins and handlers have a new name."""

    def __init__(
        self,
        network: Network,
        scheduler: ForeignScheduler,
        nodes: Membership,
        answer: Answer,
        say: Callable[[str], None],
    ) -> None:
        self.network = network
        self._scheduler, self._nodes, self._answer = scheduler, nodes, answer
        self._in_main_thread = asyncio.get_running_loop().call_soon_threadsafe
        self._say: Callable[[str], object] = lambda text: self._in_main_thread(say, text)
        self._lines: list[Comm] = []
        self._workers: set[str] = set()
        self._silent_ticks = 0
        self._visiting: asyncio.Task[None] | None = None

    @property
    def _address(self) -> str:
        assert self.client.scheduler is not None
        return str(self.client.scheduler.address)

    def is_connected(self, worker: str) -> bool:
        return worker in self._workers

    async def drop(self, worker: str) -> None:
        """The worker is not the master's to remove. It hears at its next heartbeat, and rejoins."""

    async def watch(self) -> None:
        await self.network.run(self._watch())

    async def _watch(self) -> None:
        # The visits outlast this, so that nodes can still be told that the run has ended.
        self._visiting = asyncio.create_task(self._visit_again_and_again())
        await asyncio.shield(self._visiting)

    async def leave(self) -> None:
        if self._visiting:
            self._visiting.cancel()
            await asyncio.gather(self._visiting, return_exceptions=True)  # `watch` raises them

    async def _visit_again_and_again(self) -> None:
        while True:
            try:
                self.client = await self._scheduler.connect(_RETURN_SECONDS, self._say)
            except InputError as error:
                raise RunFailed(f"{error}. Nothing is lost: the same command continues") from None
            loss = {}
            try:
                self._in_main_thread(self._nodes.unusable.clear)
                await self._visit()
            except OSError as error:
                cause = "it has fallen silent" if isinstance(error, TimeoutError) else "it hung up"
                self._say(f"lost the Dask scheduler ({cause}); trials go on once it is back")
                loss = {"": ("the Dask scheduler", f"lost, as {cause}; the master waits for it")}
            finally:
                self._workers.clear()
                self._in_main_thread(self._nodes.unusable.clear)
                self._in_main_thread(self._nodes.unusable.update, loss)
                while self._lines:
                    self._lines.pop().abort()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)
            await asyncio.sleep(TICK_SECONDS)

    async def _visit(self) -> None:
        """Put the plugins into the cluster, and serve the nodes until the scheduler is lost."""
        name = self.plugin_name = f"{wire.OWN_PLUGIN}_{secrets.token_hex(6)}"
        try:
            async with asyncio.timeout(max(self._nodes.timeout, _LEAVE_SECONDS)):
                await self._install(name)
            self._say(f"working on the Dask cluster at {self._address}")
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                for line in self._lines:
                    tasks.create_task(self._read(line, tasks))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):  # the switchboard then cleans up unasked
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await getattr(self.client.scheduler, f"{name}_leave")()
            raise

    async def _install(self, name: str) -> None:
        for _ in range(LINES):
            self._lines.append(await connect(self._address, **self.client.connection_args))
        proxy = Shipped(Proxy, name, pickled_plugin(name), self._nodes.timeout)
        try:
            await send_recv(
                self._lines[0],
                op="register_scheduler_plugin",
                plugin=pickle.dumps(proxy),
                name=name,
                idempotent=False,
            )
        except OSError:
            raise
        except Exception as error:  # whatever the scheduler has raised
            raise RunFailed(f"the Dask scheduler refuses dasktrain's plugin: {error}") from None
        for number, line in enumerate(self._lines):
            await line.write({"op": f"{name}_line", "line": number})

    async def _tick(self) -> None:
        stream, self._silent_ticks = self.client.scheduler_comm, 0
        while self._silent_ticks * TICK_SECONDS < self._nodes.timeout:
            # Dask's client would reconnect by itself, but have lost its futures.
            if self.client.scheduler_comm is not stream or self.client.status != "running":
                raise ConnectionError
            self._silent_ticks += 1
            await self._lines[0].write(("tick",))
            await asyncio.sleep(TICK_SECONDS)
        raise TimeoutError

    async def _read(self, line: Comm, tasks: asyncio.TaskGroup) -> None:
        while True:
            news = await line.read()
            self._silent_ticks = 0
            match news:
                case ("call", number, message):
                    call = pickle.loads(message)
                    if isinstance(call, wire.Hello):
                        self._workers.add(call.worker)
                    tasks.create_task(self._reply(number, call))
                case ("joining", worker):
                    self._in_main_thread(self._nodes.expect, worker, self._nodes.timeout)
                case ("refusal", worker, host, why):
                    who = f"the Dask worker {worker}" + (f" on {host}" if host else "")
                    self._in_main_thread(self._nodes.note_unusable, worker, who, why)
                case ("gone", worker, is_retired):
                    if not is_retired:  # or it is still saving its trials, and will say goodbye
                        self._workers.discard(worker)
                    self._in_main_thread(self._nodes.unusable.pop, worker, None)
                    self._in_main_thread(self._nodes.joining.pop, worker, None)

    async def _reply(self, number: int, call: wire.Call[object]) -> None:
        answer = pickle.dumps(await self._answer(call))
        await self._lines[line_for(answer)].write(("answer", number, answer))


@contextlib.asynccontextmanager
async def visiting(cluster: ExternalCluster) -> AsyncIterator[ExternalCluster]:
    try:
        yield cluster
    finally:
        await cluster.network.run(cluster.leave())
