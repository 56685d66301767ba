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
    """Its cores and cards; empty for a host or worker that has not become a node."""
    trials: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why it is unused, wholly or in part."""


@dataclass(frozen=True)
class Roster:
    nodes: list[NodeEntry] = field(default_factory=list)
    broken_cards: list[str] = field(default_factory=list)

    def write(self, folder: RunFolder) -> None:
        if self == Roster():
            folder.roster.unlink(missing_ok=True)
        else:
            disk.write(folder.roster, json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: RunFolder) -> Roster:
        try:
            data = json.loads(folder.roster.read_text())
        except (FileNotFoundError, ValueError):  # a power cut may have emptied it
            return cls()
        return cls([NodeEntry(**entry) for entry in data["nodes"]], data["broken_cards"])
