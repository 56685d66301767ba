"""The master's list of its nodes, for `status`. It is of the moment, so it is no event."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from dasktrain import disk
from dasktrain.store.layout import RunFolder


@dataclass(frozen=True)
class NodeEntry:
    name: str
    offer: str = ""
    """Its cores and GPUs; empty for a host or worker that has not become a node."""
    trials: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why it is unused, wholly or in part."""


@dataclass(frozen=True)
class NodeList:
    nodes: list[NodeEntry] = field(default_factory=list)
    broken_gpus: list[str] = field(default_factory=list)

    def write(self, folder: RunFolder) -> None:
        if self == NodeList():
            folder.node_list.unlink(missing_ok=True)
        else:
            disk.write(folder.node_list, json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: RunFolder) -> NodeList:
        try:
            data = json.loads(folder.node_list.read_text())
        except (FileNotFoundError, ValueError):  # a power cut may have emptied it
            return cls()
        return cls([NodeEntry(**entry) for entry in data["nodes"]], data["broken_gpus"])
