"""Running one step: it answers its slots' calls, and leaves every decision to `core`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.util
import secrets
import time
from collections import Counter
from dataclasses import dataclass

from dasktrain.core import events
from dasktrain.core.decisions import Slot, StepDecisions
from dasktrain.core.trial_state import TrialState
from dasktrain.master.assignments import Assigner
from dasktrain.master.file_server import FileServer
from dasktrain.master.ledger import Ledger
from dasktrain.master.reuse import Reuse
from dasktrain.nodes.membership import JoinedNode, Membership
from dasktrain.nodes.provider import Provider
from dasktrain.nodes.scheduler import Cluster
from dasktrain.nodes.slots import OpenSlot, Slots
from dasktrain.project.snapshot import source_reader
from dasktrain.protocol import wire
from dasktrain.protocol.trial_files import inside
from dasktrain.search.algorithms import Resolve
from dasktrain.store.deliveries import Delivery
from dasktrain.views.cause import cause
from dasktrain.worker.preloading import preload_for

_LOOK_SECONDS = 0.25
_SHOWN_FAILURES = 20
_MAX_BREAKDOWNS = 5


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What the steps of a run share."""

    ledger: Ledger
    cluster: Cluster
    nodes: Membership
    provider: Provider
    file_server: FileServer
    reuse: Reuse | None
    resolve: Resolve


