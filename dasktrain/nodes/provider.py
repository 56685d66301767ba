"""Where a step's nodes come from, and what it means when there are none."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from dasktrain.core.events import Event
from dasktrain.core.run_state import RunState
from dasktrain.errors import RunFailed
from dasktrain.nodes.membership import Membership
from dasktrain.protocol import wire
from dasktrain.spec.plan import StepPlan
from dasktrain.store.layout import RunFolder

Result = TypeVar("Result")


class RunAccess(Protocol):
    """What the master lets a provider do with the run."""

    folder: RunFolder
    run: RunState
    """Only to be read."""
    failure: asyncio.Future[BaseException]
    """Done once the master cannot go on."""

    def say(self, text: str) -> None:
        """Tell the user, and write it to the master's log."""

    def log(self, text: str) -> None:
        """Write to the master's log alone."""

    def record(self, event: Event) -> None:
        """Add an event to the run's journal."""

    def after_sync(self, work: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Do `work` in a thread, once all events so far are safe on disk."""


class Provider:
    """Nodes that the user starts. The master can only wait for them."""

    is_fixed = False
    """Whether the master's own node is the only one that there will ever be."""

    def __init__(self, nodes: Membership, own: wire.Offer | None) -> None:
        self._nodes = nodes
        self._own = own

    def offers(self) -> list[wire.Offer]:
        """What the nodes that are present, or ordered, have to give."""
        return [node.offer for node in self._nodes] + ([self._own] if self._own else [])

    def gpus_for(self, plan: StepPlan, settled: float | None) -> float | None:
        """A trial's GPUs; `None` while `auto` has no node to go by."""
        return settle_gpus(plan, settled, self.offers())

    def want(self, plan: StepPlan, gpus: float | None, demand: int | None) -> str | None:
        """Called a few times a second with the slots that the step could use (`None`: any number).

        Returns what the step waits for, if it does. Raises `RunFailed` if waiting cannot help.
        """
        nodes = list(self._nodes)
        if gpus is None:
            return f"{plan.name}: waiting for a node to join"
        fitting = [node for node in nodes if node.offer.slots(plan.step.resources.cpus, gpus)]
        if fitting and all(plan.name in node.unfit for node in fitting):
            if self.is_fixed:
                raise RunFailed(f"this machine cannot run it: {fitting[0].unfit[plan.name]}")
            return (
                f"{plan.name}: no node that has joined can do this step; waiting for one that can"
            )
        if fitting or (self._own and self._own.slots(plan.step.resources.cpus, gpus)):
            return None
        return f"{plan.name}: waiting for a node with {needs(plan, gpus)}"

    async def run(self) -> None:
        """Background work for as long as the master runs."""

    async def close(self) -> None:
        """The run is over, or has been interrupted."""


class OwnNodeOnly(Provider):
    """For `run`."""

    is_fixed = True


def settle_gpus(plan: StepPlan, settled: float | None, offers: list[wire.Offer]) -> float | None:
    asked = plan.step.resources.gpus
    if asked != "auto":
        return asked
    if settled is not None or not offers:
        return settled
    return 1 if any(offer.gpu_ids for offer in offers) else 0


def needs(plan: StepPlan, gpus: float) -> str:
    return f"cpus: {plan.step.resources.cpus} and gpus: {gpus:g}"
