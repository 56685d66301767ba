"""The nodes that have joined, and whether they are still there."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dasktrain.core.slots import NodeState
from dasktrain.nodes.cluster import Cluster
from dasktrain.protocol.node_messages import Beat, Hello, Instructions, MachineChanged

_WATCH_SECONDS = 0.2


@dataclass(eq=False)
class JoinedNode(NodeState):
    """A node, with the time of its last heartbeat and the instructions for its next one."""

    worker: str = ""
    """The address of the node's Dask worker."""
    last_heard: float = field(default_factory=time.monotonic)
    leave: str | None = None
    save: bool = False
    revoked: list[str] = field(default_factory=list)
    has_instructions: asyncio.Event = field(default_factory=asyncio.Event)

    def dismiss(self, why: str) -> None:
        """Tell the node to leave the run. Its worker exits with status 0."""
        self.leave, self.is_draining = why, True
        self.has_instructions.set()


class Membership:
    def __init__(self, timeout: float, say: Callable[[str], None]) -> None:
        self.on_join: Callable[[JoinedNode], None] = lambda node: None
        self.on_loss: Callable[[JoinedNode, str], None] = lambda node, why: None
        self.on_change: Callable[[], None] = lambda: None
        self.timeout = timeout
        self.unusable: dict[str, tuple[str, str]] = {}
        """By address, the name of each unusable worker, host or scheduler, and what is wrong."""
        self.joining: dict[str, float] = {}
        """The deadline of each worker or host that is about to join, by address."""
        self._nodes: dict[str, JoinedNode] = {}
        self._to_disconnect: list[str] = []
        self._say = say
        self._dismissal_reason: str | None = None

    def __iter__(self) -> Iterator[JoinedNode]:
        """The nodes that have not been told to leave."""
        return iter([node for node in self._nodes.values() if node.leave is None])

    def __getitem__(self, name: str) -> JoinedNode:
        return self._nodes[name]

    @property
    def are_joining(self) -> bool:
        return time.monotonic() < max(self.joining.values(), default=0)

    def expect(self, key: str, seconds: float) -> None:
        self.joining[key] = time.monotonic() + seconds

    def forget(self, key: str) -> None:
        """Stop listing a worker or host as unusable or as about to join."""
        self.unusable.pop(key, None)
        self.joining.pop(key, None)

    def note_unusable(self, key: str, who: str, why: str) -> None:
        self.joining.pop(key, None)
        if self.unusable.get(key) != (entry := (who, f"not used: {why}")):
            self.unusable[key] = entry
            self._say(f"{who} is not used: {why}")

    def hello(self, call: Hello) -> float:
        for earlier in [node for node in self._nodes.values() if node.worker == call.worker]:
            self.remove(earlier.name, "was lost, and is back")
        node = self._nodes[call.node] = JoinedNode(call.node, call.offer, worker=call.worker)
        node.machine = call.machine
        self.joining.pop(call.worker, None)
        if self._dismissal_reason:
            node.dismiss(self._dismissal_reason)
        self._say(f"{call.offer.label} joined with {call.offer}")
        self.on_join(node)
        return self.timeout

    async def beat(self, call: Beat) -> Instructions:
        node = self._nodes.get(call.node)
        if node is not None and node.leave is None:
            node.last_heard, node.others_wait = time.monotonic(), call.others_wait
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(node.has_instructions.wait(), min(self.timeout / 5, 2))
        if node is None or call.node not in self._nodes:
            return Instructions(unknown=True)
        node.has_instructions.clear()
        revoked, node.revoked = tuple(node.revoked), []
        return Instructions(
            revoked,
            node.leave,
            save=node.save,
            ticket=node.ticket,
            leaving_leases=node.leaving_leases,
        )

    def machine_changed(self, call: MachineChanged) -> None:
        if node := self._nodes.get(call.node):
            before, node.machine = node.machine, call.machine
            node.saving_leases = call.saving_leases  # changes with each trial, and is not urgent
            if before != call.machine:
                self.on_change()

    def wake(self, name: str) -> None:
        """Answer a node's heartbeat now, since its instructions have changed."""
        if node := self._nodes.get(name):
            node.has_instructions.set()

    def revoke(self, name: str, slot: str) -> None:
        """Have a node kill what one of its slots runs."""
        if node := self._nodes.get(name):
            node.revoked.append(slot)
            node.has_instructions.set()

    def ask_to_save(self) -> None:
        for node in self._nodes.values():
            node.save = True
            node.has_instructions.set()

    def remove(self, name: str, why: str) -> None:
        if node := self._nodes.pop(name, None):
            self._to_disconnect.append(node.worker)
            node.has_instructions.set()
            if node.leave is None:
                self._say(f"{node.offer.label} {why}")
            self.on_loss(node, f"{node.offer.host} {why}")

    async def watch(self, cluster: Cluster) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(_WATCH_SECONDS)
            now = time.monotonic()
            for node in list(self._nodes.values()):
                # Time in which the master itself was stalled does not count as the node's silence.
                node.last_heard += max(0, now - before - 2 * _WATCH_SECONDS)
                if not cluster.is_connected(node.worker):
                    self.remove(node.name, "was lost: its connection closed")
                elif now - node.last_heard > self.timeout - _WATCH_SECONDS:
                    self.remove(node.name, f"was lost: silent for {self.timeout:g} s")
            while self._to_disconnect:
                await cluster.drop(self._to_disconnect.pop())

    async def dismiss_all(self, why: str, cluster: Cluster) -> None:
        """Tell every node to leave, and wait briefly for them to disconnect.

        A node that missed this instruction would keep waiting for a new master.
        """
        self._dismissal_reason = why
        for node in self._nodes.values():
            node.dismiss(why)
        deadline = time.monotonic() + 3
        own = [node.worker for node in self._nodes.values() if not node.offer.is_shared]
        while any(map(cluster.is_connected, own)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
