"""Which cards are broken. That is known by card, since several nodes may offer the same one."""

from __future__ import annotations

from collections.abc import Iterable

from dasktrain.core.slots import NodeState


class BrokenCards:
    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}
        """By each card's name: what to call it, and the cause."""

    def add(self, node: NodeState, card: str, cause: str) -> bool:
        """Returns whether that is news."""
        name = node.name_of(card)
        is_new = name not in self._found
        self._found.setdefault(name, (f"GPU {card} of {node.offer.host}", cause))
        return is_new

    def mark_on(self, nodes: Iterable[NodeState]) -> None:
        for node in nodes:
            found = {card: self._found.get(node.name_of(card)) for card in node.offer.gpu_ids}
            node.broken_cards = {card: entry[1] for card, entry in found.items() if entry}

    def describe_broken(self) -> list[str]:
        return [f"{card} was ruled out: {cause}" for card, cause in self._found.values()]
