"""How dasktrain sets Dask up, and calls the master through a scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import pickle
import sys
from collections.abc import Iterator
from typing import Any, Protocol, cast

import dask
import distributed
from distributed.comm import Comm, connect
from distributed.security import Security

from dasktrain import __version__
from dasktrain.protocol.join_file import JoinFile, split_address
from dasktrain.protocol.node_messages import OWN_PLUGIN, Call, Reply

_OWN_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 0,  # the master retries a lost trial, not Dask
    "distributed.scheduler.worker-ttl": None,  # the master applies node_timeout instead
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.lifetime.duration": None,
    "distributed.diagnostics.nvml": False,
    "distributed.diagnostics.computations.nframes": 0,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.comm.compression": False,
    "distributed.comm.timeouts.tcp": "1h",  # node_timeout decides, and may be long
    "distributed.comm.timeouts.connect": "300s",
}


class MasterError(Exception):
    """The master could not do what a call asked."""


class MasterGone(ConnectionError):
    """The external Dask scheduler is reachable, but the run's master has disconnected from it."""


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Raise an `OSError` for a connection that drops just before TLS begins. Tornado does not."""
    try:
        yield
    except ValueError as error:
        if "IOStream is not idle" not in str(error):
            raise
        raise ConnectionResetError("its connection closed") from None


def use_own_settings() -> None:
    """Configure Dask globally. Only for dasktrain's own scheduler and worker processes."""
    dask.config.set(_OWN_SETTINGS)


def versions() -> dict[str, str]:
    """The package versions that have to be the same on the master and on every node."""
    return {"dasktrain": __version__, "distributed": distributed.__version__}


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def security(join: JoinFile) -> Security:
    roles = {
        f"tls_{role}_{part}": value
        for role in ("client", "scheduler", "worker")
        for part, value in (("cert", join.certificate), ("key", join.key))
    }
    return Security(require_encryption=True, tls_ca_file=join.certificate, **roles)


def route_dask_logs(handler: logging.Handler) -> None:
    """Send Dask's own warnings to `handler`, instead of the user's terminal."""
    for name in ("distributed", "distributed.client", "tornado", "bokeh"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.WARNING)


class Caller(Protocol):
    """What answers a node's calls: a `Link`, or the run folder itself under `dasktrain rerun`."""

    async def call(self, message: Call[Reply]) -> Reply: ...


class Link:
    """A pool of connections to one master. A failed or cancelled call closes its connection."""

    def __init__(
        self, address: str, arguments: dict[str, Any], plugin_name: str = OWN_PLUGIN
    ) -> None:
        """`arguments` are those of Dask's `connect`, which hold the TLS settings."""
        self.address = address
        self._arguments = arguments
        self._handler = f"{plugin_name}_call"
        self._open: set[Comm] = set()
        self._idle: list[Comm] = []

    @classmethod
    def with_credentials(cls, address: str, join: JoinFile) -> Link:
        return cls(address, security(join).get_connection_args("worker"))

    async def check_reachable(self) -> None:
        """Test that a TLS connection can be opened.

        The test fails at once and with the cause, whereas Dask would retry until its timeout.
        """
        context = self._arguments["ssl_context"]
        _, writer = await asyncio.open_connection(*split_address(self.address), ssl=context)
        writer.transport.abort()

    async def ask(self, handler: str, **arguments: Any) -> Any:
        """Call the scheduler handler of this name, and return its answer."""
        if self._idle:
            comm = self._idle.pop()
        else:
            with connecting():
                comm = await connect(self.address, **self._arguments)
            self._open.add(comm)
        try:
            await comm.write({"op": handler, "reply": True, **arguments})
            answer = await comm.read()
        except BaseException:
            self._open.discard(comm)
            comm.abort()
            raise
        self._idle.append(comm)
        if isinstance(answer, dict) and answer.get("status") == "uncaught-error":
            raise MasterError(answer["exception_text"])
        return answer

    async def call(self, message: Call[Reply]) -> Reply:
        answer = await self.ask(self._handler, message=pickle.dumps(message))
        if answer is None:
            raise MasterGone("the master has left the scheduler")
        return cast("Reply", pickle.loads(answer))

    def close(self) -> None:
        for comm in self._open:
            comm.abort()
        self._open.clear()
        self._idle.clear()
