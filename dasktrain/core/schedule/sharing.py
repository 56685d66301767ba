"""A run's side of sharing machines with other runs: its tickets, and what the allotment leaves it.

A run cannot know on which machine its next trials will get GPUs. So it first asks the allotment
what each machine would give it, places its slots on those GPUs, and then posts only the wants that
it has used or that are still unmet. One trial thus never pre-empts a trial on every machine.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from dasktrain.core.schedule.allotment import Handover, allot
from dasktrain.core.schedule.placement import Access, Demand, Placement
from dasktrain.core.schedule.pool import SlotPool
from dasktrain.core.slots import Gang, NodeState, Slot, SlotState
from dasktrain.protocol.node_messages import per_gpu
from dasktrain.protocol.tickets import Hold, Machine, Stops, Ticket, Want


@dataclass
class _Wish:
    """A want, with the demand and the node that it is for."""

    demand: Demand
    node: NodeState
    want: Want
    granted: int = 0
    """How many GPUs the allotment would give it."""


@dataclass
class _Site:
    """The run's nodes on one machine."""

    machine: Machine
    occupied: dict[str, str]
    """The GPUs that no ticket can claim, each with what uses it."""
    nodes: list[NodeState] = field(default_factory=list)
    wishes: list[_Wish] = field(default_factory=list)

    @property
    def slots(self) -> Iterator[Slot]:
        return (slot for node in self.nodes for slot in node.slots if slot.gpu_ids)


