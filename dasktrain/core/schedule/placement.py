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

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dasktrain.core.slots import Gang, NodeState, ResourceRequest
from dasktrain.protocol.wire import WHOLE_GPU, Offer


class Resources:
    """What is left of a node's cores, and of each of its GPUs."""

    def __init__(self, offer: Offer) -> None:
        self.cores = offer.cpus
        self.gpu_ids = dict.fromkeys(offer.gpu_ids, WHOLE_GPU)

    def holds(self, shape: ResourceRequest, gpu_ids: Iterable[str]) -> bool:
        return self.cores >= shape.cpus and all(self.gpu_ids[gpu] >= shape.share for gpu in gpu_ids)

    def gpus_with_capacity(self, shape: ResourceRequest) -> list[str]:
        """The GPUs that fit the request, emptiest first, so that trials share only if they must."""
        fitting = (gpu for gpu, left in self.gpu_ids.items() if left >= shape.share)
        return sorted(fitting, key=lambda gpu: -self.gpu_ids[gpu])

    def has_a_slot(self, shape: ResourceRequest) -> bool:
        return self.cores >= shape.cpus and len(self.gpus_with_capacity(shape)) >= shape.gpu_ids

    def book(self, shape: ResourceRequest, gpu_ids: Iterable[str]) -> None:
        self.cores -= shape.cpus
        for gpu in gpu_ids:
            self.gpu_ids[gpu] -= shape.share

    def fill(self, shape: ResourceRequest, most: float) -> int:
        """Book as many slots as fit, up to `most`, and return how many that was."""
        count = 0
        while count < most and self.has_a_slot(shape):
            self.book(shape, self.gpus_with_capacity(shape)[: shape.gpu_ids])
            count += 1
        return count


@dataclass(frozen=True)
class Bid:
    """One step's demand for gangs with one resource request."""

    step: str
    shape: ResourceRequest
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
class Placement:
    to_open: list[tuple[Bid, list[Place]]] = field(default_factory=list)
    to_close: list[Gang] = field(default_factory=list)
    displaced: set[Gang] = field(default_factory=set)
    """The gangs that are to close once their running trials have ended."""
    has_reservations: bool = False


def place(nodes: Iterable[NodeState], bids: Sequence[Bid], clock: float) -> Placement:
    """Decide which gangs to open and close now. `demands` has the highest priority first."""
    owners: dict[str, NodeState] = {}
    rooms = {node: _Rooms(node, clock, owners) for node in nodes}
    _note_gpus_of_others(rooms.values())
    placement = Placement()
    for bid in bids:
        for gang in sorted(bid.gangs, key=lambda gang: not gang.keeps_its_room):
            if all(rooms[s.node].layout_holds(gang.shape, s.gpu_ids) for s in gang.slots):
                for slot in gang.slots:
                    rooms[slot.node].book_in_layout(gang.shape, slot.gpu_ids)
            elif gang.keeps_its_room:
                placement.displaced.add(gang)
            else:
                placement.to_close.append(gang)
        usable = [rooms[n] for n in rooms if n.serves(bid.step) and n not in bid.avoided]
        added = 0
        while added < bid.missing and (places := _best_places(usable, bid.shape)):
            is_free = all(rooms[node].free.holds(bid.shape, gpu_ids) for node, gpu_ids in places)
            for node, gpu_ids in places:
                rooms[node].book_new(bid.shape, gpu_ids, opens=is_free)
            if is_free:
                placement.to_open.append((bid, places))
            else:
                placement.has_reservations = True
            added += 1
    return placement


