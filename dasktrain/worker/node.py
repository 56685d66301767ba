"""A node's main loop: find the master, serve it, and wait for it to return if it goes away."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distributed import Worker

from dasktrain.errors import InputError, RunFailed
from dasktrain.protocol import wire
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.link import Link, MasterError, versions
from dasktrain.worker.plugin import NodePlugin
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch

_RETRY_SECONDS = 0.5
_MAX_REFUSALS = 6
_CONNECT_SECONDS = 10
_FAREWELL_SECONDS = 2


class _QuietWorker(Worker):
    """A Dask worker that serves no HTTP, and that stops listening as soon as it has started."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        return

    async def _register_with_scheduler(self) -> None:
        for listener in self.listeners:
            listener.stop()
        await super()._register_with_scheduler()


@dataclass(kw_only=True)
class Node:
    offer: wire.Offer
    scratch: Scratch
    runners: Runners
    read_join: Callable[[], JoinFile]
    patience: float | None
    """Seconds to wait for an absent master. `None`, for no limit, in the master's own process."""
    address: str | None = None
    """The master's address, to use instead of those in the join file."""
    say: Callable[[str], object]
    _plugin: NodePlugin | None = field(default=None, init=False)

    async def let_trials_save(self) -> None:
        """Call it before `serve` is cancelled, while the master still hears from this node."""
        if self._plugin:
            await self._plugin.let_trials_save()

    async def serve(self) -> None:
        """Returns when the run has ended, or has no more use for this node."""
        served = False
        while link := await self._find_master(served):
            served = True
            try:
                self.say(await self._session(link))
                return
            except (OSError, MasterError) as error:
                cause = "it does not answer" if isinstance(error, TimeoutError) else error
                self.say(f"lost the master ({cause}); its trials here were ended")
            finally:
                link.close()
        self.say("the run has ended")

    async def _find_master(self, served: bool) -> Link | None:
        patience = math.inf if self.patience is None else self.patience
        deadline, told, refusals = time.monotonic() + patience, False, 0
        while True:
            try:
                join = self.read_join()
                # A worker that was started by hand and has not served yet keeps waiting, since the
                # ended run may be about to be continued.
                if join.ended and (served or self.offer.job):
                    return None
                known = [join.address, *join.other_addresses]
                return await greet_any([self.address] if self.address else known, join)
            except InputError:
                # Retry a few times: the join file may be half copied, or a new master may be about
                # to replace it.
                refusals += 1
                if refusals > _MAX_REFUSALS:
                    raise
            except OSError as error:
                refusals, missing = 0, isinstance(error, FileNotFoundError)
                why = f"{error.filename} does not exist" if missing else str(error)
                if time.monotonic() > deadline:
                    raise RunFailed(f"no master after {patience:g} s: {why}") from None
                if not told:
                    self.say(f"waiting up to {patience:g} s for the master: {why}")
                    told = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _session(self, link: Link) -> str:
        """Join the master and serve it until told to leave. Returns the master's reason."""
        name = f"{self.offer.host}-{secrets.token_hex(4)}"
        plugin = self._plugin = NodePlugin(link, self.scratch, self.runners, self.say)
        worker = _QuietWorker(
            link.address,
            name=name,
            security=link.security,
            host="127.0.0.1",
            # Nothing connects to this address. It is random because the scheduler tells workers
            # apart by their address.
            contact_address="tls://127.{}.{}.{}:1".format(*secrets.token_bytes(3)),
            nthreads=self.offer.cpus,
            resources={"CPU": self.offer.cpus, "GPU": len(self.offer.gpu_ids) * wire.GPU_UNITS},
            memory_limit=0,
            local_directory=str(self.scratch.root),
            plugins=(plugin,),
            heartbeat_interval="5s",
        )
        try:
            async with asyncio.timeout(3 * _CONNECT_SECONDS):
                await worker
                timeout = await link.call(wire.Hello(name, self.offer))
            self.say(f"joined {link.address} with {self.offer}")
            while True:
                # The master's own node has no timeout. If their shared process was suspended, as by
                # Ctrl-Z, the master has not been lost.
                async with asyncio.timeout(None if self.patience is None else timeout):
                    orders = await link.call(wire.Beat(name))
                plugin.revoke(orders.revoked)
                if orders.save:
                    plugin.ask_to_save()
                if orders.leave:
                    return orders.leave
                if orders.unknown:
                    raise ConnectionError("it had given this node up")
        except asyncio.CancelledError:
            await plugin.end_trials()
            with contextlib.suppress(OSError, MasterError):  # the master notices the loss anyway
                await asyncio.wait_for(link.call(wire.Goodbye(name)), _FAREWELL_SECONDS)
            raise
        except RuntimeError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            raise error.__cause__ from None  # Dask wraps what stops a worker from starting
        finally:
            # A signal must not cut this short. If the event loop ends while a Dask worker is half
            # closed, that worker's other tasks wait for its end for ever, and so does the process.
            closing = asyncio.create_task(_close(worker, plugin))
            try:
                await asyncio.shield(closing)
            finally:
                await closing


async def _close(worker: Worker, plugin: NodePlugin) -> None:
    await plugin.teardown()
    worker.batched_stream.abort()  # a graceful close would hang on a broken connection
    await worker.close(timeout=_FAREWELL_SECONDS, executor_wait=False)


async def greet_any(addresses: list[str], join: JoinFile) -> Link:
    """A link to the first of `addresses` whose master has our credentials and versions.

    Raises `InputError` if credentials or versions differ, and `OSError` if no master answers.
    """
    refusal = None
    for address in addresses:
        try:
            return await _greet(address, join)
        except InputError as error:
            refusal = refusal or error
        except OSError:
            continue
    hint = "if it has moved, copy join.json again"
    raise refusal or OSError(f"nothing answers at {' or '.join(addresses)}; {hint}")


async def _greet(address: str, join: JoinFile) -> Link:
    try:
        link = Link(address, join)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"the join file's credentials are damaged ({error}); copy it again"
        ) from None
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await link.check_reachable()
            theirs = await link.ask(wire.GREETING)
    except BaseException as error:
        link.close()
        if isinstance(error, ssl.SSLCertVerificationError):
            raise InputError(
                f"the master at {address} has other credentials than this join file; "
                "copy join.json from its run folder again"
            ) from None
        raise
    if theirs != versions():
        link.close()
        differences = [
            f"{name} {theirs.get(name) if theirs else 'none'} there, {ours} here"
            for name, ours in versions().items()
            if not theirs or theirs.get(name) != ours
        ]
        raise InputError(
            f"the master at {address} has an incompatible version ({'; '.join(differences)}); "
            "install the same versions on both"
        )
    return link
