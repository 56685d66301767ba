"""Several models saved as one: those of a trial's folds and seeds, or of an ensemble.

The saved model is a folder, with a subfolder for each member and `members.json` to list them.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.protocol.trial_files import MODEL_FILE, inside

MEMBERS = "members.json"


@dataclass(frozen=True, kw_only=True)
class Member:
    name: str
    share: float
    """The member's weight in the mean of all members' outputs. The shares add up to 1."""
    desc: Mapping[str, Any]
    weights: Path
    folder: Path
    """The folder of the member's `model.json`, if the member has one."""

    @property
    def fold(self) -> int | None:
        return self.desc.get("fold")


def has_members(weights: Path) -> bool:
    return (weights / MEMBERS).is_file()


def members_of(desc: Mapping[str, Any], weights: Path, folder: Path) -> list[Member]:
    """The members of a record's saved model. A single model is its own only member."""
    if not has_members(weights):
        return [Member(name="", share=1.0, desc=desc, weights=weights, folder=folder)]
    return [
        Member(
            name=entry["name"],
            share=entry["share"],
            desc=entry["desc"],
            weights=inside(weights, entry["weights"]),
            folder=inside(weights, entry["weights"]).parent,
        )
        for entry in json.loads((weights / MEMBERS).read_bytes())
    ]


def save_members(members: Sequence[Member], target: Path) -> None:
    """Write the members to the folder `target` atomically, using hard links where possible."""
    with disk.replacing(target, durable=True) as partial:
        entries = []
        for member in members:
            weights = f"{member.name}/{member.weights.name}"
            disk.link_or_copy(member.weights, partial / weights)
            if (about := member.folder / MODEL_FILE).is_file():
                disk.link_or_copy(about, partial / member.name / MODEL_FILE)
            entry = {"name": member.name, "share": member.share, "weights": weights}
            entries.append(entry | {"desc": member.desc})
        (partial / MEMBERS).write_text(json.dumps(entries, indent=2))


def scaled(members: Sequence[Member], total: float) -> list[Member]:
    """The members, with shares that add up to `total`."""
    factor = total / sum(member.share for member in members)
    return [dataclasses.replace(member, share=member.share * factor) for member in members]
