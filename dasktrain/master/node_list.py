"""Describing the nodes for `status`: what runs on each, and why one is unused."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping

from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import NodeState, ResourceRequest, SlotState
from dasktrain.nodes.membership import Membership
from dasktrain.store.node_list import NodeEntry, NodeList


def describe_nodes(nodes: Membership, dispatcher: Dispatcher) -> NodeList:
    requests = dispatcher.requests()
    joined = [
        NodeEntry(
            node.offer.label, str(node.offer), list(_trials(node)), list(_notes(node, requests))
        )
        for node in sorted(nodes, key=lambda node: node.offer.label)
    ]
    others = [NodeEntry(who, notes=[why]) for who, why in nodes.unusable.values()]
    return NodeList(joined + others, dispatcher.describe_broken_gpus())


def _trials(node: NodeState) -> Iterator[str]:
    for slot in node.slots:
        gpu_ids = f" (GPU {','.join(slot.gpu_ids)})" if slot.gpu_ids else ""
        for trial in slot.gang.lease.trials if slot.gang.lease else ():
            yield f"{slot.gang.step} {trial.label}{gpu_ids}"


def _notes(node: NodeState, requests: Mapping[str, ResourceRequest]) -> Iterator[str]:
    for gpu, cause in node.broken_gpus.items():
        yield f"GPU {gpu} is ruled out: {cause}"
    for user in dict.fromkeys(node.obstacles.values()):
        gpus = ",".join(gpu for gpu, each in node.obstacles.items() if each == user)
        yield f"waiting for GPU {gpus}, in use by {user}"
    held = {gpu for slot in node.slots if slot.gang.lease for gpu in slot.gpu_ids}
    for gpu, (until, cause) in node.busy_gpus.items():
        # A busy GPU is probed again between two waits, which takes some seconds.
        if gpu not in held and time.monotonic() < until + 5:
            yield f"GPU {gpu} is {cause}"
    for step in requests.keys() & node.unfit.keys():
        yield f"it takes no trials of {step}: {node.unfit[step]}"
    for step in requests.keys() & node.suspended - node.unfit.keys():
        yield f"it takes no trials of {step} until one that failed here has run elsewhere"
    if not (node.obstacles or any(slot.gang.lease for slot in node.slots)):
        yield from _why_idle(node, requests)


def _why_idle(node: NodeState, requests: Mapping[str, ResourceRequest]) -> Iterator[str]:
    starting = [slot for slot in node.slots if slot.state is SlotState.STARTING]
    possible = {step: request for step, request in requests.items() if node.serves(step)}
    if node.is_draining:
        yield "idle: it is about to leave"
    elif any(slot.has_begun for slot in starting):
        yield "starting: it fetches files or imports code"
    elif starting:
        yield "waiting for a thread, as other work has them" if node.offer.is_shared else "starting"
    elif possible and not any(request.slots_on(node.offer) for request in possible.values()):
        yield from (f"idle: {step} needs {request}" for step, request in possible.items())
    elif possible and all(request.nodes > 1 for request in possible.values()):
        yield from (f"idle: {step} needs {s.nodes} nodes at once" for step, s in possible.items())
    elif possible or not requests:
        taken = any(request.gpu_count for request in possible.values())
        yield f"idle: no trial {'can have its GPUs' if taken else 'is ready'} at the moment"
