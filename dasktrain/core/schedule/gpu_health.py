"""Which GPUs are broken. That is known by GPU, since several nodes may offer the same one."""

from __future__ import annotations

from collections.abc import Iterable

from dasktrain.core.slots import NodeState


class BrokenGpus:
    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}
        """By each GPU's name: what to call it, and the cause."""

    def add(self, node: NodeState, gpu: str, cause: str) -> bool:
        """Returns whether that is news."""
        name = node.name_of(gpu)
        is_new = name not in self._found
        self._found.setdefault(name, (f"GPU {gpu} of {node.offer.host}", cause))
        return is_new

    def mark_on(self, nodes: Iterable[NodeState]) -> None:
        for node in nodes:
            found = {gpu: self._found.get(node.name_of(gpu)) for gpu in node.offer.gpu_ids}
            node.broken_gpus = {gpu: entry[1] for gpu, entry in found.items() if entry}

    def describe_broken(self) -> list[str]:
        return [f"{gpu} was ruled out: {cause}" for gpu, cause in self._found.values()]
