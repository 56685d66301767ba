"""One stretch in which a worker is a node: from its hello until it leaves, or loses the master."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from dasktrain.protocol import wire
from dasktrain.protocol.link import Link, MasterError
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.slots import Slots

_HELLO_SECONDS = 30
FAREWELL_SECONDS = 2


@dataclass(frozen=True)
class Equipment:
    """What a node has, whichever master it serves."""

    offer: wire.Offer
    scratch: Scratch
    runners: Runners
    say: Callable[[str], object]
    is_in_the_master: bool = False


class Session:
    def __init__(
        self, link: Link, equipment: Equipment, address: str, others_wait: Callable[[], bool]
    ) -> None:
        """`address` is the Dask worker's."""
        self.slots = Slots(link, equipment.scratch, equipment.runners, equipment.say, others_wait)
        self._link, self._equipment, self._address = link, equipment, address
        self._others_wait = others_wait
        self._name = f"{equipment.offer.host}-{secrets.token_hex(4)}"
        self._closing: asyncio.Task[None] | None = None

    async def run(self) -> str:
        """Join the master and serve it until told to leave. Returns the master's reason.

        Raises `OSError` or `MasterError` if the master is lost.
        """
        link, equipment = self._link, self._equipment
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                timeout = await link.call(wire.Hello(self._name, equipment.offer, self._address))
            equipment.say(f"joined {link.address} with {equipment.offer}")
            while True:
                # The master's own node has no timeout. If their shared process was suspended, as by
                # Ctrl-Z, the master has not been lost.
                async with asyncio.timeout(None if equipment.is_in_the_master else timeout):
                    orders = await link.call(wire.Beat(self._name, self._others_wait()))
                self.slots.revoke(orders.revoked)
                if orders.save:
                    self.slots.ask_to_save()
                if orders.leave:
                    return orders.leave
                if orders.unknown:
                    raise ConnectionError("it had given this node up")
        except asyncio.CancelledError:
            await self.slots.end_trials()
            with contextlib.suppress(OSError, MasterError):  # the master notices the loss anyway
                await asyncio.wait_for(link.call(wire.Goodbye(self._name)), FAREWELL_SECONDS)
            raise

    async def close(self) -> None:
        """End all that the session has started. Cancelling this does not cut that short."""
        self._closing = self._closing or asyncio.create_task(self.slots.close())
        await asyncio.shield(self._closing)
        self._link.close()
