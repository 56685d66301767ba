"""Where a step's nodes come from, and what it means when there are none."""

from __future__ import annotations

from collections.abc import Mapping

from dasktrain import wire
from dasktrain.errors import InputError, RunFailed
from dasktrain.master.ledger import Ledger
from dasktrain.master.nodes import Nodes
from dasktrain.master.request import Options
from dasktrain.spec.plan import StepPlan


class Supply:
    """Nodes that the user starts. The master can only wait for them."""

    is_fixed = False
    """Whether the master's own node is the only one that there will ever be."""

    def __init__(self, nodes: Nodes, own: wire.Offer | None) -> None:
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


class OwnNodeOnly(Supply):
    """For `run`."""

    is_fixed = True


def make_supply(ledger: Ledger, nodes: Nodes, options: Options, own: wire.Offer | None) -> Supply:
    queues, alone = ledger.run.inputs.pipeline.queues, options.mode == "run"
    if queues and not alone:
        from dasktrain.master.queues.supply import QueueSupply

        return QueueSupply(nodes, own, ledger, queues)
    if queues:
        ledger.say("`run` stays on this machine and leaves `queues` unused; `master` submits jobs")
    if ledger.run.jobs:
        from dasktrain.master.queues.supply import AfterQueues

        return AfterQueues(nodes, own, ledger, fixed=alone)
    return (OwnNodeOnly if alone else Supply)(nodes, own)


def refuse_unservable(
    plans: Mapping[StepPlan, float | None], options: Options, own: wire.Offer | None
) -> None:
    """Before anything is written: `plans` are the steps to do, with their GPUs if settled."""
    if own and options.mode == "run":
        for plan, settled in plans.items():
            _refuse_too_large(plan, settled, own)
    queues = next((plan.pipeline.queues for plan in plans), None)
    if queues and options.mode == "master":
        from dasktrain.master.queues.system import checked_system

        checked_system(queues).refuse_missing_commands()


def settle_gpus(plan: StepPlan, settled: float | None, offers: list[wire.Offer]) -> float | None:
    asked = plan.step.resources.gpus
    if asked != "auto":
        return asked
    if settled is not None or not offers:
        return settled
    return 1 if any(offer.gpu_ids for offer in offers) else 0


def needs(plan: StepPlan, gpus: float) -> str:
    return f"cpus: {plan.step.resources.cpus} and gpus: {gpus:g}"


def _refuse_too_large(plan: StepPlan, settled: float | None, offer: wire.Offer) -> None:
    gpus = settle_gpus(plan, settled, [offer]) or 0
    if not offer.slots(plan.step.resources.cpus, gpus):
        raise InputError(
            f"steps.{plan.name}.resources: a trial needs {needs(plan, gpus)}, and this machine "
            f"offers {offer}; lower them, give --cpus or --gpu-ids, or use `dasktrain master`"
        )