class StepRun:
    def __init__(self, name: str, around: Surroundings) -> None:
        self._name = name
        self._ledger, self._nodes, self._provider = around.ledger, around.nodes, around.provider
        self._failures = 0
        self._decisions = StepDecisions(
            self._ledger.run, name, self._emit, around.resolve, time.time()
        )
        self._plan, self._state = self._decisions.plan, self._decisions.state
        redone = self._ledger.run.redone.get(name) == self._state.generation
        self._reuse = None if redone else around.reuse
        self._assigner = Assigner(self._ledger, self._plan, around.file_server)
        snapshot = self._ledger.folder.snapshot(self._ledger.run.inputs.stored.snapshot)
        preload = preload_for(self._plan, source_reader(snapshot))
        self._slots = Slots(self._plan, preload, around.cluster, around.nodes, self._slot_closed)
        self._tokens: dict[str, OpenSlot] = {}
        self._deliveries: dict[str, Delivery] = {}
        self._breakdowns: Counter[JoinedNode] = Counter()
        self._waiting: dict[OpenSlot, None] = {}
        self._choosing = asyncio.Lock()
        self._look = asyncio.Event()
        self._over = False
        self._said: set[str] = set()

    async def run(self) -> events.StepEnded:
        """Returns the step's last event, unrecorded, once none of its trials' processes is left."""
        self._nodes.changed, self._nodes.lost = self._look.set, self._node_lost
        try:
            while (ending := await self._advance()) is None:
                await self._pause()
        finally:
            self._over = True
            for slot in list(self._slots.open.values()):
                if not slot.closing:
                    self._wind_up(slot)
        while self._slots.open:
            await self._pause()
        return ending

    def abandon(self, status: events.Status, message: str) -> events.StepEnded:
        return self._decisions.abandon(status, message, time.time())

    async def _pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._look.wait(), _LOOK_SECONDS)
        self._look.clear()

    async def _advance(self) -> events.StepEnded | None:
        if self._reuse and not self._slots.open:
            async with self._choosing:
                await self._next_trial(None)
        ending = self._decisions.conclude(time.time())
        if ending is not None:
            return ending
        for slot in self._slots.open.values():
            if slot.trial and slot.trial.status != "running":
                self._wind_up(slot)
        demand = self._decisions.demand(time.time())
        gpus = self._provider.gpus_for(self._plan, self._state.gpus)
        if gpus is not None:
            if gpus != self._state.gpus:
                self._emit(events.GpusSettled(gpus=gpus))
            self._slots.fill(demand, gpus)
        for slot in self._slots.open.values():
            if slot.is_late:
                host = slot.node.offer.host
                self._say_once(f"{self._name}: {host} is still fetching files or importing code")
        if shortage := self._provider.want(self._plan, gpus, demand):
            self._say_once(shortage)
        self._wake_waiting()
        return None

    def _wind_up(self, slot: OpenSlot) -> None:
        waits = slot.turn is not None
        self._release(slot)
        slot.closing = True
        slot.wake() if waits else self._slots.revoke(slot)

    # Calls from slots

    async def claim(self, call: wire.Claim) -> wire.Assignment | None:
        slot = self._slots.open.get(call.slot)
        while slot and not slot.closing:
            slot.ready_by = None
            self._lose(slot, "node", "its slot was started twice")
            async with self._choosing:
                unfit = self._name in slot.node.unfit
                trial = None if unfit else await self._next_trial(slot.name)
                if trial and not slot.closing:
                    token = self._start(slot, trial, call)
                    break
            self._look.set()
            demand = self._decisions.demand(time.time())
            if unfit or (demand is not None and self._slots.serving > demand):
                slot.closing = True
            elif not slot.closing:
                slot.turn = asyncio.get_running_loop().create_future()
                self._waiting[slot] = None
                await slot.turn
                slot.turn = None
        else:
            await self._ledger.synced()
            return None
        self._wake_waiting()
        await self._ledger.synced()
        try:
            return await self._assigner.assign(trial, token)
        except FileNotFoundError:
            if self._holder(token):
                raise
            return None  # it was stopped meanwhile, and its checkpoint removed

    async def _next_trial(self, slot: str | None) -> TrialState | None:
        while not self._over and (trial := self._decisions.next_trial(slot, time.time())):
            if not self._reuse or not await self._reuse.take_over(self._decisions, trial):
                return trial if trial.status == "unstarted" else None
        return None

    def _wake_waiting(self) -> None:
        while self._waiting:
            self._waiting.popitem()[0].wake()

    def _start(self, slot: OpenSlot, trial: TrialState, call: wire.Claim) -> str:
        host = slot.node.offer.host
        self._decisions.start(trial, Slot(slot.name, host, call.devices), time.time())
        token = slot.token = secrets.token_hex(8)
        slot.trial, self._tokens[token] = trial, slot
        heading = ""
        if len(trial.attempts) > 1:
            origin = "the start" if trial.checkpoint is None else f"epoch {trial.checkpoint}"
            heading = f"--- attempt {len(trial.attempts)}, on {host}, from {origin} ---\n"
        self._ledger.append_log(self._name, trial, heading.encode())
        return token

    def _holder(self, token: str) -> tuple[OpenSlot, TrialState] | None:
        slot = self._tokens.get(token)
        return (
            (slot, slot.trial) if slot and slot.trial and slot.trial.status == "running" else None
        )

    async def update(self, call: wire.Update, *, sync: bool = True) -> wire.Verdict:
        # Dask may run a task twice, and a frozen node may wake up, so a stale token is normal.
        if (holder := self._holder(call.token)) is None:
            return wire.Verdict(stale=True)
        slot, trial = holder
        if call.log:
            self._ledger.append_log(self._name, trial, call.log)
        for report in call.reports:
            self._decisions.report(trial, report.epoch, report.metrics, report.last, time.time())
        try:
            delivery = await self._take_files(call, trial)
        except ValueError as error:
            delivery = None
            self._lose(slot, "node", f"its files were refused: {error}")
        if self._holder(call.token) is None:
            return wire.Verdict(stale=True)
        if call.checkpoint is not None:
            assert delivery is not None
            self._decisions.checkpoint(trial, call.checkpoint, delivery)
        if call.checkpoint is not None or call.end is not None:
            self._breakdowns.pop(slot.node, None)
        if isinstance(call.end, wire.Death):
            self._lose(slot, "process", call.end.how)
        elif call.end is not None:
            self._finish(slot, trial, call.end, delivery)
        if sync and (call.checkpoint is not None or trial.pruned_by):
            await self._ledger.synced()
        return wire.Verdict(pruned=trial.pruned_by is not None)

    async def _take_files(self, call: wire.Update, trial: TrialState) -> str | None:
        """Returns the name of the delivery that this update completes, if it completes one."""
        completes = bool(call.sizes) or call.checkpoint is not None
        completes |= (
            call.sizes is not None and trial.delivery is not None
        )  # it has emptied its folder
        if not completes and not call.pieces:
            return None
        # While a thread writes to it, it is out of reach of `_release`, which would remove it.
        delivery = self._deliveries.pop(call.token, None)
        delivery = delivery or Delivery(self._ledger.folder, secrets.token_hex(8))
        target = self._ledger.folder.trial(self._name, trial)
        weights = call.end.weights if isinstance(call.end, wire.Outcome) else None
        if weights is not None:
            inside(target, weights)

        def store() -> None:
            delivery.add(call.pieces)
            if completes:
                delivery.seal(call.sizes or {}, target)

        await asyncio.to_thread(store)
        if weights is not None and self._holder(call.token):
            await asyncio.wrap_future(
                self._ledger.after_sync(delivery.place_early, weights, target)
            )
        if self._holder(call.token) is None:
            self._ledger.after_sync(delivery.discard)
        elif not completes:
            self._deliveries[call.token] = delivery
        return delivery.name if completes else None

    def _finish(
        self, slot: OpenSlot, trial: TrialState, outcome: wire.Outcome, delivery: str | None
    ) -> None:
        if (
            outcome.missing_module
            and not self._provider.is_fixed
            and _is_here(outcome.missing_module)
        ):
            self.give_up(wire.GiveUp(slot.name, f'it lacks the module "{outcome.missing_module}"'))
            return
        self._release(slot)
        self._decisions.finish(
            trial,
            time.time(),
            performance=outcome.performance,
            error=outcome.error,
            weights=outcome.weights,
            delivery=delivery,
        )
        if trial.status != "finished":
            self._look.set()

    def give_up(self, call: wire.GiveUp) -> None:
        if slot := self._slots.open.get(call.slot):
            slot.closing = True
            host = slot.node.offer.host
            if call.busy:
                self._slots.back_off(slot.node)
                self._say_once(f"{self._name}: {host} waits, as {call.cause}")
            else:
                self._rule_out(slot.node, call.cause)
            self._lose(slot, "blameless", f"{host} could not run it")

    def _rule_out(self, node: JoinedNode, why: str) -> None:
        if self._name not in node.unfit:
            node.unfit[self._name] = why
            self._say_once(f"{self._name}: {node.offer.host} takes no trials of this step: {why}")
        self._look.set()

    # Losses

    def _release(self, slot: OpenSlot) -> None:
        if slot.token is not None:
            del self._tokens[slot.token]
            if unfinished := self._deliveries.pop(slot.token, None):
                self._ledger.after_sync(unfinished.discard)
        slot.trial = slot.token = None

    def _lose(self, slot: OpenSlot, loss: events.Loss, why: str) -> None:
        trial = slot.trial
        self._release(slot)
        if trial and trial.status == "running":
            self._decisions.lose(trial, loss, why, time.time())
            self._look.set()

    def _node_lost(self, node: JoinedNode, why: str) -> None:
        for name in list(node.slots):
            self._slots.close(self._slots.open[name], why)

    def _slot_closed(self, slot: OpenSlot, problem: str | None) -> None:
        if problem and not self._over:
            self._ledger.log(f"{self._name}: a slot on {slot.node.offer.host} ended: {problem}")
        self._breakdowns[slot.node] = self._breakdowns[slot.node] + 1 if problem else 0
        if self._breakdowns[slot.node] >= _MAX_BREAKDOWNS + slot.node.offer.cpus:
            self._rule_out(slot.node, f"its slots keep failing: {problem}")
        try:
            self._lose(slot, "node", f"its node {slot.node.offer.host} was lost")
        except OSError as error:  # this is a callback, so nobody else would hear of it
            self._ledger.fail(error)
        self._decisions.free_slot(slot.name)
        self._look.set()

    # Telling the user

    def _emit(self, event: events.Event) -> None:
        if isinstance(event, events.TrialEnded) and event.status == "error":
            text = f"{event.message}\n".encode(errors="replace")
            self._ledger.append_log(self._name, self._state.trials[event.number], text)
        self._ledger.record_in(self._name, event)
        say = self._ledger.say
        match event:
            case events.TrialEnded(status="error", message=str(message)):
                self._failures += 1
                tell = say if self._failures <= _SHOWN_FAILURES else self._ledger.log
                tell(f"{self._name} #{event.number} failed: {cause(message)}")
            case events.AttemptLost(loss="process" | "node"):
                say(f"{self._name} #{event.number} will go on: {event.message}")
            case events.TrialReset():
                say(f"{self._name} #{event.number} starts over: {event.message}")
            case events.GpusSettled():
                auto = " (gpus: auto)" if self._plan.step.resources.gpus == "auto" else ""
                share = {0: "no GPU", 1: "1 GPU"}.get(event.gpus, f"{event.gpus:g} GPUs")  # type: ignore[call-overload]
                say(f"{self._name}: each trial gets {share}{auto}")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._ledger.say(text)


@functools.cache
def _is_here(module: str) -> bool:
    """Whether the head node has a module. If it lacks it too, the trial is at fault."""
    try:
        return "." not in module and importlib.util.find_spec(module) is not None
    except ValueError:
        return False
