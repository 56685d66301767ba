"""The run's one dispatcher: which trials get which cores and GPUs, and whose fault a loss is.

It is told what happens to nodes and slots. It answers with orders, and through each step's
`StepDecisions` with events. Nothing of its own state is stored: a new master has no slots.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dasktrain.core.schedule.blame import Blame
from dasktrain.core.schedule.gpu_health import BrokenGpus
from dasktrain.core.schedule.instructions import (
    CloseSlot,
    Instruction,
    LeaseEnded,
    Notice,
    OpenSlot,
)
from dasktrain.core.schedule.placement import Bid, Place, place
from dasktrain.core.slots import Gang, Lease, NodeState, ResourceRequest, Slot, SlotState
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.protocol.wire import GpuFault, Offer

ROUNDS_OF_PATIENCE = 4
"""A round is one trial on each slot of a step. A step with no slot is overdue once it has waited
through this many rounds of earlier steps with smaller trials. It then gets one slot first."""
PAUSE_SECONDS = 1.0
"""The wait before a node whose slot has failed, or a GPU that was in use, is tried again."""
BUSY_GPU_SECONDS = 10.0
"""The wait for a GPU that another program uses. Each try costs a process that imports torch."""
THREAD_SECONDS = 2.0
"""A slot that has waited this long behind other work on its worker is not counted on."""
MAX_BREAKDOWNS = 5
"""Failed slots in a row, beyond one for each of its cores, that rule a node out for a step."""


@dataclass(eq=False)
class _StepShare:
    """A step's share of the nodes."""

    decisions: StepDecisions
    gangs: list[Gang] = field(default_factory=list)
    """The step's gangs, less the closing ones."""
    shape: ResourceRequest | None = None
    """What its trials needed when the nodes were last shared out."""
    is_over: bool = False
    rounds_passed_over: float = 0.0
    """The rounds of earlier, smaller trials that this step has waited through with no slot."""
    paused_until: dict[NodeState, float] = field(default_factory=dict)
    breakdowns: Counter[NodeState] = field(default_factory=Counter)
    """How many of the step's slots have failed in a row, on each node."""
    blame: Blame = field(default_factory=Blame)


