"""Collects the files that attempts send. They reach a trial's folder once an event names them."""

from __future__ import annotations

import asyncio
import secrets
from pathlib import Path

from dasktrain.master.ledger import Ledger
from dasktrain.protocol import wire
from dasktrain.protocol.trial_files import inside
from dasktrain.store.deliveries import Delivery


class Inbox:
    """The deliveries that are under way, by the token of the attempt that sends them."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._deliveries: dict[str, Delivery] = {}
        self._being_written: set[str] = set()

    async def take(self, update: wire.Update, target: Path, *, is_last: bool) -> None:
        """Store an update's pieces. With `is_last`, check the whole against its listing, and sync.

        Raises `ValueError` if the files are not as they were announced.
        """
        token = update.token
        if token not in self._deliveries:
            self._deliveries[token] = Delivery(self._ledger.folder, secrets.token_hex(8))
        delivery = self._deliveries[token]

        def store() -> None:
            delivery.add(update.pieces)
            if is_last:
                sizes = {name: file.size for name, file in (update.listing or {}).items()}
                delivery.set_times_and_modes(update.listing or {})
                delivery.seal(sizes, target)

        self._being_written.add(delivery.name)
        try:
            await asyncio.to_thread(store)
        finally:
            self._being_written.discard(delivery.name)
            if token not in self._deliveries:  # `discard` was called during the write
                self._ledger.after_sync(delivery.discard)

    async def place_weights(self, token: str, weights: str, target: Path) -> None:
        """Move the weights ahead of the trial's end, so that no record names a missing model."""
        inside(target, weights)  # raises `ValueError` for a path that leaves the folder
        work = self._deliveries[token].place_early
        await asyncio.wrap_future(self._ledger.after_sync(work, weights, target))

    def hand_over(self, token: str) -> str:
        """The name of a complete delivery, for the event that the caller is about to record."""
        return self._deliveries.pop(token).name

    def discard(self, token: str) -> None:
        """The attempt is over, so what it has sent since its last checkpoint will never count."""
        delivery = self._deliveries.pop(token, None)
        if delivery and delivery.name not in self._being_written:
            self._ledger.after_sync(delivery.discard)
