"""The master as go-between for the nodes of one trial, which know nothing of each other."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dasktrain.core.slots import Lease
from dasktrain.protocol import wire


@dataclass
class _Meeting:
    values: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """The value that each node has contributed, by topic."""
    complete: dict[str, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))
    halted: asyncio.Event = field(default_factory=asyncio.Event)


class Rendezvous:
    """Passes values and halts between the nodes of one trial, which do not know each other."""

    def __init__(self, lease_of: Callable[[str], Lease | None]) -> None:
        self._lease_of = lease_of
        self._rendezvous: dict[str, _Meeting] = defaultdict(_Meeting)

    async def answer(self, call: wire.Gather | wire.Halt | wire.AwaitHalt) -> Any:
        if (lease := self._lease_of(call.token)) is None:
            return None
        meeting, nodes = self._rendezvous[call.token], len(lease.gang.slots)
        if isinstance(call, wire.Halt):
            meeting.halted.set()
        elif isinstance(call, wire.AwaitHalt):
            await meeting.halted.wait()
        else:
            values = meeting.values[call.topic]
            values[call.node_rank] = call.value
            if len(values) == nodes:
                meeting.complete[call.topic].set()
            await meeting.complete[call.topic].wait()
            if self._lease_of(call.token):
                return tuple(values[rank] for rank in range(nodes))
        return None

    def close(self, token: str) -> None:
        """Release the nodes that still wait, once their lease has ended."""
        if meeting := self._rendezvous.pop(token, None):
            for event in (meeting.halted, *meeting.complete.values()):
                event.set()
