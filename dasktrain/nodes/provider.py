"""Providers, which bring a step its nodes and decide whether it should wait for them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from dasktrain.core.slots import NodeState, ResourceRequest
from dasktrain.core.state.events import Event
from dasktrain.core.state.run_state import RunState
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.protocol import wire
from dasktrain.store.layout import RunFolder

Result = TypeVar("Result")


class RunAccess(Protocol):
    """What the master lets a provider do with the run."""

    folder: RunFolder
    run: RunState
    """The run's state. A provider must not change it, except through `record`."""
    failure: asyncio.Future[BaseException]
    """Gets the exception as its result, once the master cannot go on."""

    def say(self, text: str) -> None:
        """Tell the user, and write it to the master's log."""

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
    """The step's place in the pipeline. An earlier step is served first."""
    shape: ResourceRequest
    slots: float
    """How many trials at once. Infinite for a search that only a budget or a target ends."""

    def slots_on(self, node: NodeState) -> int:
        return self.shape.slots_on(node.offer) if node.serves(self.step) else 0


class Provider:
    """The provider for nodes that the user starts, and the base of those that start their own."""

    is_fixed = False
    """Whether the master's own node is the only one that there will ever be."""

    def __init__(self, nodes: Membership, own: wire.Offer | None) -> None:
        self._nodes = nodes
        self._own = own

    def expected(self) -> list[wire.Offer]:
        """The kinds of node that are known to come, whether or not one has joined yet."""
        return [self._own] if self._own else []

    def want(self, need: Need) -> str | None:
        """Called a few times a second for each running step, until `release`.

        Returns what the step waits for, if no node can serve it. Raises `RunFailed` if waiting
        cannot help.
        """
        fitting = [node for node in self._nodes if need.shape.slots_on(node.offer)]
        if fitting and all(need.step in node.unfit for node in fitting):
            if self.is_fixed:
                raise RunFailed(f"this machine cannot run it: {fitting[0].unfit[need.step]}")
            return "no node that has joined can do this step; waiting for one that can"
        if (nodes := need.shape.nodes) > 1:
            able = sum(need.step not in node.unfit for node in fitting)
            shortage = f"waiting for {nodes} nodes with {need.shape}; {able} can take part so far"
            return shortage if able < nodes else None
        if fitting or (self._own and need.shape.slots_on(self._own)):
            return None
        return f"waiting for a node with {need.shape}"

    def want_any(self) -> None:
        """Called in place of `want` while a step needs a first node to settle `gpus: auto`."""

    def release(self, step: str) -> None:
        """The step has no more use for nodes."""

    async def run(self) -> None:
        """Background work for as long as the master runs."""

    async def close(self) -> None:
        """The run is over, or has been interrupted."""


class OwnNodeOnly(Provider):
    """The provider for `dasktrain run`, which uses only the master's own node."""

    is_fixed = True