class _Rooms:
    """One node's cores and GPUs: in the layout, free now, and free soon."""

    def __init__(self, node: NodeState, clock: float, owners: dict[str, NodeState]) -> None:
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
        self._ruled_out = {gpu for gpu, (until, _) in node.busy_gpus.items() if clock < until}
        self._ruled_out.update(node.broken_gpus)
        for slot in node.slots:
            self.free.book(slot.gang.shape, slot.gpu_ids)
            if slot.gang.keeps_its_room:
                self.soon_free.book(slot.gang.shape, slot.gpu_ids)

    def best_place(
        self, shape: ResourceRequest, taken: Container[str]
    ) -> tuple[tuple[int, ...], Place] | None:
        """The place in the layout that is nearest to being free, with a key to rank nodes by.

        `taken` has the names of the GPUs that the gang holds on its other nodes.
        """
        if self.layout.cores < shape.cpus:
            return None
        gpu_ids = [
            gpu for gpu in self.layout.gpus_with_capacity(shape) if self._may_use(gpu, taken)
        ]
        if len(gpu_ids) < shape.gpu_ids:
            return None
        soon, free, share = self.soon_free, self.free, shape.share
        gpu_ids.sort(key=lambda gpu: (soon.gpu_ids[gpu] < share, -free.gpu_ids[gpu]))
        chosen = tuple(gpu_ids[: shape.gpu_ids])
        room_left = free.cores // shape.cpus
        if chosen:
            room_left = min(
                room_left, sum(n // share for n in free.gpu_ids.values()) // len(chosen)
            )
        distance = (
            not free.holds(shape, chosen),
            sum(soon.gpu_ids[gpu] < share for gpu in chosen),
            max(0, shape.cpus - soon.cores),
            -room_left,  # spreads a step over the nodes
        )
        return distance, Place(self.node, chosen)

    def _may_use(self, gpu: str, taken: Container[str]) -> bool:
        is_taken = self.node.name_of(gpu) in taken or self._is_anothers(gpu)
        return gpu not in self._ruled_out and not is_taken

    def _is_anothers(self, gpu: str) -> bool:
        return self._owners.get(self.node.name_of(gpu), self.node) is not self.node

    def layout_holds(self, shape: ResourceRequest, gpu_ids: Sequence[str]) -> bool:
        return self.layout.holds(shape, gpu_ids) and not any(map(self._is_anothers, gpu_ids))

    def book_in_layout(self, shape: ResourceRequest, gpu_ids: Sequence[str]) -> None:
        self.layout.book(shape, gpu_ids)
        self._owners.update(dict.fromkeys(map(self.node.name_of, gpu_ids), self.node))

    def book_new(self, shape: ResourceRequest, gpu_ids: Sequence[str], *, opens: bool) -> None:
        self.book_in_layout(shape, gpu_ids)
        self.soon_free.book(shape, gpu_ids)
        if opens:
            self.free.book(shape, gpu_ids)


def _note_gpus_of_others(nodes: Collection[_Rooms]) -> None:
    """Mark a GPU as taken for a node while a slot of another node is using that GPU."""
    slots = [slot for rooms in nodes for slot in rooms.node.slots]
    holders = {slot.node.name_of(gpu): slot.node for slot in slots for gpu in slot.gpu_ids}
    kept = {s.node.name_of(gpu) for s in slots if s.gang.keeps_its_room for gpu in s.gpu_ids}
    for rooms in nodes:
        for gpu in rooms.node.offer.gpu_ids:
            if holders.get(name := rooms.node.name_of(gpu), rooms.node) is not rooms.node:
                rooms.free.gpu_ids[gpu] = 0
                rooms.soon_free.gpu_ids[gpu] = 0 if name in kept else WHOLE_GPU


def _best_places(nodes: Iterable[_Rooms], shape: ResourceRequest) -> list[Place]:
    """A place on each of `request.nodes` nodes, or an empty list if there are too few."""
    candidates, places = list(nodes), list[Place]()
    while len(places) < shape.nodes:
        taken = {node.name_of(gpu) for node, gpu_ids in places for gpu in gpu_ids}
        found = list(filter(None, (node.best_place(shape, taken) for node in candidates)))
        if len(places) + len(found) < shape.nodes:
            return []
        places.append(min(found, key=lambda each: each[0])[1])
        candidates = [rooms for rooms in candidates if rooms.node is not places[-1].node]
    return places
