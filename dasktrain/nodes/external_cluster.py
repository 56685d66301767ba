"""Running on an external Dask cluster (`--scheduler`), of which only the scheduler is reachable."""

from __future__ import annotations

import asyncio
import contextlib
import json
import pickle
import secrets
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm import Comm, connect, parse_address
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import get_backend
from distributed.core import send_recv
from distributed.security import Security
from distributed.versions import VersionMismatchWarning

from dasktrain.errors import InputError, RunFailed
from dasktrain.nodes.cluster import Cluster, pickled_plugin
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.network import Answer, Network
from dasktrain.nodes.shipped import Shipped
from dasktrain.nodes.shipped.proxy import CHANNELS, TICK_SECONDS, Proxy, channel_for
from dasktrain.protocol.node_messages import OWN_PLUGIN, Call, Hello

_RECONNECT_SECONDS = 600
_LEAVE_SECONDS = 15
_CLOSE_SECONDS = 2
_TRY_SECONDS = 2.0
_MOST_SECONDS_A_TRY = 30.0
_TLS_HINT = "Dask's settings under distributed.comm.tls must name a CA file and the client's keys"


class ExternalCluster(Cluster):
    """A Dask cluster that the user has started, whose nodes are reached through a `Proxy`.

    Each connection to the scheduler installs the plugins and handlers under a new name.
    """

    def __init__(
        self,
        network: Network,
        scheduler: ExternalScheduler,
        nodes: Membership,
        answer: Answer,
        say: Callable[[str], None],
    ) -> None:
        self.network = network
        self._scheduler, self._nodes, self._answer = scheduler, nodes, answer
        self._in_main_thread = asyncio.get_running_loop().call_soon_threadsafe
        self._say: Callable[[str], object] = lambda text: self._in_main_thread(say, text)
        self._comms: list[Comm] = []
        self._workers: set[str] = set()
        self._silent_ticks = 0
        self._serving: asyncio.Task[None] | None = None

    @property
    def _address(self) -> str:
        assert self.client.scheduler is not None
        return str(self.client.scheduler.address)

    def is_connected(self, worker: str) -> bool:
        return worker in self._workers

    async def drop(self, worker: str) -> None:
        """Do nothing: an external worker stays connected, and rejoins after its next heartbeat."""

    async def watch(self) -> None:
        await self.network.run(self._watch())

    async def _watch(self) -> None:
        # Serving outlasts `watch`, so that nodes can still be told that the run has ended.
        self._serving = asyncio.create_task(self._serve_and_reconnect())
        await asyncio.shield(self._serving)

    async def aclose(self) -> None:
        """Remove the run's plugins from the cluster, and disconnect."""
        await self.network.run(self._disconnect())

    async def _disconnect(self) -> None:
        if self._serving:
            self._serving.cancel()
            await asyncio.gather(self._serving, return_exceptions=True)  # `watch` raises them

    async def _serve_and_reconnect(self) -> None:
        while True:
            try:
                self.client = await self._scheduler.connect(_RECONNECT_SECONDS, self._say)
            except InputError as error:
                raise RunFailed(f"{error}. Nothing is lost: the same command continues") from None
            loss = {}
            try:
                self._in_main_thread(self._nodes.unusable.clear)
                await self._serve()
            except OSError as error:
                cause = "it has fallen silent" if isinstance(error, TimeoutError) else "it hung up"
                self._say(f"lost the Dask scheduler ({cause}); trials resume once it is back")
                loss = {"": ("the Dask scheduler", f"lost, as {cause}; the master waits for it")}
            finally:
                self._workers.clear()
                self._in_main_thread(self._nodes.unusable.clear)
                self._in_main_thread(self._nodes.unusable.update, loss)
                while self._comms:
                    self._comms.pop().abort()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)
            await asyncio.sleep(TICK_SECONDS)

    async def _serve(self) -> None:
        """Put the plugins into the cluster, and serve the nodes until the scheduler is lost."""
        name = self.plugin_name = f"{OWN_PLUGIN}_{secrets.token_hex(6)}"
        try:
            async with asyncio.timeout(max(self._nodes.timeout, _LEAVE_SECONDS)):
                await self._install(name)
            self._say(f"working on the Dask cluster at {self._address}")
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tick())
                for comm in self._comms:
                    tasks.create_task(self._read(comm, tasks))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        except asyncio.CancelledError:
            with contextlib.suppress(OSError):  # the proxy then cleans up by itself
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await getattr(self.client.scheduler, f"{name}_leave")()
            raise

    async def _install(self, name: str) -> None:
        for _ in range(CHANNELS):
            self._comms.append(await connect(self._address, **self.client.connection_args))
        proxy = Shipped(Proxy, name, pickled_plugin(name), self._nodes.timeout)
        try:
            await send_recv(
                self._comms[0],
                op="register_scheduler_plugin",
                plugin=pickle.dumps(proxy),
                name=name,
                idempotent=False,
            )
        except OSError:
            raise
        except Exception as error:  # whatever the scheduler has raised
            raise RunFailed(f"the Dask scheduler refuses dasktrain's plugin: {error}") from None
        for number, comm in enumerate(self._comms):
            await comm.write({"op": f"{name}_channel", "channel": number})

    async def _tick(self) -> None:
        stream, self._silent_ticks = self.client.scheduler_comm, 0
        while self._silent_ticks * TICK_SECONDS < self._nodes.timeout:
            # Dask's client would reconnect by itself, but have lost its futures.
            if self.client.scheduler_comm is not stream or self.client.status != "running":
                raise ConnectionError
            self._silent_ticks += 1
            await self._comms[0].write(("tick",))
            await asyncio.sleep(TICK_SECONDS)
        raise TimeoutError

    async def _read(self, comm: Comm, tasks: asyncio.TaskGroup) -> None:
        while True:
            received = await comm.read()
            self._silent_ticks = 0
            match received:
                case ("call", number, message):
                    call = pickle.loads(message)
                    if isinstance(call, Hello):
                        self._workers.add(call.worker)
                    tasks.create_task(self._reply(number, call))
                case ("joining", worker):
                    self._in_main_thread(self._nodes.expect, worker, self._nodes.timeout)
                case ("refusal", worker, host, why):
                    who = f"the Dask worker {worker}" + (f" on {host}" if host else "")
                    self._in_main_thread(self._nodes.note_unusable, worker, who, why)
                case ("gone", worker, is_retired):
                    if not is_retired:  # a retired worker still saves its trials, and then leaves
                        self._workers.discard(worker)
                    self._in_main_thread(self._nodes.forget, worker)

    async def _reply(self, number: int, call: Call[object]) -> None:
        answer = pickle.dumps(await self._answer(call))
        await self._comms[channel_for(answer)].write(("answer", number, answer))


