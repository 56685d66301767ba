"""The state of a trial with folds or several seeds, which aggregates those of its subtrials."""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter

from dasktrain.core.state import events
from dasktrain.core.state.events import Metrics, Status
from dasktrain.core.state.trial_state import Promotion, Purpose, TrialState, WeightsFate
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.plain import digest
from dasktrain.spec.planning.subtrials import means, means_and_deviations

_EPOCH = itemgetter("epoch")
_BEFORE_ANY_EPOCH = -1


class CompositeTrialState(TrialState):
    """Passes a trial's events on to its subtrials, and reflects their events in the trial.

    Only its own events pause or end the trial, so its subtrials may be done a moment before it is.
    They are counted as they change, so that an event about one does not scan all the others.
    """

    __slots__ = ("_statuses", "_summed_to", "_unfinished_at")

    def __post_init__(self) -> None:
        super().__post_init__()
        subtrials, plan = self.subtrials, self.plan
        plans = (
            dataclasses.replace(
                plan,
                desc=subtrials.desc_of(part, plan.desc),
                repeat=plan.repeat + subtrials.repeat_of(part),
                folds=None,
                seeds=1,
            )
            for part in range(len(subtrials))
        )
        self.parts = tuple(TrialState(each, self, part) for part, each in enumerate(plans))
        self._summed_to: float = _BEFORE_ANY_EPOCH
        """The epoch up to which `history` holds the subtrials' means."""
        self._count_parts()

    @property
    def holds_files(self) -> bool:
        return self.weights is not None or any(part.holds_files for part in self.parts)

    @property
    def can_resume(self) -> bool:
        return any(part.status == "finished" or part.can_resume for part in self.parts)

    def curve_of(self, metric: str | None) -> dict[int, float]:
        """A metric by epoch, averaged over the subtrials that report it."""
        having = {p: [r for r in p.history if metric in r] for p in self.parts if metric}
        ends = (_last_epoch(rows) for part, rows in having.items() if part.status != "finished")
        histories = list(filter(None, having.values()))
        rows = _mean_rows(histories, _BEFORE_ANY_EPOCH, min(ends, default=math.inf))
        return {int(row["epoch"]): row[metric] for row in rows if metric}

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.TrialReset):
            self._reset(event)
        elif isinstance(event, events.TrialEvent) and event.part is not None:
            self._apply_to_part(self.parts[event.part], event)
        else:
            self._apply_to_all(event)
            self._count_parts()

    def _apply_to_part(self, part: TrialState, event: events.TrialEvent) -> None:
        last_row = part.history[-1] if part.history else None
        self._count(part, -1)
        part.apply(event)
        self._count(part, 1)
        if isinstance(event, events.AttemptStarted):
            self.attempts.append(part.attempts[-1])
        self.snapshot = part.snapshot or self.snapshot
        if part.history and part.history[-1] is last_row:
            self._follow(unchanged_to=math.inf)
        elif isinstance(event, events.Reported | events.AttemptStarted):
            self._follow(unchanged_to=_last_epoch(part.history[-2:-1]))
        else:
            self._follow(unchanged_to=_BEFORE_ANY_EPOCH)

    def _apply_to_all(self, event: events.Event) -> None:
        if isinstance(event, events.TrialEnded):
            status: Status = "pruned" if event.status == "pruned" else "stopped"
            cut_off = partial(events.TrialEnded, number=self.number, time=event.time, status=status)
            for part in (part for part in self.parts if not part.has_ended):
                part.apply(cut_off(performance=part.last_metrics))
        elif isinstance(event, events.WeightsDropped):
            for part in self.parts:
                part.apply(event)
        super().apply(event)
        if isinstance(event, events.TrialEnded) and event.status == "finished":
            self.fingerprint = digest([part.fingerprint for part in self.parts])
            self.trained = max(part.trained or 0 for part in self.parts)
            if all(part.reused_from for part in self.parts):
                self.reused_from = self.parts[0].reused_from
            if any(part.weights_dropped for part in self.parts):  # reused subtrials may lack them
                self.weights_fate = WeightsFate.DROPPED

    def _reset(self, event: events.TrialReset) -> None:
        """Restart one subtrial, or all. Either way, a finished trial becomes unfinished."""
        if event.part is not None and self.status != "finished":
            self._apply_to_part(self.parts[event.part], event)
            return
        self._set_result_aside()
        for part in self.parts if event.part is None else [self.parts[event.part]]:
            part.apply(event)
            if event.outdated:  # a failure must not restore the older code's result
                part.earlier_result = None
                part.purpose = Purpose.RETRAIN if self.retraining else Purpose.FIRST_RUN
        super().apply(event)

    def follow_parts(self) -> None:
        """Recompute the status and history, after subtrials were changed without an event."""
        self._count_parts()
        self._follow(unchanged_to=_BEFORE_ANY_EPOCH)

    def _count_parts(self) -> None:
        self._statuses: Counter[Status] = Counter()
        self._unfinished_at: Counter[int] = Counter()
        """For each epoch, how many unfinished subtrials have it as their latest."""
        for part in self.parts:
            self._count(part, 1)

    def _count(self, part: TrialState, change: int) -> None:
        is_unrecovered = part.weights_fate is WeightsFate.UNRECOVERED
        self._statuses["error" if is_unrecovered else part.status] += change
        if part.status != "finished":
            self._unfinished_at[epoch := _last_epoch(part.history)] += change
            if not self._unfinished_at[epoch]:
                del self._unfinished_at[epoch]

    def _follow(self, unchanged_to: float) -> None:
        """Update the status, and the mean history up to the slowest unfinished subtrial's epoch."""
        self.version += 1
        if self.status in ("unstarted", "running"):
            self.status = "running" if self._statuses["running"] else "unstarted"
            self.message = None
        last = min(self._unfinished_at, default=math.inf)
        valid_to, self._summed_to = min(unchanged_to, last, self._summed_to), last
        start = bisect.bisect_right(self.history, valid_to, key=_EPOCH)
        before = {row["epoch"]: row for row in self.history[start:]}
        del self.history[start:]
        if valid_to < last:
            for row in _mean_rows([part.history for part in self.parts], valid_to, last):
                # Keep an unchanged row as the same object, since views compare rows by identity.
                old = before.get(row["epoch"], row)
                self.history.append(old if old == row else row)

    def accept_result(self) -> None:
        for part in self.parts:
            part.accept_result()

    def promote(self, promotion: Promotion) -> None:
        super().promote(promotion)
        for part in self.parts:
            if promotion.until is None or part.reached < promotion.until:
                part.wake()
        self._count_parts()

    def reopen(self, why: str | None) -> None:
        super().reopen(why)
        for part in self.parts:
            if part.has_ended and (part.status != "finished" or part.weights_dropped):
                part.reopen(why)
        self.follow_parts()

    def next_event(self, now: float) -> events.TrialEnded | events.TrialPaused | None:
        """The event that ends or pauses the trial, if its subtrials' states call for one."""
        if self.status not in ("unstarted", "running"):
            return None
        ended = partial(events.TrialEnded, number=self.number, time=now)
        for part in self.parts if self._statuses["error"] else ():
            if part.status == "error" or part.weights_fate is WeightsFate.UNRECOVERED:
                return ended(status="error", performance={}, message=_message_of(part))
        if self._statuses["unstarted"] or self._statuses["running"]:
            return None
        if self._statuses["paused"]:
            return events.TrialPaused(number=self.number, time=now)
        return ended(
            status="finished",
            performance=means_and_deviations([part.performance for part in self.parts]),
            message=next((_message_of(part) for part in self.parts if part.message), None),
            weights=MODEL if all(part.weights for part in self.parts) else None,
        )


def _message_of(part: TrialState) -> str:
    return f"{part.subtrial_name}: {part.message}"


def _last_epoch(rows: Sequence[Metrics]) -> int:
    return int(rows[-1]["epoch"]) if rows else _BEFORE_ANY_EPOCH


def _mean_rows(histories: Sequence[list[Metrics]], after: float, last: float) -> Iterator[Metrics]:
    """The mean metrics of `histories`, for each epoch in (`after`, `last`] that any of them has.

    A history that lacks the epoch contributes its next row, as a trial does at a rung. A history
    that has ended before, as by early stopping, contributes its last row.
    """
    epochs = set()
    for rows in histories:
        start = bisect.bisect_right(rows, after, key=_EPOCH)
        epochs |= set(map(_EPOCH, rows[start : bisect.bisect_right(rows, last, key=_EPOCH)]))
    for epoch in sorted(epochs) if all(histories) else ():
        nearest = [
            rows[bisect.bisect_left(rows, epoch, hi=len(rows) - 1, key=_EPOCH)]
            for rows in histories
        ]
        yield means(nearest) | {"epoch": epoch}
