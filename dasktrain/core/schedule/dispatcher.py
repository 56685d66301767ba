"""Sharing the nodes between the running steps: which trials get which cores and GPUs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from dasktrain.core.schedule.placement import Demand, Placement, place
from dasktrain.core.schedule.pool import Notice, SlotPool, StepShare, UpdateNode
from dasktrain.core.schedule.sharing import Sharing
from dasktrain.core.slots import Gang, Lease, ResourceRequest, Slot, SlotState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.protocol.node_messages import Offer

ROUNDS_OF_PATIENCE = 4
"""Prevents starvation: a step with no slot gets one first once smaller trials of earlier steps have
blocked it for this many rounds. A round is one trial on each slot of the blocking step."""
STARTS_PER_TIME_SLICE = 20
TIME_SLICE_SECONDS = (10, 600)
"""A gang's time slice is so many times as long as its start took, within these bounds. So runs that
take turns at a GPU leave it idle for about 5% of the time."""


class Dispatcher(SlotPool):
    """Opens and closes slots as the steps' demand changes, and starts trials on them."""

    _is_contested = False
    """Whether another step or another run may be waiting for resources that a step holds."""
    _displaced: Container[Gang] = ()
    """The gangs to close after their running trials, to free resources for another step."""

    def add_step(self, decisions: StepDecisions) -> None:
        steps = [*self.steps.values(), StepShare(decisions)]
        steps.sort(key=lambda step: step.decisions.plan.position)
        self.steps = {step.decisions.plan.name: step for step in steps}
        self._is_contested = True

    def end_step(self, name: str) -> None:
        """Close the step's slots, and kill what they still run."""
        if step := self.steps.get(name):
            step.is_over = True
            for gang in list(step.gangs):
                self.close(gang)

    def requests(self) -> dict[str, ResourceRequest]:
        """The resources that a trial of each running step needs, as far as those are known."""
        return {s.decisions.plan.name: s.decisions.least_request for s in self._running_steps()}

    # Sharing the nodes between steps

    def arrange(self, now: float, expected: Sequence[Offer] = (), *, joining: bool = False) -> None:
        """Open and close slots to suit what the steps can use. Call this after any change.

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
        self._tell_nodes(*self._place(now))

    def _running_steps(self) -> Iterator[StepShare]:
        return (step for step in self.steps.values() if not step.is_over)

    def _review_nodes(self, step: StepShare) -> None:
        """Rule out the nodes that have too few working GPUs left for the step."""
        name, request = step.decisions.plan.name, step.decisions.request
        if request is None:
            return
        for node in self.nodes:
            if step.request not in (None, request):  # `dasktrain set` has changed its resources
                node.unfit.pop(name, None)
            is_too_broken = node.broken_gpus and not request.slots_on(node.working_offer)
            if is_too_broken and request.slots_on(node.offer):
                causes = (f"GPU {gpu}: {cause}" for gpu, cause in node.broken_gpus.items())
                self.rule_out(node, name, f"too few of its GPUs work ({'; '.join(causes)})")
        step.request = request
        self.suspend_suspects(step)

    def _review(self, gang: Gang) -> None:
        if gang.lease:
            gang.lease.trials = gang.lease.running
            is_unwanted = not gang.lease.trials
        else:
            is_in_the_way = gang.is_idle and any(slot.node.others_wait for slot in gang.slots)
            is_unwanted = self._is_barred(gang) or (is_in_the_way and not gang.is_new)
        if is_unwanted:
            self.close(gang)
            return
        for slot in gang.late_slots(self.clock()):
            what = "is still fetching files or importing code"
            what = "has its threads taken by other work" if slot.waits_for_a_thread else what
            self.instruct(Notice(f"{gang.step}: {slot.node.offer.label} {what}"))
            # Release the gang, or two runs could deadlock on Dask's threads.
            if slot.waits_for_a_thread and len(gang.slots) > 1 and self.clock() > gang.late_at:
                self.back_off(slot)
                self.close(gang)

    def _is_barred(self, gang: Gang) -> bool:
        """Whether the gang must start no trial: the run is stopping, or its slots are now unfit."""
        decisions = self.steps[gang.step].decisions
        return (
            self.is_winding_down
            or gang.request not in (decisions.request, *decisions.larger_requests().values())
            or gang.fresh_process != decisions.plan.step.resources.fresh_process
            or not all(slot.node.serves(gang.step) for slot in gang.slots)
            or not all(gang.request.suits(slot.node.offer) for slot in gang.slots)
            or any(gpu in slot.node.broken_gpus for slot in gang.slots for gpu in slot.gpu_ids)
        )

    def _place(self, now: float) -> tuple[Sharing, Placement]:
        for step in self._running_steps():
            step.waits_since = step.waits_since or now
        demands = [] if self.is_winding_down else list(self._demands(now))
        sharing = Sharing(self, demands)
        placement = place(self.nodes, demands, self.clock(), sharing.access)
        self._is_contested = bool(placement.reserved) or sharing.is_contested
        self._displaced = placement.displaced
        for gang in (*placement.to_close, *(gang for gang in sharing.preempted if not gang.lease)):
            self.close(gang)
        for demand, places in placement.to_open:
            self.open(demand.step, demand.request, places)
        for demand in demands:
            step = self.steps[demand.step]
            step.waits_since = step.waits_since or now  # closing a gang may have reset it
            if demand.missing > 0 and not step.gangs and (what := self._awaited(demand, sharing)):
                step.decisions.note_displaced(now)
                self.instruct(Notice(f"{demand.step}: waiting for {what}"))
        return sharing, placement

    def _awaited(self, demand: Demand, sharing: Sharing) -> str | None:
        """What a step without slots waits for, if others have the resources that it needs."""
        if users := sorted({user for _, _, user in sharing.in_the_way_of(demand)}):
            return f"GPUs in use by {' and '.join(users)}"
        step, request = demand.step, demand.request
        fitting = (n for n in self.nodes if n.serves(step) and request.slots_on(n.offer))
        is_crowded_out = any(slot.gang.lease for node in fitting for slot in node.slots)
        return "cores or GPUs that other steps hold" if is_crowded_out else None

    def _tell_nodes(self, sharing: Sharing, placement: Placement) -> None:
        """Update what each node tells other runs, and which of its trials have to make way."""
        tickets, obstacles = sharing.tickets(placement), sharing.obstacles(placement)
        reasons = {gang: f"pre-empted by {run}" for gang, run in sharing.preempted.items()}
        for node in (node for node in self.nodes if node.is_vacating):
            reasons |= {slot.gang: f"drained from {node.offer.host}" for slot in node.slots}
        leaving = set()
        for gang, reason in reasons.items():
            if gang.lease and self.steps[gang.step].can_resume:
                if not gang.lease.interruption and gang.lease.trials:
                    self.instruct(Notice(f"{gang.step} {gang.lease.trials[0].label} is {reason}"))
                gang.lease.interruption = f"it was {reason}"
                leaving.add(gang.lease)
        for node in self.nodes:
            node.obstacles = obstacles.get(node, {})
            leases = (slot.gang.lease for slot in node.slots)
            tokens = frozenset(lease.token for lease in leases if lease and lease in leaving)
            if (tickets.get(node), tokens) != (node.ticket, node.leaving_leases):
                node.ticket, node.leaving_leases = tickets.get(node), tokens
                self.instruct(UpdateNode(node))

    def _demands(self, now: float) -> Iterator[Demand]:
        """The demands by priority: one gang for each starved step, then all steps in order."""
        clock, overdue, usual = self.clock(), [], []
        for step in self._running_steps():
            name = step.decisions.plan.name
            avoided = {node for node, until in step.retry_at.items() if clock < until}
            is_overdue = not step.gangs and step.rounds_passed_over >= ROUNDS_OF_PATIENCE
            for request, gangs, missing in self._wants(step, now):
                if missing > 0 and is_overdue:
                    overdue.append((step.rounds_passed_over, Demand(name, request, (), 1, avoided)))
                    missing, is_overdue = missing - 1, False
                usual.append(Demand(name, request, gangs, missing, avoided))
        yield from (demand for _, demand in sorted(overdue, key=lambda each: -each[0]))
        yield from usual

    def _wants(
        self, step: StepShare, now: float
    ) -> Iterator[tuple[ResourceRequest, list[Gang], float]]:
        """Yield (resource request, open gangs, number of gangs missing), largest request first."""
        if (usual := step.decisions.request) is None:
            return
        trials = Counter(step.decisions.larger_requests().values())
        size = step.decisions.plan.max_group_size
        larger = Counter({request: math.ceil(count / size) for request, count in trials.items()})
        clock = self.clock()
        total = step.decisions.demand(now)
        largest_first = sorted(larger.items(), key=lambda each: -each[0].gpus)
        rest = math.inf if total is None else total - larger.total()
        for need, wanted in (*largest_first, (usual, rest)):
            # A larger gang that is no longer needed counts as a usual one until it closes.
            gangs = [g for g in step.gangs if need == (g.request if g.request in larger else usual)]
            yield need, gangs, wanted - sum(not gang.late_slots(clock) for gang in gangs)

    # A slot asks for a trial

    def begin(self, name: str) -> bool:
        """Note that a slot's Dask task has started. Returns whether the slot is still wanted."""
        if slot := self.slots.get(name):
            slot.has_begun = True
        return slot is not None and slot.state is not SlotState.CLOSING

    def claim(self, slot: Slot, now: float) -> None:
        """Note that a slot's runner is ready. A gang that is idle afterwards may `start` a trial.

        A slot makes way for an earlier step or another run at this moment, between two trials.
        """
        gang = slot.gang
        if gang.lease:  # Dask may run a task twice
            self.take_back(gang.lease, "node", "its slot was started twice", now)
        if slot.state is SlotState.CLOSING:
            return
        slot.state = SlotState.IDLE
        if gang.is_new:
            (least, most), clock = TIME_SLICE_SECONDS, self.clock()
            length = STARTS_PER_TIME_SLICE * (clock - gang.opened_at)
            gang.time_slice_ends = clock + min(max(length, least), most)
        if self._is_barred(gang):
            self.close(gang)
        elif self._is_contested:
            self._place(now)

    def start(self, gang: Gang, trial: TrialState, now: float) -> None:
        """Begin an attempt at the trial. If the gang has a lease already, the trial joins it."""
        step = self.steps[gang.step]
        step.decisions.start(trial, gang.slots[0], now)
        self.join(gang, trial)
        self._note_passing_over(step, gang, 1 / step.decisions.plan.group_size_of(trial.work))

    def may_refill(self, lease: Lease) -> bool:
        """Whether new trials may join a fused group. If not, it drains so that its slot closes."""
        gang = lease.gang
        is_first_filling = lease.starts < self.steps[gang.step].decisions.plan.max_group_size
        must_go = self._is_barred(gang) or (gang in self._displaced and not is_first_filling)
        return self.lease(lease.token) is not None and not must_go

    def _note_passing_over(self, starter: StepShare, gang: Gang, share: float) -> None:
        """Add a new trial of `starter` to the starvation count of later steps with larger trials.

        Steps before `starter` need no such count, since they can reserve its resources.
        """
        starter.rounds_passed_over = 0.0
        for step in self._running_steps():
            is_later = step.decisions.plan.position > starter.decisions.plan.position
            request = step.decisions.request if is_later and not step.gangs else None
            if request and request.needs_more_than(gang.request) and gang.is_in_the_way_of(request):
                in_the_way = sum(each.is_in_the_way_of(request) for each in starter.gangs)
                step.rounds_passed_over += share / in_the_way
                self._is_contested |= step.rounds_passed_over >= ROUNDS_OF_PATIENCE

    def found_nothing(self, gang: Gang, now: float) -> None:
        """Handle a gang for which its step has no trial: close it, unless later trials need it."""
        gang.is_new = False
        wants = self._wants(self.steps[gang.step], now)
        if self._is_barred(gang) or any(gang in gangs and short < 0 for _, gangs, short in wants):
            self.close(gang)
