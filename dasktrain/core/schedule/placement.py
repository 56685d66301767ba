"""Which step is to have which cores and cards, worked out anew each time from what is open now.

"Room" means cores and cards. The layout is how the nodes would be shared if no trial had to end
first. It starts out empty, and the steps bid for it in order of priority. A bid first books its
open slots, where earlier bids have left them room, and then as many new ones as it still wants.
A new slot whose room is free opens at once. Any other is a reservation: later bids cannot book
that room, so the slots on it close as their trials end, and it is not filled again meanwhile.

Say that step B runs a one-card trial on each of four cards when step A, which comes first, bids
for a two-card slot. A books cards 0 and 1. They are not free, so nothing opens. B then finds room
in the layout only for its slots on cards 2 and 3, and its other two close when they next ask for
a trial. Once both have ended, the same bid of A finds its room free, and opens.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dasktrain.core.slots import Gang, NodeState, Shape
from dasktrain.protocol.wire import WHOLE_CARD, Offer


class Room:
    """What is left of a node's cores, and of each of its cards."""

    def __init__(self, offer: Offer) -> None:
        self.cores = offer.cpus
        self.cards = dict.fromkeys(offer.gpu_ids, WHOLE_CARD)

    def holds(self, shape: Shape, cards: Iterable[str]) -> bool:
        return self.cores >= shape.cpus and all(self.cards[card] >= shape.share for card in cards)

    def cards_with_room(self, shape: Shape) -> list[str]:
        """The emptiest first, so that trials share a card only once all cards are in use."""
        fitting = (card for card, left in self.cards.items() if left >= shape.share)
        return sorted(fitting, key=lambda card: -self.cards[card])

    def has_a_slot(self, shape: Shape) -> bool:
        return self.cores >= shape.cpus and len(self.cards_with_room(shape)) >= shape.cards

    def book(self, shape: Shape, cards: Iterable[str]) -> None:
        self.cores -= shape.cpus
        for card in cards:
            self.cards[card] -= shape.share

    def fill(self, shape: Shape, most: float) -> int:
        """Book as many slots as fit, up to `most`, and return how many that was."""
        count = 0
        while count < most and self.has_a_slot(shape):
            self.book(shape, self.cards_with_room(shape)[: shape.cards])
            count += 1
        return count


@dataclass(frozen=True)
class Bid:
    step: str
    shape: Shape
    gangs: Sequence[Gang]
    """The step's gangs, less the closing ones."""
    missing: float
    """How many more gangs the step could use. It may be infinite."""
    avoided: Container[NodeState] = ()
    """Nodes on which one of the step's slots has just failed."""


class Place(NamedTuple):
    node: NodeState
    cards: tuple[str, ...]


@dataclass
class Placement:
    to_open: list[tuple[Bid, list[Place]]] = field(default_factory=list)
    to_close: list[Gang] = field(default_factory=list)
    displaced: set[Gang] = field(default_factory=set)
    """Those that are to close once their trials have ended."""
    has_reservations: bool = False


def place(nodes: Iterable[NodeState], bids: Sequence[Bid], clock: float) -> Placement:
    """What to open and close now. `bids` has the highest priority first."""
    owners: dict[str, NodeState] = {}
    rooms = {node: _Rooms(node, clock, owners) for node in nodes}
    _note_cards_of_others(rooms.values())
    placement = Placement()
    for bid in bids:
        for gang in sorted(bid.gangs, key=lambda gang: not gang.keeps_its_room):
            if all(rooms[s.node].layout_holds(gang.shape, s.cards) for s in gang.slots):
                for slot in gang.slots:
                    rooms[slot.node].book_in_layout(gang.shape, slot.cards)
            elif gang.keeps_its_room:
                placement.displaced.add(gang)
            else:
                placement.to_close.append(gang)
        usable = [rooms[n] for n in rooms if n.serves(bid.step) and n not in bid.avoided]
        added = 0
        while added < bid.missing and (places := _best_places(usable, bid.shape)):
            is_free = all(rooms[node].free.holds(bid.shape, cards) for node, cards in places)
            for node, cards in places:
                rooms[node].book_new(bid.shape, cards, opens=is_free)
            if is_free:
                placement.to_open.append((bid, places))
            else:
                placement.has_reservations = True
            added += 1
    return placement


