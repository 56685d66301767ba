"""Finding someone else's Dask scheduler and connecting to it, or saying why that fails."""

from __future__ import annotations

import asyncio
import contextlib
import json
import pickle
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask
from dask.utils import parse_timedelta
from distributed import Client
from distributed.comm import connect, parse_address
from distributed.comm.core import FatalCommClosedError
from distributed.comm.registry import get_backend
from distributed.security import Security
from distributed.versions import VersionMismatchWarning

from dasktrain.errors import InputError

_TRY_SECONDS = 2.0
_MOST_SECONDS_A_TRY = 30.0
_TLS_HINT = "Dask's settings under distributed.comm.tls must name a CA file and the client's keys"


@dataclass(frozen=True)
class ForeignScheduler:
    where: str
    """Its address, or the absolute path of its scheduler file."""
    security: bytes | None = field(default=None, repr=False)
    """The pickled TLS settings of the user's client. Without them, Dask's configuration counts."""

    async def check(self, say: Callable[[str], object]) -> None:
        """Raises `InputError` unless the scheduler answers within Dask's timeout for connecting."""
        patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        await (await self.connect(patience, say)).close()

    async def connect(self, patience: float, say: Callable[[str], object]) -> Client:
        """Raises `InputError` with the cause, once waiting cannot help or has lasted too long."""
        deadline, seconds, has_said = time.monotonic() + patience, _TRY_SECONDS, False
        while True:
            began = time.monotonic()
            try:
                return await self._try(self._address(), seconds)
            except FatalCommClosedError as error:
                raise self._refusal(f"{_cause(error)}; {_TLS_HINT}") from None
            except OSError as error:
                why = _cause(error)
                if isinstance(error.__cause__ or error, TimeoutError):  # it may only be busy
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
        """A file is read for each try, since a scheduler that restarts writes it anew."""
        if not self.where.startswith("/"):
            return self.where
        text = Path(self.where).read_text(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(json.loads(text)["address"])
        raise OSError("that file names no address; `dask scheduler --scheduler-file` writes one")

    async def _try(self, address: str, seconds: float) -> Client:
        security = pickle.loads(self.security) if self.security else None
        # A client that fails to start logs more than it tells, so a bare connection goes first.
        arguments = (security or Security()).get_connection_args("client")
        if security or not dask.config.get("distributed.client.security-loader"):
            await _knock(address, seconds, arguments)
        # Dask's table of versions is about packages that no trial takes from the master.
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
        for topic in ("print", "warn"):  # of other people's tasks
            client.unsubscribe_topic(topic)
        return client


async def _knock(address: str, seconds: float, arguments: dict[str, Any]) -> None:
    """Dask's `connect` tries until its time is up, and may then name only that as the cause."""
    try:
        (await connect(address, timeout=seconds, **arguments)).abort()
    except OSError:
        scheme, place = parse_address(address)
        once = get_backend(scheme).get_connector().connect(place, **arguments)
        (await asyncio.wait_for(once, seconds)).abort()
        raise


def _cause(error: BaseException) -> str:
    """Dask wraps what went wrong in several layers that say less."""
    if "handshake" in str(error):
        return "what answers there is no Dask scheduler, or expects another of tcp:// and tls://"
    while deeper := error.__cause__ or getattr(error, "real_error", None):
        error = deeper
    if isinstance(error, TimeoutError | asyncio.CancelledError):
        return "nothing answers in time"
    return getattr(error, "strerror", None) or str(error) or repr(error)
