"""A step's futures: one for each slot that it can fill."""

from __future__ import annotations

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from dasktrain.core.trial_state import TrialState
from dasktrain.nodes.membership import JoinedNode, Membership
from dasktrain.nodes.scheduler import Cluster
from dasktrain.protocol import wire
from dasktrain.spec.plan import StepPlan

_BACK_OFF_SECONDS = 1.0


@dataclass(eq=False)
class OpenSlot:
    name: str
    node: JoinedNode
    future: asyncio.Task[str | None]
    ready_by: float | None
    """Until its first claim: when to stop counting on it."""
    closing: bool = False
    """It gets no more trials."""
    trial: TrialState | None = None
    token: str | None = None
    turn: asyncio.Future[None] | None = field(default=None, repr=False)
    """Set while it waits for a trial."""

    @property
    def is_late(self) -> bool:
        return self.ready_by is not None and time.monotonic() > self.ready_by

    def wake(self) -> None:
        if self.turn and not self.turn.done():
            self.turn.set_result(None)


class Slots:
    def __init__(
        self,
        plan: StepPlan,
        preload: wire.Preload,
        cluster: Cluster,
        nodes: Membership,
        closed: Callable[[OpenSlot, str | None], None],
    ) -> None:
        self.open: dict[str, OpenSlot] = {}
        self._plan = plan
        self._preload = preload
        self._cluster = cluster
        self._nodes = nodes
        self._closed = closed
        self._not_before: dict[JoinedNode, float] = {}
        self._descs = tuple(dict(work.desc) for work in plan.distinct_code)

    def capacity(self, node: JoinedNode, gpus: float) -> int:
        if self._plan.name in node.unfit:
            return 0
        return node.offer.slots(self._plan.step.resources.cpus, gpus)

    @property
    def serving(self) -> int:
        return sum(not (slot.closing or slot.is_late) for slot in self.open.values())

    def fill(self, demand: int | None, gpus: float) -> None:
        """Open slots up to `demand`, each on the node with most room."""
        now = time.monotonic()
        ready = (node for node in self._nodes if self._not_before.get(node, 0) <= now)
        room = {node: self.capacity(node, gpus) - len(node.slots) for node in ready}
        missing = math.inf if demand is None else demand - self.serving
        while missing > 0 and room and room[node := max(room, key=room.__getitem__)] > 0:
            self._open(node, gpus)
            room[node] -= 1
            missing -= 1

    def _open(self, node: JoinedNode, gpus: float) -> None:
        name, resources = secrets.token_hex(6), self._plan.step.resources
        order = wire.SlotOrder(
            name,
            resources.cpus,
            gpus,
            resources.fresh_process,
            self._preload,
            self._descs,
        )
        future = asyncio.create_task(self._cluster.run_slot(self._plan.name, node.name, order))
        ready_by = time.monotonic() + self._plan.pipeline.node_timeout
        slot = self.open[name] = OpenSlot(name, node, future, ready_by)
        node.slots.add(name)
        future.add_done_callback(lambda _: self._future_ended(slot))

    def _future_ended(self, slot: OpenSlot) -> None:
        future = slot.future
        problem = None if future.cancelled() else future.exception() or future.result()
        self.close(slot, str(problem) if problem else None)

    def close(self, slot: OpenSlot, problem: str | None) -> None:
        if self.open.pop(slot.name, None):
            if not slot.closing:
                self.back_off(slot.node)
            slot.closing = True
            slot.wake()
            slot.future.cancel()
            slot.node.slots.discard(slot.name)
            slot.node.idle_since = time.monotonic()
            self._closed(slot, problem)

    def back_off(self, node: JoinedNode) -> None:
        self._not_before[node] = time.monotonic() + _BACK_OFF_SECONDS

    def revoke(self, slot: OpenSlot) -> None:
        """Have its node kill what it runs."""
        slot.closing = True
        slot.node.revoke(slot.name)
        slot.wake()
