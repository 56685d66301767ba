"""Which jobs to submit, which to cancel, and when to stop trying. No I/O and no clock."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dasktrain.core.schedule.placement import Resources
from dasktrain.nodes.provider import Need
from dasktrain.protocol.node_messages import Offer

Job = TypeVar("Job")

_TRIES = 3
_TRIES_ONCE_PROVEN = 10
_MAX_BACKOFF_SECONDS = 300.0


@dataclass(frozen=True)
class PartitionOption:
    """A queue partition's target share of the jobs, and the slots that one job gives a step."""

    share: float
    slots: int
    """How many of the step's trials one job of the partition runs at once."""


def jobs_to_submit(
    options: Mapping[str, PartitionOption], present: Iterable[str], missing: float, limit: int
) -> list[str]:
    """A partition name for each job to submit: enough for `missing` slots, at most `limit` jobs.

    `present` has the partition of each job that already exists.
    """
    counts, chosen = Counter(present), list[str]()
    usable = [name for name, option in options.items() if option.slots]
    while usable and missing > 0 and len(chosen) < limit:
        # Sainte-Laguë's rule keeps the job counts as near to the shares as whole numbers allow, at
        # every total.
        name = max(usable, key=lambda name: options[name].share / (2 * counts[name] + 1))
        chosen.append(name)
        counts[name] += 1
        missing -= options[name].slots
    return chosen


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
        return need.step not in self.unfit and need.request.slots_on(self.offer) > 0


def is_served(need: Need, hosts: Iterable[Host[Job]]) -> bool:
    """Whether there are enough hosts for one of the step's trials."""
    return sum(host.fits(need) for host in hosts) >= need.request.nodes


@dataclass
class Allocation(Generic[Job]):
    missing: dict[str, float] = field(default_factory=dict)
    """For each step, the slots that no host has resources for."""
    awaited: set[Job] = field(default_factory=set)
    """The jobs that a step needs but cannot use until they, or their trial's other jobs, start."""


def allocate(
    needs: Iterable[Need], hosts: Sequence[Host[Job]], most_jobs: float = math.inf
) -> Allocation[Job]:
    """Divide the hosts' cores and GPUs among the needs, first come first served in both lists."""
    allocation, resources = Allocation[Job](), [Resources(host.offer) for host in hosts]
    for need in needs:
        if need.request.nodes > 1:
            fitting = {h: free for h, free in zip(hosts, resources, strict=True) if h.fits(need)}
            _allocate_gangs(need, fitting, most_jobs, allocation)
            continue
        missing = need.slots
        for host, free in zip(hosts, resources, strict=True):
            if host.fits(need) and (taken := free.fill(need.request, missing)):
                missing -= taken
                if host.job is not None and not host.is_present:
                    allocation.awaited.add(host.job)
        allocation.missing[need.step] = missing
    return allocation


def _allocate_gangs(
    need: Need,
    resources: Mapping[Host[Job], Resources],
    most_jobs: float,
    allocation: Allocation[Job],
) -> None:
    """Allocate hosts to each multi-node trial, unless that would need over `most_jobs` jobs."""
    request, trials, lacking = need.request, 0, 0
    while trials < need.slots and not lacking:
        available = [host for host, free in resources.items() if free.has_a_slot(request)]
        chosen = available[: request.nodes]
        lacking, trials = request.nodes - len(chosen), trials + 1
        if lacking > most_jobs - sum(host.job is not None for host in resources):
            lacking = 0
            break
        for host in chosen:
            resources[host].fill(request, 1)
        allocation.awaited.update(host.job for host in chosen if host.job is not None)
    allocation.missing[need.step] = lacking


def job_to_displace(needs: Sequence[Need], hosts: Sequence[Host[Job]]) -> Job | None:
    """The job to cancel so that a step that no host can serve can submit its own, or `None`.

    The choice is the last job in `hosts` that neither this step nor an earlier one depends on.
    Since no step loses such a host to a later step, two steps never keep cancelling each other's
    jobs.
    """
    for position, need in enumerate(needs):
        if need.slots and not is_served(need, hosts):
            needed: set[Host[Job]] = set()
            for other in needs[: position + 1]:
                serving = [host for host in hosts if host.fits(other)]
                needed.update(serving if len(serving) <= other.request.nodes else ())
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
    """Whether a job of the partition has worked before, so that a failure is likely an outage."""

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
        """Whether to hold back the next job. The delay doubles with each failure."""
        return self.count > 0 and now < self.last + min(2.0**self.count, _MAX_BACKOFF_SECONDS)
