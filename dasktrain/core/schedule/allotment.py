"""Who gets a machine's GPUs next, as a pure function of the runs' tickets.

Every master computes the same allotment, and acts on its own part of it. The runs are served by
priority. Those of equal priority are served in two passes:

1. Each user's longest-starved run gets the GPUs of one trial, from whichever equal has them. This
   is first come, first served in the same order on all machines, so a trial of several GPUs or
   nodes is never starved, and two such trials cannot deadlock.
2. The poorest user's poorest run gets one more trial's GPUs, again and again. It takes free ones,
   then those of a lower priority, then those of an equal that has more.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from dasktrain.protocol.tickets import Stops, Ticket, Want


class Handover(Enum):
    """When a GPU's holder gives it up."""

    PREEMPT = auto()
    """As soon as its trial has saved."""
    REBALANCE = auto()
    """When its trial ends or pauses, which makes the shares more even."""
    ROTATE = auto()
    """Likewise, but only after its time slice, since the shares cannot be made even."""


class Promise(NamedTuple):
    ticket: Ticket
    want: int
    """The index of the want that the GPU is for."""


class Allotment(NamedTuple):
    promised: dict[str, Promise]
    """Who gets each GPU that changes hands, or is free and wanted."""
    given_up: dict[str, Handover]
    """The held GPUs that are to be given up."""


def allot(tickets: Iterable[Ticket]) -> Allotment:
    """The allotment of one machine. It does not depend on the order of `tickets`."""
    ordered = sorted(tickets, key=lambda ticket: (-ticket.priority, ticket.since, ticket.run))
    allotter = _Allotter(ordered)
    for _, equals in itertools.groupby(ordered, key=lambda ticket: ticket.priority):
        allotter.serve(list(equals))
    return Allotment(allotter.promised, allotter.given_up)


class _Count(NamedTuple):
    """A number of GPUs, on this machine and on all."""

    here: int
    in_all: int


class _Share(NamedTuple):
    of_user: _Count
    of_run: _Count


class _Allotter:
    def __init__(self, tickets: Sequence[Ticket]) -> None:
        self.promised: dict[str, Promise] = {}
        self.given_up: dict[str, Handover] = {}
        self._of_user: dict[tuple[str, int], list[Ticket]] = defaultdict(list)
        for ticket in tickets:
            self._of_user[ticket.user, ticket.priority].append(ticket)
        self._held = {gpu: (t, hold) for t in tickets for hold in t.holds for gpu in hold.gpus}
        self._kept = {g: t for g, (t, hold) in self._held.items() if hold.stops > Stops.ALREADY}
        """The held GPUs that their holders keep so far."""
        self._counts = Counter(ticket.run for ticket in self._kept.values())
        """By run, the number of GPUs that it keeps or is promised."""

    def serve(self, equals: Sequence[Ticket]) -> None:
        """Serve the tickets of one priority, which come longest-waiting first."""
        missing = {(t.run, i): want.count for t in equals for i, want in enumerate(t.wants)}
        served_users = set()
        for ticket in equals:
            if ticket.user not in served_users:
                starved = (
                    i for i, want in enumerate(ticket.wants) if self._is_urgent(ticket, want)
                )
                granted = (i for i in starved if self._grant(ticket, i, is_starved=True))
                for index in itertools.islice(granted, ticket.nodes):
                    missing[ticket.run, index] -= 1
                    served_users.add(ticket.user)
        queues = [(ticket, list(range(len(ticket.wants)))) for ticket in equals]
        while queues := [(ticket, queue) for ticket, queue in queues if queue]:
            ticket, queue = min(queues, key=lambda each: self._share(each[0], self._counts))
            key = (ticket.run, queue[0])
            if missing[key] > 0 and self._grant(ticket, queue[0], is_starved=False):
                missing[key] -= 1
            else:
                del queue[0]

    def _is_urgent(self, ticket: Ticket, want: Want) -> bool:
        """Whether a want is starved, and cannot just rotate with another run of its own user."""
        rivals = [t for t in self._of_user[ticket.user, ticket.priority] if t is not ticket]
        can_rotate = any(self._kept.get(gpu) in rivals for gpu in want.gpus)
        return want.is_starved and not (can_rotate and want.size == ticket.nodes == 1)

    def _grant(self, ticket: Ticket, index: int, *, is_starved: bool) -> bool:
        """Promise one set of GPUs to a want, if a whole set can be had."""
        want, kept, counts = ticket.wants[index], dict(self._kept), self._counts.copy()
        given_up: dict[str, Handover] = {}
        while len(chosen := self._unclaimed(want, kept)) < want.size:
            options = {
                gpu: handover
                for gpu in want.gpus
                if gpu in kept and (handover := self._claim(ticket, want, gpu, counts, is_starved))
            }
            if not options:
                return False
            gpu = min(options, key=lambda gpu: self._cost(ticket, gpu, counts))
            for each in self._held[gpu][1].gpus:
                if holder := kept.pop(each, None):
                    counts[holder.run] -= 1
                    given_up[each] = options[gpu]
        counts[ticket.run] += want.size
        self._kept, self._counts = kept, counts
        self.given_up |= given_up
        self.promised |= dict.fromkeys(chosen[: want.size], Promise(ticket, index))
        return True

    def _unclaimed(self, want: Want, kept: dict[str, Ticket]) -> list[str]:
        """The GPUs of a want that nobody keeps or is promised. Those that are free come first."""
        found = (gpu for gpu in want.gpus if gpu not in kept and gpu not in self.promised)
        return sorted(found, key=lambda gpu: self._held[gpu][1].stops if gpu in self._held else -1)

    def _claim(
        self, taker: Ticket, want: Want, gpu: str, counts: Counter[str], is_starved: bool
    ) -> Handover | None:
        """How `taker` may take a GPU from its holder, or `None` if it may not."""
        holder, hold = self._held[gpu]
        if holder.priority != taker.priority:
            return Handover.PREEMPT if holder.priority < taker.priority else None
        theirs, ours = (
            share.of_run if holder.user == taker.user else share.of_user
            for share in (self._share(holder, counts), self._share(taker, counts))
        )
        if theirs.here - len(hold.gpus) >= ours.here + want.size:
            return Handover.REBALANCE
        has_more = theirs.here > ours.here and theirs.in_all > ours.in_all
        return Handover.ROTATE if has_more or is_starved else None

    def _cost(self, taker: Ticket, gpu: str, counts: Counter[str]) -> tuple[object, ...]:
        """A key that puts first the GPU that is best taken from its holder."""
        holder, hold = self._held[gpu]
        share = self._share(holder, counts)
        # Taking from the taker's own user leaves that user's share as it is.
        of_user = share.of_user.here + (holder.user == taker.user)
        delay = hold.stops if holder.priority < taker.priority else len(Stops)
        # Fewest trials first: so a slot between two trials goes, and a draining GPU stays chosen.
        return delay, holder.priority, -of_user, -share.of_run.here, hold.trials, gpu

    def _share(self, ticket: Ticket, counts: Counter[str]) -> _Share:
        def count(tickets: Sequence[Ticket]) -> _Count:
            here = sum(counts[each.run] for each in tickets)
            return _Count(here, here + sum(each.elsewhere for each in tickets))

        return _Share(count(self._of_user[ticket.user, ticket.priority]), count([ticket]))
