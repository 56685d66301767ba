"""The master's list of nodes, for `status`. The list is transient, so it is not journaled."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from dasktrain import disk
from dasktrain.store.layout import RunFolder


@dataclass(frozen=True)
class NodeEntry:
    name: str
    offer: str = ""
    """The node's cores and GPUs; empty for a host or worker that has not become a node."""
    trials: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why the node, or some of its resources, are unused."""


@dataclass(frozen=True)
class NodeList:
    nodes: list[NodeEntry] = field(default_factory=list)
    broken_gpus: list[str] = field(default_factory=list)

    def write(self, folder: RunFolder) -> None:
        if self == NodeList():
            folder.node_list.unlink(missing_ok=True)
        else:
            data = {"nodes": list(map(asdict, self.nodes)), "broken_cards": self.broken_gpus}
            disk.write(folder.node_list, json.dumps(data))

    @classmethod
    def read(cls, folder: RunFolder) -> NodeList:
        try:
            data = json.loads(folder.node_list.read_text())
        except (FileNotFoundError, ValueError):  # a power cut may have emptied the file
            return cls()
        return cls([NodeEntry(**entry) for entry in data["nodes"]], data["broken_cards"])
