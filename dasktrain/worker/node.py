"""A node's main loop: find the master, serve it, and wait for it to return if it goes away."""

from __future__ import annotations

import asyncio
import secrets
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dasktrain.errors import InputError, RunFailed
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.link import Link, MasterError, security, versions
from dasktrain.protocol.node_messages import GPU_UNITS, GREETING, OWN_PLUGIN
from dasktrain.worker.service import FAREWELL_SECONDS, NodeContext, NodeService, OwnWorker

_RETRY_SECONDS = 0.5
_MAX_REFUSALS = 6
_CONNECT_SECONDS = 10


@dataclass(kw_only=True)
class Node:
    node_context: NodeContext
    read_join: Callable[[], JoinFile]
    patience: float
    """Seconds to wait for an absent master. The master's own node waits for ever."""
    address: str | None = None
    """The master's address, to use instead of those in the join file."""
    rejoins: bool = True
    """Whether to wait for a lost master to return. False behind a tunnel that the master opened."""
    _service: NodeService | None = field(default=None, init=False)

    async def let_trials_save(self) -> None:
        """Let running trials save a checkpoint. Call this before cancelling `serve`."""
        if self._service:
            await self._service.slots.let_trials_save()

    async def serve(self) -> None:
        """Run trials for the master, until the run ends or no longer needs this node."""
        served, say = False, self.node_context.say
        while found := await self._find_master(served):
            served = True
            try:
                say(await self._session(*found))
                return
            except (OSError, MasterError) as error:
                cause = "it does not answer" if isinstance(error, TimeoutError) else error
                loss = f"lost the master ({cause}); its trials here were ended"
                if not self.rejoins:
                    raise RunFailed(loss) from None
                say(loss)
        say("the run has ended")

    async def _find_master(self, served: bool) -> tuple[str, JoinFile] | None:
        """The master's address and credentials, or `None` if the run has ended."""
        deadline, told, refusals = time.monotonic() + self.patience, False, 0
        while True:
            try:
                join = self.read_join()
                # A worker that was started by hand and has not served yet keeps waiting, since the
                # ended run may be about to be resumed.
                if join.ended and (served or self.node_context.offer.job):
                    return None
                known = [join.address, *join.other_addresses]
                return await _greet_any([self.address] if self.address else known, join), join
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
                    raise RunFailed(f"no master after {self.patience:g} s: {why}") from None
                if not told:
                    self.node_context.say(
                        f"waiting up to {self.patience:g} s for the master: {why}"
                    )
                    told = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _session(self, address: str, join: JoinFile) -> str:
        """Run a Dask worker, which the master's plugin turns into a node. Returns why it left."""
        offer = self.node_context.offer
        worker = OwnWorker(
            address,
            name=f"{offer.host}-{secrets.token_hex(4)}",
            security=security(join),
            host="127.0.0.1",
            # Nothing connects to the contact address, but the scheduler identifies workers by it,
            # so each worker draws a random one.
            contact_address="tls://127.{}.{}.{}:1".format(*secrets.token_bytes(3)),
            nthreads=offer.cpus,
            resources={"CPU": offer.cpus, "GPU": len(offer.gpu_ids) * GPU_UNITS},
            memory_limit=0,
            local_directory=str(self.node_context.scratch.root),
            heartbeat_interval="5s",
        )
        worker.node_context = self.node_context
        try:
            async with asyncio.timeout(3 * _CONNECT_SECONDS):
                await worker
            service = self._service = _service_of(worker)
            if service is None:
                problem = getattr(worker.plugins.get(OWN_PLUGIN), "problem", None)
                if problem:
                    raise RunFailed(f"the master's plugin cannot start here: {problem}")
            else:
                await asyncio.wait([service.serving])
                if not service.serving.cancelled():
                    return service.serving.result()
            raise ConnectionError("its scheduler has hung up")
        except RuntimeError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            raise error.__cause__ from None  # Dask wraps what stops a worker from starting
        finally:
            # Shield the closing from signals: if the event loop ends while a Dask worker is half
            # closed, that worker's other tasks wait for ever, and the process hangs.
            closing = asyncio.create_task(_close(worker, _service_of(worker) or self._service))
            try:
                await asyncio.shield(closing)
            finally:
                await closing


def _service_of(worker: OwnWorker) -> NodeService | None:
    return getattr(worker.plugins.get(OWN_PLUGIN), "service", None)


async def _close(worker: OwnWorker, service: NodeService | None) -> None:
    if service:
        await service.close()
    worker.batched_stream.abort()  # a graceful close would hang on a broken connection
    await worker.close(timeout=FAREWELL_SECONDS, executor_wait=False)


async def _greet_any(addresses: list[str], join: JoinFile) -> str:
    """The first of `addresses` whose master has our credentials and versions.

    Raises `InputError` if credentials or versions differ, and `OSError` if no master answers.
    """
    refusal = None
    for address in addresses:
        try:
            await _greet(address, join)
            return address
        except InputError as error:
            refusal = refusal or error
        except OSError:
            continue
    hint = "if it has moved, copy join.json again"
    raise refusal or OSError(f"nothing answers at {' or '.join(addresses)}; {hint}")


async def _greet(address: str, join: JoinFile) -> None:
    try:
        link = Link.with_credentials(address, join)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"the join file's credentials are damaged ({error}); copy it again"
        ) from None
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await link.check_reachable()
            theirs = await link.ask(GREETING)
    except ssl.SSLCertVerificationError:
        raise InputError(
            f"the master at {address} has other credentials than this join file; "
            "copy join.json from its run folder again"
        ) from None
    finally:
        link.close()
    if theirs != versions():
        differences = [
            f"{name} {theirs.get(name) if theirs else 'none'} there, {ours} here"
            for name, ours in versions().items()
            if not theirs or theirs.get(name) != ours
        ]
        raise InputError(
            f"the master at {address} has an incompatible version ({'; '.join(differences)}); "
            "install the same versions on both"
        )
