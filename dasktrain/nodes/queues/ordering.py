"""Which jobs to submit, which to cancel, and when to stop trying. No I/O and no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dasktrain.core.schedule.placement import Resources
from dasktrain.nodes.provider import Need
from dasktrain.protocol.wire import Offer

Job = TypeVar("Job")

_TRIES = 3
_TRIES_ONCE_PROVEN = 10
_LONGEST_PAUSE = 300.0


@dataclass(frozen=True)
class PartitionOption:
    """A partition, as one step sees it."""

    share: float
    slots: int
    """How many of the step's trials one job of the partition runs at once."""


def jobs_to_submit(
    options: Mapping[str, PartitionOption], present: Iterable[str], missing: float, room: int
) -> list[str]:
    """The partition of each job to submit: enough for `missing` slots, but at most `room` jobs.

    `present` has the partition of each job that already exists.
    """
    counts, order = Counter(present), list[str]()
    usable = [name for name, option in options.items() if option.slots]
    while usable and missing > 0 and len(order) < room:
        # Sainte-Laguë's rule keeps the job counts as near to the shares as whole numbers allow, at
        # every total.
        name = max(usable, key=lambda name: options[name].share / (2 * counts[name] + 1))
        order.append(name)
        counts[name] += 1
        missing -= options[name].slots
    return order


@dataclass(frozen=True, eq=False)
class Host(Generic[Job]):
    """A node, or a job that is to become one."""

    offer: Offer
    job: Job | None
    """`None` for a node that no job of this run has started."""
    is_present: bool
    unfit: Container[str] = ()
    """The steps that the host is ruled out for."""

    def fits(self, need: Need) -> bool:
        return need.step not in self.unfit and need.shape.slots_on(self.offer) > 0


def is_served(need: Need, hosts: Iterable[Host[Job]]) -> bool:
    """Whether there are enough hosts for one of the step's trials."""
    return sum(host.fits(need) for host in hosts) >= need.shape.nodes


@dataclass
class Allocation(Generic[Job]):
    missing: dict[str, float] = field(default_factory=dict)
    """For each step, the slots that no host has room for."""
    awaited: set[Job] = field(default_factory=set)
    """The jobs that some step is counting on, and that wait for their own start or another's."""


def allocate(
    needs: Iterable[Need], hosts: Sequence[Host[Job]], most_jobs: float = math.inf
) -> Allocation[Job]:
    """Divide the hosts' cores and GPUs among the needs, first come first served in both lists."""
    allocation, rooms = Allocation[Job](), [Resources(host.offer) for host in hosts]
    for need in needs:
        if need.shape.nodes > 1:
            fitting = {h: room for h, room in zip(hosts, rooms, strict=True) if h.fits(need)}
            _allocate_gangs(need, fitting, most_jobs, allocation)
            continue
        missing = need.slots
        for host, room in zip(hosts, rooms, strict=True):
            if host.fits(need) and (taken := room.fill(need.shape, missing)):
                missing -= taken
                if host.job is not None and not host.is_present:
                    allocation.awaited.add(host.job)
        allocation.missing[need.step] = missing
    return allocation


def _allocate_gangs(
    need: Need, rooms: Mapping[Host[Job], Resources], most_jobs: float, allocation: Allocation[Job]
) -> None:
    """Book a slot on several hosts for each trial. No job is asked for that could never be used."""
    shape, trials, lacking = need.shape, 0, 0
    while trials < need.slots and not lacking:
        chosen = [host for host, room in rooms.items() if room.has_a_slot(shape)][: shape.nodes]
        lacking, trials = shape.nodes - len(chosen), trials + 1
        if lacking > most_jobs - sum(host.job is not None for host in rooms):
            lacking = 0
            break
        for host in chosen:
            rooms[host].fill(shape, 1)
        allocation.awaited.update(host.job for host in chosen if host.job is not None)
    allocation.missing[need.step] = lacking


def job_to_displace(needs: Sequence[Need], hosts: Sequence[Host[Job]]) -> Job | None:
    """The job to cancel so that a step that no host can serve can submit its own, or `None`.

    It is the last job in `hosts` that neither this step nor an earlier one has to have. Since no
    step loses such a host to a later step, two steps never keep cancelling each other's jobs.
    """
    for place, need in enumerate(needs):
        if need.slots and not is_served(need, hosts):
            needed: set[Host[Job]] = set()
            for other in needs[: place + 1]:
                serving = [host for host in hosts if host.fits(other)]
                needed.update(serving if len(serving) <= other.shape.nodes else ())
            spare = (host.job for host in reversed(hosts) if host not in needed)
            return next((job for job in spare if job is not None), None)
    return None


@dataclass
class FailureStreak:
    """The consecutive failures of a partition's jobs."""

    count: int = 0
    last: float = -math.inf
    cause: str = ""
    proven: bool = False
    """A job of the partition has worked before, so a failure is likely an outage, not a mistake."""

    def add(self, cause: str, *, submitted: float, now: float) -> bool:
        """Count a job's failure, unless it was submitted before the last counted failure.

        Jobs that were in the queue together fail for the same reason, so they count once. Returns
        whether this failure counted.
        """
        if submitted <= self.last:
            return False
        self.count, self.last, self.cause = self.count + 1, now, cause
        return True

    def clear(self) -> None:
        self.count, self.proven = 0, True

    @property
    def given_up(self) -> bool:
        return self.count >= (_TRIES_ONCE_PROVEN if self.proven else _TRIES)

    def is_backing_off(self, now: float) -> bool:
        """Whether to hold back the next job. The pause doubles with each failure."""
        return self.count > 0 and now < self.last + min(2.0**self.count, _LONGEST_PAUSE)