@dataclass(frozen=True)
class ExternalScheduler:
    """Finds and connects to the user's Dask scheduler, or explains why that fails."""

    where: str
    """The scheduler's address, or the absolute path of its scheduler file."""
    security: bytes | None = field(default=None, repr=False)
    """The pickled TLS settings of the user's client, or `None` to use Dask's configuration."""

    async def check(self, say: Callable[[str], object]) -> None:
        """Raises `InputError` unless the scheduler answers within Dask's timeout for connecting."""
        patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        await (await self.connect(patience, say)).close()

    async def connect(self, patience: float, say: Callable[[str], object]) -> Client:
        """Connect a client, retrying for `patience` seconds. Raises `InputError` on failure."""
        deadline, seconds, has_said = time.monotonic() + patience, _TRY_SECONDS, False
        while True:
            began = time.monotonic()
            try:
                return await self._try(self._address(), seconds)
            except FatalCommClosedError as error:
                raise self._refusal(f"{_cause(error)}; {_TLS_HINT}") from None
            except OSError as error:
                why = _cause(error)
                if isinstance(error.__cause__ or error, TimeoutError):  # the scheduler may be busy
                    seconds = min(2 * seconds, _MOST_SECONDS_A_TRY)
            except (TypeError, ValueError, RuntimeError, ImportError) as error:
                lacks_tls = isinstance(error, TypeError) and "ssl_context" in str(error)
                raise self._refusal(_TLS_HINT if lacks_tls else str(error)) from None
            if time.monotonic() > deadline:
                raise self._refusal(why)
            if not has_said:
                has_said = True
                say(f"waiting up to {patience:g} s for the Dask scheduler at {self.where}: {why}")
            await asyncio.sleep(max(0, began + _TRY_SECONDS / 4 - time.monotonic()))

    def _refusal(self, why: str) -> InputError:
        return InputError(f"cannot reach the Dask scheduler at {self.where}: {why}")

    def _address(self) -> str:
        """The scheduler's address. A scheduler file is reread, since a restart rewrites it."""
        if not self.where.startswith("/"):
            return self.where
        text = Path(self.where).read_text(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(json.loads(text)["address"])
        raise OSError("that file names no address; `dask scheduler --scheduler-file` writes one")

    async def _try(self, address: str, seconds: float) -> Client:
        security = pickle.loads(self.security) if self.security else None
        # Probe first: a client that fails to start floods the log, and raises a vague error.
        arguments = (security or Security()).get_connection_args("client")
        if security or not dask.config.get("distributed.client.security-loader"):
            await _probe(address, seconds, arguments)
        # Dask's version warning does not matter, as trials use none of the master's packages.
        warnings.simplefilter("ignore", VersionMismatchWarning)
        client = Client(
            address,
            security=security,
            asynchronous=True,
            set_as_default=False,
            name="dasktrain",
            timeout=_MOST_SECONDS_A_TRY,
        )
        await client
        for topic in ("print", "warn"):  # the output of other users' tasks
            client.unsubscribe_topic(topic)
        return client


async def _probe(address: str, seconds: float, arguments: dict[str, Any]) -> None:
    """Open and close a connection, and raise the real cause of a failure.

    Dask's `connect` retries until its timeout, and may then report only the timeout.
    """
    try:
        (await connect(address, timeout=seconds, **arguments)).abort()
    except OSError:
        scheme, place = parse_address(address)
        once = get_backend(scheme).get_connector().connect(place, **arguments)
        (await asyncio.wait_for(once, seconds)).abort()
        raise


def _cause(error: BaseException) -> str:
    """The innermost cause of a connection error, which Dask wraps in vaguer ones."""
    if "handshake" in str(error):
        return "what answers there is no Dask scheduler, or expects another of tcp:// and tls://"
    while deeper := error.__cause__ or getattr(error, "real_error", None):
        error = deeper
    if isinstance(error, TimeoutError | asyncio.CancelledError):
        return "nothing answers in time"
    return getattr(error, "strerror", None) or str(error) or repr(error)
