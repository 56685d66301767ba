"""What follows when a slot, a GPU or a node fails, or a slot ends."""

from __future__ import annotations

from collections.abc import Mapping

from dasktrain.core.schedule.pool import BACKOFF_SECONDS, Notice, SlotPool
from dasktrain.core.slots import NodeState, Slot, SlotState
from dasktrain.core.state import events
from dasktrain.protocol.node_messages import GpuFault

BUSY_GPU_SECONDS = 10.0
"""The wait for a GPU that another program uses. Each try costs a process that imports torch."""
MAX_BREAKDOWNS = 5
"""A node is excluded from a step once this number plus its core count of slots fail in a row."""


def gpus_failed(
    pool: SlotPool, slot: Slot, causes: Mapping[str, str], kind: GpuFault, now: float
) -> None:
    """Close a slot whose GPUs are broken or in use. A broken GPU is ruled out for the run."""
    node, host = slot.node, slot.node.offer.host
    for gpu, cause in causes.items():
        if kind != "broken":
            wait = BACKOFF_SECONDS if kind == "locked" else BUSY_GPU_SECONDS
            state = f"in use by {cause}" if kind == "locked" else f"busy or full ({cause})"
            node.busy_gpus[gpu] = (pool.clock() + wait, state)
            pool.instruct(Notice(f"{slot.gang.step}: {host} waits for GPU {gpu}, which is {state}"))
        else:
            pool.rule_out_gpu(node, gpu, cause)
    what = "failed" if kind == "broken" else "was busy"
    _drop(pool, slot, "blameless", f"GPU {','.join(causes)} of {host} {what}", now)


def node_unfit(pool: SlotPool, slot: Slot, cause: str, now: float) -> None:
    """Rule out a node that cannot run the slot's step, without blaming any trial."""
    pool.rule_out(slot.node, slot.gang.step, cause)
    _drop(pool, slot, "blameless", f"{slot.node.offer.host} could not run it", now)


def slot_failed(pool: SlotPool, slot: Slot, cause: str, now: float) -> None:
    """Close a slot after a transient fault. Only `MAX_BREAKDOWNS` of those rule its node out."""
    slot.problem = cause
    pool.back_off(slot)
    _drop(pool, slot, "blameless", f"{slot.node.offer.host} could not run it: {cause}", now)


def node_lost(pool: SlotPool, node: NodeState, why: str, now: float) -> None:
    pool.nodes.remove(node)
    for slot in list(node.slots):
        slot_ended(pool, slot, why, now)


def slot_ended(pool: SlotPool, slot: Slot, problem: str | None, now: float) -> None:
    """Free the cores and GPUs of a slot whose runner or node is gone."""
    if pool.slots.pop(slot.name, None) is None:
        return
    node, name = slot.node, slot.gang.step
    step, problem = pool.steps[name], slot.problem or problem
    node.slots.remove(slot)
    if slot.state is not SlotState.CLOSING:
        pool.back_off(slot)
    if problem and not step.is_over:
        text = f"{name}: a slot on {node.offer.host} ended: {problem}"
        pool.instruct(Notice(text, only_for_the_log=True))
    step.breakdowns[node] = step.breakdowns[node] + 1 if problem else 0
    if step.breakdowns[node] >= MAX_BREAKDOWNS + node.offer.cpus:
        pool.rule_out(node, name, f"its slots keep failing: {problem}")
    _drop(pool, slot, "node", f"its node {node.offer.host} was lost", now)


def _drop(pool: SlotPool, slot: Slot, loss: events.Loss, why: str, now: float) -> None:
    lease = slot.gang.lease
    pool.close(slot.gang)
    if lease:
        pool.take_back(lease, loss, why, now)