class Dispatcher:
    """`now` is the wall time, which events record. `clock` measures delays, and never jumps."""

    def __init__(
        self, order: Callable[[Instruction], None], clock: Callable[[], float], master_id: str
    ) -> None:
        """`order` carries out an order, and must not call the dispatcher.

        `master_id` keeps the names of slots and leases apart from those of an earlier master.
        """
        self.nodes: list[NodeState] = []
        self.slots: dict[str, Slot] = {}
        self.gpu_ids = BrokenGpus()
        self._order, self._clock = order, clock
        self._names = (f"{master_id}-{number}" for number in itertools.count())
        self._steps: dict[str, _StepShare] = {}
        self._leases: dict[str, Lease] = {}
        self._is_contested = False
        """Whether a step may be waiting for room that another holds."""
        self._displaced: set[Gang] = set()
        self._is_winding_down = self._more_are_joining = False

    # Steps and nodes come and go

    def add_step(self, decisions: StepDecisions) -> None:
        steps = [*self._steps.values(), _StepShare(decisions)]
        steps.sort(key=lambda step: step.decisions.plan.position)
        self._steps = {step.decisions.plan.name: step for step in steps}
        self._is_contested = True

    def end_step(self, name: str) -> None:
        """Close the step's slots, and kill what they still run."""
        if step := self._steps.get(name):
            step.is_over = True
            for gang in list(step.gangs):
                self._close(gang)

    def wind_down(self) -> None:
        """The run is stopping: start no more trials, and blame none for how its attempt ends."""
        self._is_winding_down = True

    @property
    def running_trials(self) -> int:
        return sum(len(lease.trials) for lease in self._leases.values())

    def shapes(self) -> dict[str, ResourceRequest]:
        """What a trial of each running step needs, where that is settled."""
        return {name: s.shape for name, s in self._steps.items() if s.shape and not s.is_over}

    def has_slots(self, step: str) -> bool:
        return any(slot.gang.step == step for slot in self.slots.values())

    def add_node(self, node: NodeState) -> None:
        self.nodes.append(node)
        self.gpu_ids.mark_on([node])
        for gpu in node.offer.skipped_gpus:
            self._order(Notice(f"{node.offer.host} does not offer {gpu}"))

    def remove_node(self, node: NodeState, why: str, now: float) -> None:
        self.nodes.remove(node)
        for slot in list(node.slots):
            self.slot_ended(slot, why, now)

    # Sharing the nodes out

    def arrange(self, now: float, expected: Sequence[Offer] = (), *, joining: bool = False) -> None:
        """Open and close slots to suit what the steps can use. Call it after any change.

        `expected` are nodes that have yet to join, which count for `gpus: auto`. With
        `joining`, nodes of unknown size are on their way, and `auto` waits for them or for a GPU.
        """
        self._more_are_joining = joining
        offers = [*(node.offer for node in self.nodes if not node.is_draining), *expected]
        if joining:
            offers = [offer for offer in offers if offer.gpu_ids]
        for step in self._running_steps():
            step.decisions.settle_gpus(offers)
            self._review_nodes(step)
            for gang in list(step.gangs):
                self._review(gang)
        self._place(now)

    def _running_steps(self) -> Iterator[_StepShare]:
        return (step for step in self._steps.values() if not step.is_over)

    def _review_nodes(self, step: _StepShare) -> None:
        """Rule out the nodes that have too few working GPUs left for the step."""
        name, shape = step.decisions.plan.name, step.decisions.shape
        if shape is None:
            return
        for node in self.nodes:
            if step.shape not in (None, shape):  # `dasktrain set` has changed its resources
                node.unfit.pop(name, None)
            is_too_broken = node.broken_gpus and not shape.slots_on(node.working_offer)
            if is_too_broken and shape.slots_on(node.offer):
                causes = (f"GPU {gpu}: {cause}" for gpu, cause in node.broken_gpus.items())
                self._rule_out(node, name, f"too few of its GPUs work ({'; '.join(causes)})")
        step.shape = shape
        self._suspend_suspects(step)

    def _suspend_suspects(self, step: _StepShare) -> None:
        name, suspects = step.decisions.plan.name, step.blame.suspended()
        for node in self.nodes:
            is_suspended = node in suspects and self._has_trusted_node(step, besides=node)
            (node.suspended.add if is_suspended else node.suspended.discard)(name)

    def _has_trusted_node(self, step: _StepShare, besides: NodeState) -> bool:
        name, shape = step.decisions.plan.name, step.decisions.shape
        return self._more_are_joining or any(
            shape and shape.slots_on(node.working_offer) and not step.blame.is_suspect(node)
            for node in self.nodes
            if node is not besides and not node.is_draining and name not in node.unfit
        )

    def _review(self, gang: Gang) -> None:
        if gang.lease:
            gang.lease.trials = gang.lease.running
            is_unwanted = not gang.lease.trials
        else:
            is_in_the_way = gang.is_idle and any(slot.node.others_wait for slot in gang.slots)
            is_unwanted = self._is_barred(gang) or (is_in_the_way and not gang.is_new)
        if is_unwanted:
            self._close(gang)
            return
        for slot in gang.late_slots(self._clock()):
            what = "is still fetching files or importing code"
            what = "has its threads taken by other work" if slot.waits_for_a_thread else what
            self._order(Notice(f"{gang.step}: {slot.node.offer.label} {what}"))
            # Or two runs could each hold the thread that the other waits for.
            if slot.waits_for_a_thread and len(gang.slots) > 1 and self._clock() > gang.late_at:
                self._steps[gang.step].paused_until[slot.node] = self._clock() + PAUSE_SECONDS
                self._close(gang)

    def _is_barred(self, gang: Gang) -> bool:
        """Whether the gang may begin no trial, because of the run, its nodes, GPUs or shape."""
        decisions = self._steps[gang.step].decisions
        return (
            self._is_winding_down
            or gang.shape not in (decisions.shape, *decisions.larger_shapes().values())
            or gang.fresh_process != decisions.plan.step.resources.fresh_process
            or not all(slot.node.serves(gang.step) for slot in gang.slots)
            or any(gpu in slot.node.broken_gpus for slot in gang.slots for gpu in slot.gpu_ids)
        )

    def _place(self, now: float) -> None:
        bids = [] if self._is_winding_down else list(self._bids(now))
        placement = place(self.nodes, bids, self._clock())
        self._is_contested, self._displaced = placement.has_reservations, placement.displaced
        for gang in placement.to_close:
            self._close(gang)
        for bid, places in placement.to_open:
            self._open(bid, places)
        for bid in bids:
            if bid.missing > 0 and not self._steps[bid.step].gangs and self._is_crowded_out(bid):
                self._steps[bid.step].decisions.note_displaced(now)
                self._order(Notice(f"{bid.step}: waiting for room that other steps hold"))

    def _bids(self, now: float) -> Iterator[Bid]:
        """A bid for one gang from each overdue step, and then every step's bid in their order."""
        clock, overdue, usual = self._clock(), [], []
        for step in self._running_steps():
            name = step.decisions.plan.name
            paused = {node for node, until in step.paused_until.items() if clock < until}
            is_overdue = not step.gangs and step.rounds_passed_over >= ROUNDS_OF_PATIENCE
            for shape, gangs, missing in self._wants(step, now):
                if missing > 0 and is_overdue:
                    overdue.append((step.rounds_passed_over, Bid(name, shape, (), 1, paused)))
                    missing, is_overdue = missing - 1, False
                usual.append(Bid(name, shape, gangs, missing, paused))
        yield from (bid for _, bid in sorted(overdue, key=lambda each: -each[0]))
        yield from usual

    def _wants(
        self, step: _StepShare, now: float
    ) -> Iterator[tuple[ResourceRequest, list[Gang], float]]:
        """For each shape that the step needs, largest first: its gangs, and how many more it could
        use. That is below 0 if it has too many."""
        if (usual := step.decisions.shape) is None:
            return
        trials = Counter(step.decisions.larger_shapes().values())
        places = step.decisions.plan.max_group_size
        larger = Counter({shape: math.ceil(count / places) for shape, count in trials.items()})
        clock = self._clock()
        demand = step.decisions.demand(now)
        demands: dict[ResourceRequest, float] = dict(
            sorted(larger.items(), key=lambda each: -each[0].gpus)
        )
        demands[usual] = math.inf if demand is None else demand - larger.total()
        for shape, wanted in demands.items():
            # A gang of a shape that is needed no more counts as a usual one until it closes.
            gangs = [g for g in step.gangs if shape == (g.shape if g.shape in larger else usual)]
            yield shape, gangs, wanted - sum(not gang.late_slots(clock) for gang in gangs)

    def _is_crowded_out(self, bid: Bid) -> bool:
        fitting = (n for n in self.nodes if n.serves(bid.step) and bid.shape.slots_on(n.offer))
        return any(slot.gang.lease for node in fitting for slot in node.slots)

    def _open(self, bid: Bid, places: Sequence[Place]) -> None:
        step = self._steps[bid.step]
        clock, plan = self._clock(), step.decisions.plan
        gang = Gang(
            bid.step,
            bid.shape,
            late_at=clock + plan.pipeline.node_timeout,
            queued_at=clock + THREAD_SECONDS,
            fresh_process=plan.step.resources.fresh_process,
        )
        step.gangs.append(gang)
        gang.slots = [Slot(next(self._names), gang, node, gpu_ids) for node, gpu_ids in places]
        for slot in gang.slots:
            self.slots[slot.name] = slot
            slot.node.slots.append(slot)
            self._order(OpenSlot(slot))

    def _close(self, gang: Gang) -> None:
        step = self._steps[gang.step]
        if gang in step.gangs:
            step.gangs.remove(gang)
            gang.is_new = False
            for slot in gang.slots:
                is_busy, slot.state = slot.state is not SlotState.IDLE, SlotState.CLOSING
                step.decisions.note_closed(slot.name)
                self._order(CloseSlot(slot, kill=is_busy))
            self._end_lease(gang)

    # A slot asks for a trial

    def begin(self, name: str) -> bool:
        """The slot's future has got a thread. Returns whether the slot is still wanted."""
        if slot := self.slots.get(name):
            slot.has_begun = True
        return slot is not None and slot.state is not SlotState.CLOSING

    def claim(self, slot: Slot, now: float) -> None:
        """The slot's runner is ready for a trial. A gang that is idle afterwards may `start`.

        This is the moment at which a slot makes way for a step with higher priority.
        """
        gang = slot.gang
        if gang.lease:  # Dask may run a task twice
            self._take_back(gang.lease, "node", "its slot was started twice", now)
        if slot.state is SlotState.CLOSING:
            return
        slot.state = SlotState.IDLE
        if self._is_barred(gang):
            self._close(gang)
        elif self._is_contested:
            self._place(now)

    def start(self, gang: Gang, trial: TrialState, now: float) -> Lease:
        """Begin an attempt at the trial. If the gang has a lease already, the trial joins it."""
        step = self._steps[gang.step]
        step.decisions.start(trial, gang.slots[0], now)
        if gang.lease is None:
            gang.lease, gang.is_new = Lease(next(self._names), gang), False
            self._leases[gang.lease.token] = gang.lease
            for slot in gang.slots:
                slot.state, slot.node.has_begun_a_trial = SlotState.LEASED, True
        gang.lease.trials.append(trial)
        gang.lease.starts += 1
        self._note_passing_over(step, gang, 1 / step.decisions.plan.group_size_of(trial.work))
        return gang.lease

    def may_refill(self, lease: Lease) -> bool:
        """Whether more trials may join it. If not, it runs out, and its slot can make way."""
        gang = lease.gang
        is_first_filling = lease.starts < self._steps[gang.step].decisions.plan.max_group_size
        must_go = self._is_barred(gang) or (gang in self._displaced and not is_first_filling)
        return self.lease(lease.token) is not None and not must_go

    def _note_passing_over(self, starter: _StepShare, gang: Gang, share: float) -> None:
        """Count `starter`'s new trial, as a part of a round, for larger steps that it holds up.

        Steps before `starter` need no such count, since they can reserve its room.
        """
        starter.rounds_passed_over = 0.0
        for step in self._running_steps():
            is_later = step.decisions.plan.position > starter.decisions.plan.position
            shape = step.decisions.shape if is_later and not step.gangs else None
            if shape and shape.needs_more_than(gang.shape) and gang.is_in_the_way_of(shape):
                in_the_way = sum(each.is_in_the_way_of(shape) for each in starter.gangs)
                step.rounds_passed_over += share / in_the_way
                self._is_contested |= step.rounds_passed_over >= ROUNDS_OF_PATIENCE

    def found_nothing(self, gang: Gang, now: float) -> None:
        """The step has no trial for this idle gang now. Close it, unless later trials need it."""
        gang.is_new = False
        wants = self._wants(self._steps[gang.step], now)
        if self._is_barred(gang) or any(gang in gangs and short < 0 for _, gangs, short in wants):
            self._close(gang)

    # What comes of a lease

    def lease(self, token: str) -> Lease | None:
        """The lease with this token, for as long as it has a trial that runs."""
        lease = self._leases.get(token)
        return lease if lease and any(t.status == "running" for t in lease.trials) else None

    def note_progress(self, lease: Lease) -> None:
        """A checkpoint or an end has arrived, which shows that the lease's nodes do work."""
        for slot in lease.gang.slots:
            self._steps[lease.gang.step].breakdowns.pop(slot.node, None)

    def note_report(self, lease: Lease) -> None:
        self._steps[lease.gang.step].blame.has_worked.add(lease.gang.slots[0].node)

    def retry_elsewhere(self, lease: Lease, trial: TrialState, cause: str, now: float) -> bool:
        """Take back a trial that has failed, if its node may be at fault. Else call `finish`."""
        step, node = self._steps[lease.gang.step], lease.gang.slots[0].node
        if len(lease.gang.slots) > 1 or step.decisions.has_timed_out(trial, now):
            return False
        can_move = self._has_trusted_node(step, besides=node)
        if moves := step.blame.note_error(node, trial, cause, can_move=can_move):
            why = f"it failed on {node.offer.host}, and is tried on another node: {cause}"
            self._leave(lease, trial).lose(trial, "blameless", why, now)
        self._suspend_suspects(step)
        return moves

    def finish(self, lease: Lease, trial: TrialState, ending: events.TrialEnded) -> None:
        if ending.status != "error":
            self._note_success(lease, trial)
        self._leave(lease, trial).end(trial, ending)

    def pause(self, lease: Lease, trial: TrialState, now: float) -> None:
        self._note_success(lease, trial)
        self._leave(lease, trial).pause(trial, now)

    def _note_success(self, lease: Lease, trial: TrialState) -> None:
        name, node = lease.gang.step, lease.gang.slots[0].node
        for bad, cause in self._steps[name].blame.note_success(node, trial).items():
            self._rule_out(bad, name, f"trials fail there and run elsewhere: {cause}")

    def _leave(self, lease: Lease, trial: TrialState) -> StepDecisions:
        lease.trials.remove(trial)
        lease.leaving.discard(trial)
        if not lease.trials:
            self._release(lease.gang)
        return self._steps[lease.gang.step].decisions

    def process_died(self, lease: Lease, how: str, now: float) -> None:
        self._take_back(lease, "process", how, now)

    def split(self, lease: Lease, why: str, now: float) -> None:
        """A fused group has failed as a whole. Halving it finds the trial that is to blame."""
        trials, decisions = lease.running, self._steps[lease.gang.step].decisions
        limit = None if self._is_winding_down else math.ceil(len(trials) / 2)
        self._release(lease.gang)
        for trial in (trial for trial in trials if trial.status == "running"):
            decisions.lose(trial, "blameless", f"its fused group failed: {why}", now, None, limit)
        if limit:
            text = f"a group of {len(trials)} fused trials failed, and goes on in halves: {why}"
            self._order(Notice(f"{lease.gang.step}: {text}"))

    def out_of_memory(self, lease: Lease, now: float) -> None:
        """The lease's trials shared their GPU, so it is not their fault."""
        gang = lease.gang
        self._close(gang)
        for trial in lease.running:
            self._steps[gang.step].decisions.enlarge(trial, gang.shape.gpus, now)

    def files_refused(self, lease: Lease, why: str, now: float) -> None:
        self._take_back(lease, "node", f"its files were refused: {why}", now)

    def checkpoint_damaged(self, lease: Lease, trial: TrialState, how: str, now: float) -> None:
        self.start_over(lease, trial, f"its checkpoint is damaged: {how}", now)

    def start_over(self, lease: Lease, trial: TrialState, why: str, now: float) -> None:
        decisions = self._leave(lease, trial)
        decisions.lose(trial, "blameless", why, now)
        if trial.status == "unstarted":
            decisions.start_over(trial, why)

    def _take_back(self, lease: Lease, loss: events.Loss, why: str, now: float) -> None:
        """End the lease, and charge its trials with this kind of loss."""
        gang = lease.gang
        if self._is_winding_down:
            loss, why = "blameless", "the run stopped"
        self._release(gang)
        for trial in lease.trials:
            if trial.status == "running":
                self._steps[gang.step].decisions.lose(trial, loss, why, now)

    def _release(self, gang: Gang) -> None:
        """End the gang's lease. A gang of several slots closes, which ends all of its processes."""
        if len(gang.slots) > 1:
            self._close(gang)
        self._end_lease(gang)

    def _end_lease(self, gang: Gang) -> None:
        if lease := gang.lease:
            gang.lease = None
            del self._leases[lease.token]
            for slot in gang.slots:
                slot.state = SlotState.IDLE if slot.state is SlotState.LEASED else slot.state
            self._order(LeaseEnded(lease))

    # A slot fails or ends

    def gpus_failed(
        self, slot: Slot, causes: Mapping[str, str], kind: GpuFault, now: float
    ) -> None:
        """The slot's GPUs are at fault, and no trial is. A broken one is ruled out for the run."""
        node, host = slot.node, slot.node.offer.host
        for gpu, cause in causes.items():
            if kind == "broken":
                if self.gpu_ids.add(node, gpu, cause):
                    self._order(Notice(f"GPU {gpu} of {host} is ruled out for this run: {cause}"))
                continue
            pause = PAUSE_SECONDS if kind == "locked" else BUSY_GPU_SECONDS
            state = f"in use by {cause}" if kind == "locked" else f"busy or full ({cause})"
            node.busy_gpus[gpu] = (self._clock() + pause, state)
            self._order(Notice(f"{slot.gang.step}: {host} waits for GPU {gpu}, which is {state}"))
        self.gpu_ids.mark_on(self.nodes)
        what = "failed" if kind == "broken" else "was busy"
        self._drop(slot, "blameless", f"GPU {','.join(causes)} of {host} {what}", now)

    def node_unfit(self, slot: Slot, cause: str, now: float) -> None:
        """The slot's node cannot do this step's work, which is no trial's fault."""
        self._rule_out(slot.node, slot.gang.step, cause)
        self._drop(slot, "blameless", f"{slot.node.offer.host} could not run it", now)

    def slot_failed(self, slot: Slot, cause: str, now: float) -> None:
        """The slot's node has a fault that may pass, so only `MAX_BREAKDOWNS` rule it out."""
        slot.problem = cause
        self._steps[slot.gang.step].paused_until[slot.node] = self._clock() + PAUSE_SECONDS
        self._drop(slot, "blameless", f"{slot.node.offer.host} could not run it: {cause}", now)

    def slot_ended(self, slot: Slot, problem: str | None, now: float) -> None:
        """The slot's runner is gone, or its node is, so its room is free."""
        if self.slots.pop(slot.name, None) is None:
            return
        node, name = slot.node, slot.gang.step
        step, problem = self._steps[name], slot.problem or problem
        node.slots.remove(slot)
        if slot.state is not SlotState.CLOSING:
            step.paused_until[node] = self._clock() + PAUSE_SECONDS
        if problem and not step.is_over:
            text = f"{name}: a slot on {node.offer.host} ended: {problem}"
            self._order(Notice(text, only_for_the_log=True))
        step.breakdowns[node] = step.breakdowns[node] + 1 if problem else 0
        if step.breakdowns[node] >= MAX_BREAKDOWNS + node.offer.cpus:
            self._rule_out(node, name, f"its slots keep failing: {problem}")
        self._drop(slot, "node", f"its node {node.offer.host} was lost", now)

    def _drop(self, slot: Slot, loss: events.Loss, why: str, now: float) -> None:
        lease = slot.gang.lease
        self._close(slot.gang)
        if lease:
            self._take_back(lease, loss, why, now)

    def _rule_out(self, node: NodeState, step: str, why: str) -> None:
        if step not in node.unfit:
            node.unfit[step] = why
            self._order(Notice(f"{step}: {node.offer.host} takes no trials of this step: {why}"))
