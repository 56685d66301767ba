"""The service that the master's plugin starts in a Dask worker, to make it a node of the run.

The worker may belong to an external cluster, so the service leaves no lasting change in it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import Worker
from distributed.core import Status

from dasktrain import disk
from dasktrain.protocol.link import Link, MasterError, MasterGone, connecting
from dasktrain.protocol.node_messages import Beat, Goodbye, Hello, Offer
from dasktrain.spec.schema.node_traits import is_label
from dasktrain.worker.dask_threads import DaskThreads
from dasktrain.worker.devices import make_offer
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.sharing.machine_watch import MachineWatch
from dasktrain.worker.slots import Slots

_logger = logging.getLogger("distributed.worker.dasktrain")
_HELLO_SECONDS = 30
FAREWELL_SECONDS = 2
_REJOIN_SECONDS = 1
_NANNY_SETTINGS = {
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "PYTHONHASHSEED": "6640",
}
"""The variables that a Dask Nanny sets, and that trials must not inherit: a trial's result could
differ from a local one, and the trial would compute on one thread whatever its `cpus`."""


@dataclass(frozen=True)
class NodeContext:
    """A node's resources, scratch space and fork servers, which outlive the loss of a master."""

    offer: Offer
    scratch: Scratch
    runners: Runners
    say: Callable[[str], object]
    is_in_the_master: bool = False


class OwnWorker(Worker):
    """A Dask worker that dasktrain itself has started, for one session.

    It serves no HTTP, and stops listening as soon as it has started.
    """

    node_context: NodeContext

    def start_http_server(self, *_: Any, **__: Any) -> None:
        return

    async def _register_with_scheduler(self) -> None:
        for listener in self.listeners:
            listener.stop()
        with connecting():
            await super()._register_with_scheduler()


class NodeService:
    """Runs a node in sessions, each from `Hello` until the node leaves or loses the master."""

    def __init__(self, worker: Worker, plugin_name: str) -> None:
        self._worker, self._name = worker, plugin_name
        self._threads = DaskThreads(worker.state, plugin_name)
        self._others_wait = self._threads.others_wait
        self._cleanup = contextlib.ExitStack()
        self._closing: asyncio.Task[None] | None = None
        is_own = isinstance(worker, OwnWorker)
        self._context = worker.node_context if isinstance(worker, OwnWorker) else self._set_up()
        self._new_session()
        self.serving = asyncio.create_task(
            self._run_session() if is_own else self._serve_and_rejoin()
        )
        """The task that serves the master: for one session in an `OwnWorker`, else for many."""

    async def serve(self, request: bytes) -> None:
        slot = pickle.loads(request)
        with contextlib.suppress(MasterGone):  # Dask must not count the task as failed
            if self._context.offer.is_shared:
                await self._threads.hold(slot.slot, lambda: self.slots.serve(slot))
            else:
                await self.slots.serve(slot)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        self._threads.is_closed = True
        if self._context.offer.is_shared and self._worker.status is Status.closing:
            await self.slots.let_trials_save()
        self.serving.cancel()
        await asyncio.wait([self.serving])
        await self._end_session()
        await asyncio.to_thread(self._cleanup.close)

    def _new_session(self) -> None:
        worker, context = self._worker, self._context
        link = Link(worker.scheduler.address, worker.connection_args, self._name)
        self.slots = Slots(link, context.scratch, context.runners, context.say, self._others_wait)
        self._ending: asyncio.Task[None] | None = None

    async def _run_session(self) -> str:
        """Join the master and serve it until told to leave. Returns the master's reason.

        Raises `OSError` or `MasterError` if the master is lost.
        """
        link, node_context = self.slots.link, self._context
        name = f"{node_context.offer.host}-{secrets.token_hex(4)}"
        address = self._worker.contact_address or self._worker.address
        watch, telling = MachineWatch(node_context.offer, node_context.say), None
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                machine = await watch.first_look()
                timeout = await link.call(Hello(name, node_context.offer, address, machine))
            telling = asyncio.create_task(watch.keep_telling(link, name, self.slots.saving_leases))
            node_context.say(f"joined {link.address} with {node_context.offer}")
            while True:
                # The master's own node has no timeout. If their shared process was suspended, as by
                # Ctrl-Z, the master has not been lost.
                async with asyncio.timeout(None if node_context.is_in_the_master else timeout):
                    instructions = await link.call(Beat(name, self._others_wait()))
                if telling.done():
                    telling.result()
                watch.post(instructions.ticket)
                self.slots.revoke(instructions.revoked)
                self.slots.make_way(instructions.leaving_leases)
                if instructions.save:
                    self.slots.ask_to_save()
                if instructions.leave:
                    return instructions.leave
                if instructions.unknown:
                    raise ConnectionError("it had declared this node lost")
        except asyncio.CancelledError:
            await self.slots.end_trials()
            with contextlib.suppress(OSError, MasterError):  # the master notices the loss anyway
                await asyncio.wait_for(link.call(Goodbye(name)), FAREWELL_SECONDS)
            raise
        finally:
            watch.post(None)
            if telling:
                telling.cancel()
                await asyncio.gather(telling, return_exceptions=True)

    async def _end_session(self) -> None:
        """End the session's slots and runners. The cleanup completes even if this is cancelled."""
        self._ending = self._ending or asyncio.create_task(self.slots.close())
        await asyncio.shield(self._ending)
        self.slots.link.close()

    def _set_up(self) -> NodeContext:
        """Set up an external cluster's worker, in a folder that Dask removes if the worker dies."""
        worker = self._worker
        environment = dict(os.environ)
        for name, value in _NANNY_SETTINGS.items() if worker.nanny else ():
            if environment.get(name) == value:
                del environment[name]
        labels = sorted(filter(is_label, worker.state.total_resources))
        offer = make_offer(worker.state.nthreads, None, environment=environment, labels=labels)
        offer = replace(offer, worker=str(worker.name))
        folder = tempfile.mkdtemp(prefix="dasktrain-", dir=worker.local_directory)
        with contextlib.ExitStack() as stack:
            stack.callback(disk.remove, Path(folder), ignore_errors=True)
            scratch = stack.enter_context(contextlib.closing(Scratch(Path(folder))))
            runners = stack.enter_context(contextlib.closing(Runners(scratch, environment)))
            self._cleanup = stack.pop_all()
        return NodeContext(
            offer, scratch, runners, lambda text: _logger.info("dasktrain: %s", text)
        )

    async def _serve_and_rejoin(self) -> str:
        """Run sessions, rejoining after lost connections, until dismissed or the master is gone."""
        while True:
            try:
                why = await self._run_session()
                break
            except MasterGone as gone:
                why = str(gone)
                break
            except (OSError, MasterError) as error:
                self._context.say(f"lost the master ({error!r}); its trials here were ended")
            await self._end_session()
            await asyncio.sleep(_REJOIN_SECONDS)
            self._new_session()
        self._context.say(why)
        self._leaving = asyncio.create_task(self._leave())
        return why

    async def _leave(self) -> None:
        """Clean up, then unregister the plugin unless the scheduler has done so meanwhile."""
        await self.close()
        await asyncio.sleep(_REJOIN_SECONDS * 3)
        self._worker.plugins.pop(self._name, None)
