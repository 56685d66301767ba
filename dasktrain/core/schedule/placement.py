"""Placing the steps' slots on the nodes' cores and GPUs. Each call starts from the open slots.

The *layout* is how the nodes would be shared if no trial had to end first. Steps book it in order
of priority: first their open slots, where those still fit, and then the new ones that they want. A
new slot whose resources are free opens at once. Any other is a reservation: later steps cannot book
those resources, so the slots on them close as their trials end.

Say that step B runs a one-GPU trial on each of four GPUs when step A, which comes first, asks for a
two-GPU slot. A books GPUs 0 and 1. They are not free, so nothing opens. Only B's slots on GPUs 2
and 3 now fit into the layout, so its other two close when they next ask for a trial. Once both have
ended, A finds its GPUs free, and its slot opens.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dasktrain.core.slots import Gang, NodeState, ResourceRequest
from dasktrain.protocol.node_messages import WHOLE_GPU, Offer


class Resources:
    """What is left of a node's cores, and of each of its GPUs."""

    def __init__(self, offer: Offer) -> None:
        self.cores = offer.cpus
        self.gpus = dict.fromkeys(offer.gpu_ids, WHOLE_GPU)

    def holds(self, request: ResourceRequest, gpu_ids: Iterable[str]) -> bool:
        return self.cores >= request.cpus and all(
            self.gpus[gpu] >= request.share for gpu in gpu_ids
        )

    def gpus_with_capacity(self, request: ResourceRequest) -> list[str]:
        """The GPUs that fit the request, emptiest first, so that trials share only if they must."""
        fitting = (gpu for gpu, left in self.gpus.items() if left >= request.share)
        return sorted(fitting, key=lambda gpu: -self.gpus[gpu])

    def has_a_slot(self, request: ResourceRequest) -> bool:
        return (
            self.cores >= request.cpus
            and len(self.gpus_with_capacity(request)) >= request.gpu_count
        )

    def book(self, request: ResourceRequest, gpu_ids: Iterable[str]) -> None:
        self.cores -= request.cpus
        for gpu in gpu_ids:
            self.gpus[gpu] -= request.share

    def fill(self, request: ResourceRequest, most: float) -> int:
        """Book as many slots as fit, up to `most`, and return how many that was."""
        count = 0
        while count < most and self.has_a_slot(request):
            self.book(request, self.gpus_with_capacity(request)[: request.gpu_count])
            count += 1
        return count


@dataclass(frozen=True, eq=False)
class Demand:
    """One step's demand for gangs with one resource request."""

    step: str
    request: ResourceRequest
    gangs: Sequence[Gang]
    """The step's open gangs for this request."""
    missing: float
    """How many more gangs the step could use, which may be infinite."""
    avoided: Container[NodeState] = ()
    """Nodes on which one of the step's slots has just failed."""


class Place(NamedTuple):
    node: NodeState
    gpu_ids: tuple[str, ...]


