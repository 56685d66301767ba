"""Tells the dispatcher what happens to nodes and futures, and carries out its instructions."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from dasktrain.core.schedule import faults, pool
from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import NodeState, Slot
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.master.recorder import Recorder
from dasktrain.master.transfers import Inbox
from dasktrain.nodes.cluster import Cluster
from dasktrain.nodes.membership import Membership
from dasktrain.nodes.provider import Provider
from dasktrain.protocol.slot_messages import AwaitHalt, Gather, Halt, Preload, SlotRequest


class Dispatching:
    """Runs each slot as a Dask future, which claims one trial after another."""

    def __init__(
        self, recorder: Recorder, cluster: Cluster, nodes: Membership, provider: Provider
    ) -> None:
        self.dispatcher = Dispatcher(self._carry_out, time.monotonic, secrets.token_hex(4))
        folder, owner = str(recorder.folder.root), self.dispatcher.owner
        self.dispatcher.owner = replace(owner, user=psutil.Process().username(), folder=folder)
        self.inbox = Inbox(recorder)
        self._exchanges: dict[str, _Exchange] = defaultdict(_Exchange)
        self._recorder, self._cluster = recorder, cluster
        self._nodes, self._provider = nodes, provider
        self._steps: dict[str, tuple[Preload, Callable[[], None]]] = {}
        self._futures: dict[Slot, asyncio.Task[str | None]] = {}
        self._waiting: dict[str, dict[Slot, asyncio.Event]] = defaultdict(dict)
        """By step, the idle slots whose claims have yet to be answered."""
        self._is_arranging = False
        nodes.on_join, nodes.on_loss = self._node_joined, self._node_lost
        nodes.on_change = self.arrange_soon
        for node in nodes:
            self._node_joined(node)

    def add_step(
        self, decisions: StepDecisions, preload: Preload, wake: Callable[[], None]
    ) -> None:
        self._steps[decisions.plan.name] = preload, wake
        self.dispatcher.add_step(decisions)

    def arrange_soon(self) -> None:
        """Schedule `Dispatcher.arrange`, once for all calls in this iteration of the event loop."""
        if not self._is_arranging:
            self._is_arranging = True
            asyncio.get_running_loop().call_soon(self._arrange)

    async def wait_until_woken(self, slot: Slot) -> None:
        """Block an idle slot's claim until its step may have a trial, or the slot is closing."""
        await self._waiting[slot.gang.step].setdefault(slot, asyncio.Event()).wait()

    def wake_slots(self, step: str) -> None:
        """Wake the step's slots from `wait_until_woken`, so that they check for a new trial."""
        for event in self._waiting.pop(step, {}).values():
            event.set()

    def wake_slot(self, slot: Slot) -> None:
        if event := self._waiting[slot.gang.step].pop(slot, None):
            event.set()

    async def rendezvous(self, call: Gather | Halt | AwaitHalt) -> Any:
        """Relay a `Gather`, `Halt` or `AwaitHalt` between the nodes of a multi-node trial."""
        if (lease := self.dispatcher.lease(call.token)) is None:
            return None
        exchange, nodes = self._exchanges[call.token], len(lease.gang.slots)
        if isinstance(call, Halt):
            exchange.halted.set()
        elif isinstance(call, AwaitHalt):
            await exchange.halted.wait()
        else:
            values = exchange.values[call.topic]
            values[call.node_rank] = call.value
            if len(values) == nodes:
                exchange.complete[call.topic].set()
            await exchange.complete[call.topic].wait()
            if self.dispatcher.lease(call.token):
                return tuple(values[rank] for rank in range(nodes))
        return None

    def _arrange(self) -> None:
        self._is_arranging = False
        with self._recorder.failing_on_error():
            self.dispatcher.arrange(
                self._recorder.now(), self._provider.expected(), joining=self._nodes.are_joining
            )

    def _carry_out(self, instruction: pool.Instruction) -> None:
        match instruction:
            case pool.OpenSlot(slot):
                self._open(slot)
            case pool.CloseSlot(slot, kill):
                if slot.waits_for_a_thread and slot in self._futures:
                    self._futures[slot].cancel()  # other work may hold the thread for hours
                elif kill:
                    self._nodes.revoke(slot.node.name, slot.name)
                self.wake_slot(slot)
            case pool.LeaseEnded(lease):
                self.inbox.discard(lease.token)
                if exchange := self._exchanges.pop(lease.token, None):  # release waiting nodes
                    for event in (exchange.halted, *exchange.complete.values()):
                        event.set()
            case pool.UpdateNode(node):
                self._nodes.wake(node.name)
            case pool.Notice(text, only_for_the_log):
                (self._recorder.log if only_for_the_log else self._recorder.say_once)(text)
            case pool.AppendToLog(step, trial, text):
                self._recorder.append_log(step, trial, f"{text}\n".encode(errors="replace"))

    def _open(self, slot: Slot) -> None:
        plan, node = self._recorder.run.inputs.plans[slot.gang.step], self._nodes[slot.node.name]
        preload, wake_step = self._steps[plan.name]
        request = SlotRequest(
            slot=slot.name,
            cpus=slot.gang.request.cpus,
            gpus=slot.gang.request.gpus,
            gpu_ids=slot.gpu_ids,
            fresh_process=plan.step.resources.fresh_process,
            preload=preload,
            descs=tuple(dict(work.desc) for work in plan.distinct_code),
            probes_gpus=any(work.uses_torch for work in plan.distinct_code),
        )
        running = self._cluster.run_slot(plan.name, node.worker, node.offer, request)
        future = self._futures[slot] = asyncio.create_task(running)
        future.add_done_callback(lambda _: self._future_ended(slot, wake_step))

    def _future_ended(self, slot: Slot, wake_step: Callable[[], None]) -> None:
        future = self._futures.pop(slot)
        problem = None if future.cancelled() else future.exception() or future.result()
        with self._recorder.failing_on_error():
            why = str(problem) if problem else None
            faults.slot_ended(self.dispatcher, slot, why, self._recorder.now())
        wake_step()
        self.arrange_soon()

    def _node_joined(self, node: NodeState) -> None:
        self.dispatcher.add_node(node)
        self.arrange_soon()

    def _node_lost(self, node: NodeState, why: str) -> None:
        for slot in node.slots:
            self._futures[slot].cancel()
        if node in self.dispatcher.nodes:
            faults.node_lost(self.dispatcher, node, why, self._recorder.now())


@dataclass
class _Exchange:
    """What the nodes of one trial have told each other."""

    values: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """The value that each node has contributed, by topic."""
    complete: dict[str, asyncio.Event] = field(default_factory=lambda: defaultdict(asyncio.Event))
    halted: asyncio.Event = field(default_factory=asyncio.Event)
