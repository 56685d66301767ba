"""Choosing a run's provider, and refusing a run that could never get its nodes."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dasktrain.core.slots import ResourceRequest
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.steps.decisions import gpus_for, request_for
from dasktrain.errors import InputError
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.options import Options
from dasktrain.nodes.provider import Provider, RunAccess
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.node_messages import Offer
from dasktrain.spec.planning.plan import StepPlan

if TYPE_CHECKING:
    from dasktrain.nodes.queues.jobs import Jobs


def make_provider(
    master: RunAccess, nodes: Membership, own: Offer | None, options: Options, join: JoinFile
) -> Provider:
    """The provider that the flags and `queues` ask for. `join` has the master's local address."""
    queues, alone = master.run.inputs.pipeline.queues, options.mode == "run"
    if queues and options.submits_jobs:
        from dasktrain.nodes.queues.provider import QueueProvider

        return QueueProvider(nodes, own, master, queues)
    if queues and alone:
        master.say("`run` stays on this machine and leaves `queues` unused; `master` submits jobs")
    elif queues:
        flag = "--hosts" if options.hosts else "--scheduler"
        master.say(f"the nodes come from {flag}, so `queues` is left unused")
    if options.hosts:
        from dasktrain.nodes.ssh import SshProvider

        return SshProvider(nodes, own, master, options, join)
    return Provider(nodes, own, is_fixed=alone)


def canceller_of_orphaned_jobs(master: RunAccess, options: Options) -> Jobs | None:
    """A `Jobs` to cancel an earlier master's queue jobs, if this master submits none itself."""
    if not master.run.jobs or (master.run.inputs.pipeline.queues and options.submits_jobs):
        return None
    from dasktrain.nodes.queues.jobs import Jobs

    return Jobs(master)


def refuse_unservable(
    plans: Mapping[StepPlan, float | None], own: Offer | None, options: Options
) -> None:
    """Raise `InputError` if the run could never get its nodes. Call it before writing anything.

    `plans` maps each step still to do to its GPUs per trial, or to `None` while `auto` is
    unresolved.
    """
    if own and options.mode == "run":
        for plan, settled in plans.items():
            _refuse_too_large(plan, settled, own)
    queues = next((plan.pipeline.queues for plan in plans), None)
    if options.hosts and not shutil.which("ssh"):
        raise InputError("--hosts needs the program ssh; install OpenSSH's client")
    if queues and options.submits_jobs:
        from dasktrain.nodes.queues.system import checked_system

        checked_system(queues).refuse_missing_commands()


def selective_requests(run: RunState, inputs: Inputs) -> dict[str, ResourceRequest]:
    """The request of each unfinished step of `inputs` that asks for labels or GPU memory."""
    return {
        name: request_for(plan, gpus_for(plan, run.steps[name].gpus, ()) or 0)
        for name, plan in inputs.plans.items()
        if plan.step.resources.labels or plan.step.resources.gpu_memory
        if not run.is_finished(name)
    }


def _refuse_too_large(plan: StepPlan, settled: float | None, offer: Offer) -> None:
    if (nodes := plan.step.resources.nodes) > 1:
        raise InputError(
            f"steps.{plan.name}.resources.nodes: a trial needs {nodes} nodes, and `run` has only "
            "this machine; use `dasktrain master`, with a worker on each"
        )
    request = request_for(plan, gpus_for(plan, settled, [offer]) or 0)
    if not request.slots_on(offer):
        way = "lower them, give --cpus or --gpu-ids"
        way = way if request.suits(offer) else "correct the labels, give --label"
        raise InputError(
            f"steps.{plan.name}.resources: a trial needs {request}, and this machine "
            f"offers {request.describe(offer)}; {way}, or use `dasktrain master`"
        )
