"""The plugin that relays calls from nodes to their master, inside an external Dask scheduler.

Nodes and master only connect outwards. A node's call waits here while it is passed down one of two
connections (channels) that the master keeps open. Large messages have their own channel, so that
files never delay a heartbeat. When a channel closes or falls silent, the proxy removes the run's
plugins and handlers from the cluster.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.core import Status

CHANNELS = 2
TICK_SECONDS = 0.5
"""The interval between the keep-alive ticks of the master and the proxy.

Timeouts count ticks and not seconds, so that a stalled process does not blame the other end.
"""
_SMALL_BYTES = 64 * 1024
_REMOVAL_SECONDS = 10


def channel_for(message: bytes) -> int:
    return int(len(message) > _SMALL_BYTES)


class Proxy(SchedulerPlugin):
    def __init__(self, name: str, worker_plugin: bytes, timeout: float) -> None:
        self.name, self._worker_plugin, self._timeout = name, worker_plugin, timeout
        self._outboxes = [asyncio.Queue[tuple[Any, ...]]() for _ in range(CHANNELS)]
        self._comms: list[Comm] = []
        self._calls: dict[int, asyncio.Future[bytes | None]] = {}
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[object]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._silent_ticks = 0
        self._handlers: dict[str, Callable[..., Any]] = {
            f"{name}_call": self._call,
            f"{name}_refuse": self._refuse,
            f"{name}_channel": self._serve_channel,
            f"{name}_leave": self._leave,
        }

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        scheduler.handlers.update(self._handlers)
        # Like `register_worker_plugin`, except that no worker has to wait for another.
        scheduler.worker_plugins[self.name] = self._worker_plugin
        for address in scheduler.workers:
            self._outboxes[0].put_nowait(("joining", address))
            self._start(self._add_plugin_to(address))
        self._start(self._watch_the_master())

    def remove_worker(self, scheduler: Scheduler, worker: str, **details: Any) -> None:
        # A worker closes gracefully when it retires itself, as at the end of its --lifetime.
        is_retired = str(details.get("stimulus_id")).startswith(
            ("retire", "worker-close-gracefully")
        )
        self._outboxes[0].put_nowait(("gone", worker, is_retired))

    async def before_close(self) -> None:
        self._begin_to_close()

    def _start(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _add_plugin_to(self, address: str) -> None:
        message = {"op": "plugin-add", "plugin": self._worker_plugin, "name": self.name}
        try:
            await self._scheduler.broadcast(msg=message, workers=[address])
        except Exception as error:  # whatever the worker has raised
            if address in self._scheduler.workers:
                self._refuse(address, "", f"the scheduler cannot give it the plugin: {error}")

    def _refuse(self, worker: str, host: str, why: str) -> None:
        self._outboxes[0].put_nowait(("refusal", worker, host, why))

    async def _call(self, message: bytes) -> bytes | None:
        """Relay a node's call, and return the master's answer, or `None` if the master is gone."""
        number = next(self._numbers)
        self._calls[number] = asyncio.get_running_loop().create_future()
        self._outboxes[channel_for(message)].put_nowait(("call", number, message))
        del message
        return await self._calls[number]

    async def _serve_channel(self, comm: Comm, channel: int) -> Status:
        self._comms.append(comm)
        self._start(self._write(comm, self._outboxes[channel]))
        try:
            with contextlib.suppress(OSError):
                while True:
                    kind, *parts = await comm.read()
                    self._silent_ticks = 0
                    if kind == "answer" and parts[0] in self._calls:
                        self._calls.pop(parts[0]).set_result(parts.pop())
        finally:
            self._begin_to_close()
        return Status.dont_reply

    async def _write(self, comm: Comm, outbox: asyncio.Queue[tuple[Any, ...]]) -> None:
        with contextlib.suppress(OSError):  # the channel's reader notices too
            while True:
                await comm.write(await outbox.get())

    async def _watch_the_master(self) -> None:
        while self._silent_ticks * TICK_SECONDS < self._timeout:
            self._silent_ticks += 1
            self._outboxes[0].put_nowait(("tick",))
            await asyncio.sleep(TICK_SECONDS)
        self._begin_to_close()

    async def _leave(self) -> None:
        """Remove the run's plugins and handlers from the cluster, and wait until they are gone."""
        await self._begin_to_close()

    def _begin_to_close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        scheduler = self._scheduler
        scheduler.worker_plugins.pop(self.name, None)
        scheduler.plugins.pop(self.name, None)
        for task in self._tasks:
            task.cancel()
        for comm in self._comms:
            comm.abort()
        while self._calls:
            self._calls.popitem()[1].set_result(None)
        # Dask logs a call of a missing handler as an error, and nodes may call until they hear.
        scheduler.handlers[f"{self.name}_call"] = lambda message: None
        # A worker that is too busy to answer, or out of reach, removes the plugin by itself.
        removal = {"op": "plugin-remove", "name": self.name}
        self._start(scheduler.broadcast(msg=removal, on_error="ignore"))
        await asyncio.wait(self._tasks, timeout=_REMOVAL_SECONDS)
        for name in self._handlers:
            del scheduler.handlers[name]
