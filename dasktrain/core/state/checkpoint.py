"""A checkpoint: a trial's folder at one moment, and the checksums by which it is recognised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dasktrain.core.state.events import CheckpointSaved
from dasktrain.protocol.attempt_types import Position


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """An immutable snapshot of a trial's folder. The trial's next checkpoint replaces it."""

    name: str
    position: Position
    checksums: Mapping[str, str] | None
    """The SHA-256 of each file; `None` if the checkpoint was stored in format 1."""


def checkpoint_after(earlier: Checkpoint | None, event: CheckpointSaved) -> Checkpoint:
    checksums = None
    if event.changed is not None:
        checksums = {**_checksums_of(earlier), **event.changed}
        for name in event.removed:
            del checksums[name]
    return Checkpoint(event.delivery, Position(event.epoch, event.step, event.flaw), checksums)


def event_for(
    number: int, earlier: Checkpoint | None, new: Checkpoint, part: int | None = None
) -> CheckpointSaved:
    """The event that records `new`. Only changed files are listed, to keep the journal small."""
    before, after = _checksums_of(earlier), _checksums_of(new)
    return CheckpointSaved(
        number=number,
        part=part,
        epoch=new.position.epoch,
        step=new.position.step,
        flaw=new.position.flaw,
        delivery=new.name,
        changed={name: sha256 for name, sha256 in after.items() if before.get(name) != sha256},
        removed=sorted(before.keys() - after.keys()),
    )


def _checksums_of(checkpoint: Checkpoint | None) -> Mapping[str, str]:
    return (checkpoint and checkpoint.checksums) or {}