@dataclass
class Access:
    """What other runs and programs leave of the nodes' GPUs."""

    users: dict[NodeState, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """The GPUs that another has, or gets next, each with who that is."""
    delays: dict[NodeState, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """Those of `users` that this run gets next, each with a rank of how long that will take."""
    leaving: set[Gang] = field(default_factory=set)
    """The gangs whose GPUs go to another run."""


@dataclass
class Placement:
    to_open: list[tuple[Demand, list[Place]]] = field(default_factory=list)
    to_close: list[Gang] = field(default_factory=list)
    displaced: set[Gang] = field(default_factory=set)
    """The gangs that are to close once their running trials have ended."""
    reserved: list[tuple[Demand, list[Place]]] = field(default_factory=list)
    """The gangs that will open once their resources are free."""

    def gpus_for(self, demand: Demand, node: NodeState) -> tuple[int, int]:
        """How many of a node's GPUs a demand's new gangs take, and how many of those they await."""
        opened, reserved = (
            {
                gpu
                for d, places in gangs
                if d is demand
                for n, ids in places
                if n is node
                for gpu in ids
            }
            for gangs in (self.to_open, self.reserved)
        )
        return len(opened | reserved), len(reserved - opened)


def place(
    nodes: Iterable[NodeState], demands: Sequence[Demand], clock: float, access: Access
) -> Placement:
    """Decide which gangs to open and close now. `demands` has the highest priority first."""
    owners: dict[str, NodeState] = {}
    on_node = {node: _NodeResources(node, clock, owners, access) for node in nodes}
    _note_gpus_of_others(on_node.values())
    placement = Placement()
    for demand in demands:
        for gang in sorted(demand.gangs, key=lambda gang: not gang.is_protected):
            fits = all(on_node[s.node].layout_holds(gang.request, s.gpu_ids) for s in gang.slots)
            if fits and gang not in access.leaving:
                for slot in gang.slots:
                    on_node[slot.node].book_in_layout(gang.request, slot.gpu_ids)
            elif gang.is_protected:
                placement.displaced.add(gang)
            else:
                placement.to_close.append(gang)
        usable = [on_node[n] for n in on_node if n.serves(demand.step) and n not in demand.avoided]
        added = 0
        while added < demand.missing and (places := _best_places(usable, demand.request)):
            is_free = all(
                on_node[node].free.holds(demand.request, gpu_ids) for node, gpu_ids in places
            )
            for node, gpu_ids in places:
                on_node[node].book_new(demand.request, gpu_ids, opens=is_free)
            (placement.to_open if is_free else placement.reserved).append((demand, places))
            added += 1
    return placement


class _NodeResources:
    """One node's cores and GPUs: in the layout, free now, and free soon."""

    def __init__(
        self, node: NodeState, clock: float, owners: dict[str, NodeState], access: Access
    ) -> None:
        """`owners`, which all nodes share, maps each GPU's name to its node in the layout.

        Workers of one machine may offer the same GPUs, and only one of them can lock each.
        """
        self.node, self._owners = node, owners
        self.layout = Resources(node.offer)
        """The resources that no step has booked so far."""
        self.free = Resources(node.offer)
        """The resources that no slot holds."""
        self.soon_free = Resources(node.offer)
        """The resources that can be had without waiting for a trial to end."""
        self._delays = access.delays[node]
        self._ruled_out = node.unusable_gpus(clock) | (access.users[node].keys() - self._delays)
        self.free.gpus |= dict.fromkeys(self._delays, 0)
        for slot in node.slots:
            self.free.book(slot.gang.request, slot.gpu_ids)
            if slot.gang.is_protected:
                self.soon_free.book(slot.gang.request, slot.gpu_ids)

    def best_place(
        self, request: ResourceRequest, taken: Container[str]
    ) -> tuple[tuple[int, ...], Place] | None:
        """The node's unbooked GPUs and cores that will be free soonest, and a key to rank nodes.

        `taken` has the names of the GPUs that the gang holds on its other nodes.
        """
        if self.layout.cores < request.cpus or not request.suits(self.node.offer):
            return None
        fitting = self.layout.gpus_with_capacity(request)
        suitable = request.suitable_gpus(self.node.offer)
        gpu_ids = [gpu for gpu in fitting if gpu in suitable and self._may_use(gpu, taken)]
        if len(gpu_ids) < request.gpu_count:
            return None
        soon, free, share = self.soon_free, self.free, request.share
        delays = {gpu: self._delays.get(gpu, 0) for gpu in gpu_ids}
        gpu_ids.sort(key=lambda gpu: (soon.gpus[gpu] < share, -free.gpus[gpu], delays[gpu]))
        chosen = tuple(gpu_ids[: request.gpu_count])
        spare = free.cores // request.cpus
        if chosen:
            spare = min(spare, sum(n // share for n in free.gpus.values()) // len(chosen))
        distance = (
            not free.holds(request, chosen),
            sum(soon.gpus[gpu] < share for gpu in chosen),
            max(0, request.cpus - soon.cores),
            max(map(delays.__getitem__, chosen), default=0),
            sum(free.gpus[gpu] < share for gpu in chosen),
            -spare,  # spreads a step over the nodes
        )
        return distance, Place(self.node, chosen)

    def _may_use(self, gpu: str, taken: Container[str]) -> bool:
        is_taken = self.node.name_of(gpu) in taken or self._has_other_owner(gpu)
        return gpu not in self._ruled_out and not is_taken

    def _has_other_owner(self, gpu: str) -> bool:
        return self._owners.get(self.node.name_of(gpu), self.node) is not self.node

    def layout_holds(self, request: ResourceRequest, gpu_ids: Sequence[str]) -> bool:
        return self.layout.holds(request, gpu_ids) and not any(map(self._has_other_owner, gpu_ids))

    def book_in_layout(self, request: ResourceRequest, gpu_ids: Sequence[str]) -> None:
        self.layout.book(request, gpu_ids)
        self._owners.update(dict.fromkeys(map(self.node.name_of, gpu_ids), self.node))

    def book_new(self, request: ResourceRequest, gpu_ids: Sequence[str], *, opens: bool) -> None:
        self.book_in_layout(request, gpu_ids)
        self.soon_free.book(request, gpu_ids)
        if opens:
            self.free.book(request, gpu_ids)


def _note_gpus_of_others(nodes: Collection[_NodeResources]) -> None:
    """Where several nodes offer the same GPU, mark it as taken on all but the node that uses it."""
    slots = [slot for resources in nodes for slot in resources.node.slots]
    holders = {slot.node.name_of(gpu): slot.node for slot in slots for gpu in slot.gpu_ids}
    kept = {s.node.name_of(gpu) for s in slots if s.gang.is_protected for gpu in s.gpu_ids}
    for resources in nodes:
        for gpu in resources.node.offer.gpu_ids:
            name = resources.node.name_of(gpu)
            if holders.get(name, resources.node) is not resources.node:
                resources.free.gpus[gpu] = 0
                resources.soon_free.gpus[gpu] = 0 if name in kept else WHOLE_GPU


def _best_places(nodes: Iterable[_NodeResources], request: ResourceRequest) -> list[Place]:
    """A node and GPUs for each of the trial's `request.nodes` slots; empty if too few nodes fit."""
    candidates, places = list(nodes), list[Place]()
    while len(places) < request.nodes:
        taken = {node.name_of(gpu) for node, gpu_ids in places for gpu in gpu_ids}
        found = list(filter(None, (node.best_place(request, taken) for node in candidates)))
        if len(places) + len(found) < request.nodes:
            return []
        places.append(min(found, key=lambda each: each[0])[1])
        candidates = [each for each in candidates if each.node is not places[-1].node]
    return places