class _Rooms:
    """One node's room, counted in three ways."""

    def __init__(self, node: NodeState, clock: float, owners: dict[str, NodeState]) -> None:
        """`owners` is shared by all nodes: for each card's name, who has it in the layout.

        Workers of one machine may offer the same cards, and only one of them can lock each.
        """
        self.node, self._owners = node, owners
        self.layout = Room(node.offer)
        """What the bids so far have left."""
        self.free = Room(node.offer)
        """What no slot holds."""
        self.soon_free = Room(node.offer)
        """What can be had without waiting for a trial to end."""
        self._ruled_out = {card for card, (until, _) in node.busy_cards.items() if clock < until}
        self._ruled_out.update(node.broken_cards)
        for slot in node.slots:
            self.free.book(slot.gang.shape, slot.cards)
            if slot.gang.keeps_its_room:
                self.soon_free.book(slot.gang.shape, slot.cards)

    def best_place(
        self, shape: Shape, taken: Container[str]
    ) -> tuple[tuple[int, ...], Place] | None:
        """The place in the layout that is nearest to being free, with a key to rank nodes by.

        `taken` are the names of the cards that the gang has on its other nodes.
        """
        if self.layout.cores < shape.cpus:
            return None
        cards = [card for card in self.layout.cards_with_room(shape) if self._may_use(card, taken)]
        if len(cards) < shape.cards:
            return None
        soon, free, share = self.soon_free, self.free, shape.share
        cards.sort(key=lambda card: (soon.cards[card] < share, -free.cards[card]))
        chosen = tuple(cards[: shape.cards])
        room_left = free.cores // shape.cpus
        if chosen:
            room_left = min(room_left, sum(n // share for n in free.cards.values()) // len(chosen))
        distance = (
            not free.holds(shape, chosen),
            sum(soon.cards[card] < share for card in chosen),
            max(0, shape.cpus - soon.cores),
            -room_left,  # which spreads a step over the nodes
        )
        return distance, Place(self.node, chosen)

    def _may_use(self, card: str, taken: Container[str]) -> bool:
        is_taken = self.node.name_of(card) in taken or self._is_anothers(card)
        return card not in self._ruled_out and not is_taken

    def _is_anothers(self, card: str) -> bool:
        return self._owners.get(self.node.name_of(card), self.node) is not self.node

    def layout_holds(self, shape: Shape, cards: Sequence[str]) -> bool:
        return self.layout.holds(shape, cards) and not any(map(self._is_anothers, cards))

    def book_in_layout(self, shape: Shape, cards: Sequence[str]) -> None:
        self.layout.book(shape, cards)
        self._owners.update(dict.fromkeys(map(self.node.name_of, cards), self.node))

    def book_new(self, shape: Shape, cards: Sequence[str], *, opens: bool) -> None:
        self.book_in_layout(shape, cards)
        self.soon_free.book(shape, cards)
        if opens:
            self.free.book(shape, cards)


def _note_cards_of_others(nodes: Collection[_Rooms]) -> None:
    """No part of a card is free for a node while a slot of another node is on it."""
    slots = [slot for rooms in nodes for slot in rooms.node.slots]
    holders = {slot.node.name_of(card): slot.node for slot in slots for card in slot.cards}
    kept = {s.node.name_of(card) for s in slots if s.gang.keeps_its_room for card in s.cards}
    for rooms in nodes:
        for card in rooms.node.offer.gpu_ids:
            if holders.get(name := rooms.node.name_of(card), rooms.node) is not rooms.node:
                rooms.free.cards[card] = 0
                rooms.soon_free.cards[card] = 0 if name in kept else WHOLE_CARD


def _best_places(nodes: Iterable[_Rooms], shape: Shape) -> list[Place]:
    """A place on each of `shape.nodes` nodes, or none at all."""
    candidates, places = list(nodes), list[Place]()
    while len(places) < shape.nodes:
        taken = {node.name_of(card) for node, cards in places for card in cards}
        found = list(filter(None, (node.best_place(shape, taken) for node in candidates)))
        if len(places) + len(found) < shape.nodes:
            return []
        places.append(min(found, key=lambda each: each[0])[1])
        candidates = [rooms for rooms in candidates if rooms.node is not places[-1].node]
    return places