class Sharing:
    """The run's standing on all its machines, at one moment."""

    def __init__(self, pool: SlotPool, demands: Sequence[Demand]) -> None:
        self._pool, self._demands = pool, demands
        self.access = Access()
        self.preempted: dict[Gang, str] = {}
        """The gangs whose GPUs a higher priority takes or another run has, each with that run."""
        self.is_contested = False
        """Whether another run waits for GPUs on one of the machines."""
        self._sites: dict[str, _Site] = {}
        self._priority = pool.pipeline.priority if pool.pipeline else 0
        uses_busy_gpus = pool.pipeline and pool.pipeline.use_busy_gpus
        for node in pool.nodes:
            if machine := node.machine:
                site = self._sites.setdefault(machine.name, _Site(machine, {**machine.suspended}))
                site.nodes.append(node)
                # A node knows only the programs on the GPUs that it offers.
                site.occupied |= {} if uses_busy_gpus else machine.programs
        self._demand_of = {gang: demand for demand in demands for gang in demand.gangs}
        self._fitting = {demand: self._nodes_for(demand) for demand in demands}
        self._starved = self._starved_demands()
        in_all = _count_gpus(pool.slots.values())
        for site in self._sites.values():
            site.wishes = [wish for node in site.nodes for wish in self._wishes(site, node)]
            site.wishes.sort(key=lambda wish: demands.index(wish.demand))
            self._ask(site, in_all)

    def tickets(self, placement: Placement) -> dict[NodeState, Ticket]:
        """The tickets that one node of each machine posts, once `placement` is carried out."""
        in_all = _count_gpus(self._pool.slots.values())  # with the slots just opened
        opened = Counter(demand for demand, _ in placement.to_open)
        placed = opened + Counter(demand for demand, _ in placement.reserved)
        tickets, obstacles = {}, self.obstacles(placement)
        for site in self._sites.values():
            wants = []
            for wish in site.wishes:
                want, demand = wish.want, wish.demand
                used, awaited = placement.gpus_for(demand, wish.node)
                count = math.ceil(awaited / want.size)
                if placed[demand] < demand.missing and used >= wish.granted:
                    count = max(count, want.count - (used - awaited) // want.size)
                is_starved = want.is_starved and not opened[demand]
                wants.append(replace(want, count=count, is_starved=is_starved))
            ticket = self._ticket(site, [want for want in wants if want.count], in_all)
            is_waiting = any(node in obstacles for node in site.nodes)
            if ticket.holds or ticket.wants or is_waiting:
                tickets[site.nodes[0]] = replace(ticket, is_waiting=is_waiting)
        return tickets

    def obstacles(self, placement: Placement) -> dict[NodeState, dict[str, str]]:
        """By node, the GPUs that a step still waits for, each with who else has it or gets it."""
        opened = Counter(demand for demand, _ in placement.to_open)
        found: dict[NodeState, dict[str, str]] = defaultdict(dict)
        for demand in self._demands:
            if demand.missing > opened[demand]:
                for node, gpu, user in self.in_the_way_of(demand):
                    found[node][gpu] = user
        return found

    def in_the_way_of(self, demand: Demand) -> Iterator[tuple[NodeState, str, str]]:
        """Yield (node, GPU, who has it or gets it) for each GPU of others that suits a demand."""
        for node in self._fitting[demand]:
            users, suitable = self.access.users[node], demand.request.suitable_gpus(node.offer)
            own = {gpu for slot in node.slots for gpu in slot.gpu_ids} if users else ()
            yield from ((node, g, users[g]) for g in suitable if g in users and g not in own)

    # What the run holds and wants

    def _nodes_for(self, demand: Demand) -> set[NodeState]:
        request, nodes = demand.request, self._pool.nodes
        fitting = {n for n in nodes if n.serves(demand.step) and request.slots_on(n.offer)}
        return fitting if request.gpu_count and len(fitting) >= request.nodes else set()

    def _starved_demands(self) -> list[Demand]:
        """The first demand if its step has no GPU, or all demands if the run has none."""
        active = [d for d in self._demands if (d.gangs or d.missing > 0) and self._fitting[d]]
        has_gpus = [bool(self._pool.steps[demand.step].gangs) for demand in active]
        return active if not any(has_gpus) else [] if has_gpus[0] else active[:1]

    def _wishes(self, site: _Site, node: NodeState) -> Iterator[_Wish]:
        clock = self._pool.clock()
        cores, unusable = node.offer.cpus, node.unusable_gpus(clock)
        for demand in self._demands:
            request = demand.request
            gangs = [slot.gang for slot in node.slots if self._demand_of.get(slot.gang) is demand]
            cores -= sum(gang.request.cpus for gang in gangs)
            # A late gang counts as missing, but another one on its node would be just as slow.
            late = sum(any(slot.node is node for slot in gang.late_slots(clock)) for gang in gangs)
            most = min(demand.missing - late, cores // request.cpus)
            if most < 1 or node in demand.avoided or node not in self._fitting[demand]:
                continue
            usable = (gpu for gpu in request.suitable_gpus(node.offer) if gpu not in unusable)
            names = tuple(n for n in map(node.lock_name, usable) if n not in site.occupied)
            size = request.gpu_count
            if count := min(math.ceil(most / per_gpu(request.gpus)), len(names) // size):
                yield _Wish(demand, node, Want(names, size, count, demand in self._starved))

    def _ticket(self, site: _Site, wants: Sequence[Want], in_all: int) -> Ticket:
        """`in_all` is the number of GPUs that the run holds at this moment, on all machines."""
        pool, by_gpus = self._pool, defaultdict(list)
        for slot in site.slots:
            by_gpus[tuple(map(slot.node.lock_name, slot.gpu_ids))].append(slot)
        waiting = next(
            iter(self._starved or [w.demand for w in site.wishes] or self._demands), None
        )
        return replace(
            pool.owner,
            priority=self._priority,
            holds=tuple(self._hold(gpus, slots) for gpus, slots in by_gpus.items()),
            wants=tuple(wants),
            since=(pool.steps[waiting.step].waits_since or 0) if waiting else 0,
            nodes=waiting.request.nodes if waiting else 1,
            elsewhere=in_all - _count_gpus(site.slots),
        )

    def _hold(self, gpus: tuple[str, ...], slots: Sequence[Slot]) -> Hold:
        labels = []
        for gang in (slot.gang for slot in slots):
            labels += [f"{gang.step} {t.label}" for t in gang.lease.trials] if gang.lease else []
            labels += [f"{gang.step}, starting"] if gang.is_new else []
        label = labels[0] if labels else ""
        label += f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        return Hold(gpus, max(map(self._stops, slots)), len(labels), label)

    def _stops(self, slot: Slot) -> Stops:
        lease = slot.gang.lease
        if lease is None:
            return Stops.ALREADY if slot.state is SlotState.CLOSING else Stops.ON_REQUEST
        if not self._pool.steps[slot.gang.step].can_resume:
            return Stops.AT_THE_END
        if lease.token in slot.gang.slots[0].node.saving_leases:
            return Stops.ON_REQUEST
        has_saved = all(trial.checkpoint for trial in lease.trials)
        return Stops.AT_A_CHECKPOINT if has_saved else Stops.AT_THE_END

    # What the others leave it

    def _ask(self, site: _Site, in_all: int) -> None:
        run, machine = self._pool.owner.run, site.machine
        others = [ticket for ticket in machine.tickets if ticket.run != run]
        if not (others or site.occupied):
            return
        self.is_contested |= any(ticket.wants for ticket in others)
        own = self._ticket(site, [wish.want for wish in site.wishes], in_all)
        promised, given_up = allot([*others, own])
        holds = {gpu: (each, hold) for each in others for hold in each.holds for gpu in hold.gpus}
        takers = {gpu: each.ticket for gpu, each in promised.items() if each.ticket is not own}
        for promise in promised.values():
            if promise.ticket is own:
                site.wishes[promise.want].granted += 1
        for node in site.nodes:
            users, delays = self.access.users[node], self.access.delays[node]
            for gpu in node.offer.gpu_ids:
                name = node.lock_name(gpu)
                if name in site.occupied:
                    users[gpu] = site.occupied[name]
                elif name in holds:
                    holder, hold = holds[name]
                    users[gpu] = str(holder)
                    if name in promised and name not in takers:
                        is_lower = holder.priority < own.priority or hold.stops is Stops.ALREADY
                        delays[gpu] = hold.stops if is_lower else len(Stops)
                elif name in takers:
                    users[gpu] = str(takers[name])
        for slot in site.slots:
            for name in (name for name in map(slot.node.lock_name, slot.gpu_ids) if name in takers):
                self._give_up(slot.gang, given_up.get(name), takers[name])
            # Without a Dask thread, a slot never gets as far as the lock that would turn it back.
            if slot.waits_for_a_thread and slot in slot.gang.late_slots(self._pool.clock()):
                for name in holds.keys() & map(slot.node.lock_name, slot.gpu_ids):
                    self.preempted[slot.gang] = str(holds[name][0])

    def _give_up(self, gang: Gang, handover: Handover | None, taker: Ticket) -> None:
        if handover is Handover.PREEMPT:
            self.preempted[gang] = str(taker)
        if handover is not Handover.ROTATE or self._pool.clock() >= gang.time_slice_ends:
            self.access.leaving.add(gang)


def _count_gpus(slots: Iterable[Slot]) -> int:
    staying = (slot for slot in slots if slot.state is not SlotState.CLOSING)
    return len({slot.node.name_of(gpu) for slot in staying for gpu in slot.gpu_ids})
