"""What the dispatcher asks the master to do."""

from __future__ import annotations

from dataclasses import dataclass

from dasktrain.core.slots import Lease, Slot


@dataclass(frozen=True)
class OpenSlot:
    """Have the slot's node start a runner, which will then claim trials."""

    slot: Slot


@dataclass(frozen=True)
class CloseSlot:
    """The slot gets no more trials. Tell the dispatcher once it has ended."""

    slot: Slot
    kill: bool
    """The runner is busy and has to be killed. An idle runner ends when its claim is refused."""


@dataclass(frozen=True)
class LeaseEnded:
    """Whatever else arrives with this lease's token is stale."""

    lease: Lease


@dataclass(frozen=True)
class Notice:
    """Something for the user to read. The same notice may come many times."""

    text: str
    only_for_the_log: bool = False


Instruction = OpenSlot | CloseSlot | LeaseEnded | Notice
