"""The tickets by which the runs on one machine tell each other which GPUs they hold and want.

Tickets are JSON files that other users and other versions read. Add only fields with defaults.
A GPU is named as in its lock file, which is the same for every process of the machine.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

MAX_PRIORITY = 1_000_000


class Stops(IntEnum):
    """When a slot can give up its GPUs without losing work, from soonest to latest."""

    ALREADY = 0
    ON_REQUEST = 1
    AT_A_CHECKPOINT = 2
    AT_THE_END = 3


@dataclass(frozen=True)
class Hold:
    """GPUs that a run holds, and can only give up together."""

    gpus: tuple[str, ...]
    stops: Stops
    trials: int = 0
    """How many trials run or start on the GPUs. It is 0 between two trials."""
    label: str = ""
    """What the GPUs do, such as `search #3`."""


@dataclass(frozen=True)
class Want:
    """A wish for `count` more sets of `size` GPUs each, from among `gpus`."""

    gpus: tuple[str, ...]
    size: int = 1
    count: int = 1
    is_starved: bool = False
    """Whether the wish is for a step that has no GPU on any machine."""


@dataclass(frozen=True)
class Ticket:
    """One run's share of one machine."""

    run: str
    """An id that each start of a master draws anew."""
    user: str = ""
    folder: str = ""
    priority: int = 0
    holds: tuple[Hold, ...] = ()
    wants: tuple[Want, ...] = ()
    since: float = 0
    """When the waiting step began, or last gave up a GPU. This is equal on all machines."""
    nodes: int = 1
    """How many sets of GPUs one trial of the starved step needs."""
    is_waiting: bool = False
    """Whether the run could use GPUs that others have here, even if it can claim none."""
    elsewhere: int = 0
    """How many GPUs the run holds on other machines."""

    def __str__(self) -> str:
        return f"{self.user}'s run {self.folder} (priority {self.priority})"


@dataclass(frozen=True)
class Machine:
    """What a node sees of the other users of its machine's GPUs."""

    name: str
    """An id that is equal for all the nodes that share GPU locks."""
    tickets: tuple[Ticket, ...] = ()
    programs: Mapping[str, str] = field(default_factory=dict)
    """The GPUs that other programs use, each with the program."""
    suspended: Mapping[str, str] = field(default_factory=dict)
    """The GPUs of the runs that no longer renew their tickets, each with the run."""
