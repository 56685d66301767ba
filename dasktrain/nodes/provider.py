"""Providers, which bring a step its nodes and decide whether it should wait for them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from dasktrain.core.slots import NodeState, ResourceRequest
from dasktrain.core.state.events import Event
from dasktrain.core.state.run_state import RunState
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.protocol.node_messages import Offer
from dasktrain.store.layout import RunFolder

Result = TypeVar("Result")


class RunAccess(Protocol):
    """What the master lets a provider do with the run."""

    folder: RunFolder
    run: RunState
    """The run's state. A provider must not change it, except through `record`."""
    failure: asyncio.Future[BaseException]
    """A future whose result is the exception that ends the master, once there is one."""

    def say(self, text: str) -> None:
        """Show `text` to the user, and write it to the master's log."""

    def log(self, text: str) -> None:
        """Write to the master's log alone."""

    def record(self, event: Event) -> None:
        """Add an event to the run's journal."""

    def after_sync(self, work: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Do `work` in a thread, once all events so far are safe on disk."""


@dataclass(frozen=True)
class Need:
    """The slots that a running step could use."""

    step: str
    position: int
    """The step's position in the pipeline. An earlier step is served first."""
    request: ResourceRequest
    slots: float
    """How many trials could run at once. Infinite if only a budget or a target ends the search."""

    def slots_on(self, node: NodeState) -> int:
        return self.request.slots_on(node.offer) if node.serves(self.step) else 0


class Provider:
    """The provider for nodes that the user starts, and the base of those that start their own."""

    def __init__(self, nodes: Membership, own: Offer | None, *, is_fixed: bool = False) -> None:
        self._nodes, self._own = nodes, own
        self.is_fixed = is_fixed
        """Whether the master's own node is the only one that there will ever be, as under `run`."""

    def expected(self) -> list[Offer]:
        """The resources of each kind of node that the run will get, even if none has joined yet."""
        return [self._own] if self._own else []

    def lack(self, request: ResourceRequest) -> str | None:
        """What the nodes offer, if there are some and none of them is right for `request`."""
        offers = [*(node.offer for node in self._nodes), *self.expected()]
        if not offers or self._nodes.are_joining or any(map(request.slots_on, offers)):
            return None
        kinds = {self._describe(request, offer): offer.label for offer in reversed(offers)}
        lines = sorted(f"  {example}: {kind}" for kind, example in kinds.items())
        return "\n".join([f"no node has {request}. One node of each kind:", *lines])

    def _describe(self, request: ResourceRequest, offer: Offer) -> str:
        return request.describe(offer)

    def may_get_a_node(self, request: ResourceRequest) -> bool:
        """Whether a node that is right for `request` may yet join."""
        return not self.is_fixed

    def set_hosts(self, hosts: Sequence[str]) -> list[str]:
        """Add and drain ssh hosts to match `hosts`. Returns a line on each that this affects."""
        raise NotImplementedError

    def want(self, need: Need) -> str | None:
        """Ask for nodes. Each running step calls this a few times a second, until `release`.

        Returns what the step waits for, if no node can serve it. Raises `RunFailed` if waiting
        cannot help.
        """
        fitting = [node for node in self._nodes if need.request.slots_on(node.offer)]
        if fitting and all(need.step in node.unfit for node in fitting):
            if self.is_fixed:
                raise RunFailed(f"this machine cannot run it: {fitting[0].unfit[need.step]}")
            return "no node that has joined can do this step; waiting for one that can"
        if (nodes := need.request.nodes) > 1:
            able = sum(need.step not in node.unfit for node in fitting)
            shortage = f"waiting for {nodes} nodes with {need.request}; {able} can take part so far"
            return shortage if able < nodes else None
        if fitting or (self._own and need.request.slots_on(self._own)):
            return None
        return f"waiting for a node with {need.request}"

    def want_any(self) -> None:
        """Ask for any node, for a step that needs to see one before it can resolve `gpus: auto`."""

    def release(self, step: str) -> None:
        """Withdraw a step's request for nodes."""

    async def run(self) -> None:
        """Do the provider's background work, for as long as the master runs."""

    async def close(self) -> None:
        """Release the provider's nodes, once the run has ended or been interrupted."""
