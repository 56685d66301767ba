"""Choosing a run's provider. `alone` is true under `dasktrain run`, which takes no other nodes."""

from __future__ import annotations

from collections.abc import Mapping

from dasktrain.core.decisions import gpus_for
from dasktrain.core.slots import Shape
from dasktrain.errors import InputError
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.provider import OwnNodeOnly, Provider, RunAccess
from dasktrain.protocol import wire
from dasktrain.spec.plan import StepPlan


def make_provider(
    master: RunAccess, nodes: Membership, own: wire.Offer | None, *, alone: bool
) -> Provider:
    queues = master.run.inputs.pipeline.queues
    if queues and not alone:
        from dasktrain.nodes.queues.provider import QueueProvider

        return QueueProvider(nodes, own, master, queues)
    if queues:
        master.say("`run` stays on this machine and leaves `queues` unused; `master` submits jobs")
    if master.run.jobs:
        from dasktrain.nodes.queues.provider import LeftoverJobCanceller

        return LeftoverJobCanceller(nodes, own, master, fixed=alone)
    return (OwnNodeOnly if alone else Provider)(nodes, own)


def refuse_unservable(
    plans: Mapping[StepPlan, float | None], own: wire.Offer | None, *, alone: bool
) -> None:
    """Raise `InputError` if the run could never get its nodes. Call it before writing anything.

    `plans` maps each step still to do to its GPUs per trial, or to `None` if that is not settled.
    """
    if own and alone:
        for plan, settled in plans.items():
            _refuse_too_large(plan, settled, own)
    queues = next((plan.pipeline.queues for plan in plans), None)
    if queues and not alone:
        from dasktrain.nodes.queues.system import checked_system

        checked_system(queues).refuse_missing_commands()


def _refuse_too_large(plan: StepPlan, settled: float | None, offer: wire.Offer) -> None:
    if (nodes := plan.step.resources.nodes) > 1:
        raise InputError(
            f"steps.{plan.name}.resources.nodes: a trial needs {nodes} nodes, and `run` has only "
            "this machine; use `dasktrain master`, with a worker on each"
        )
    shape = Shape(plan.step.resources.cpus, gpus_for(plan, settled, [offer]) or 0)
    if not shape.slots_on(offer):
        raise InputError(
            f"steps.{plan.name}.resources: a trial needs {shape}, and this machine "
            f"offers {offer}; lower them, give --cpus or --gpu-ids, or use `dasktrain master`"
        )
