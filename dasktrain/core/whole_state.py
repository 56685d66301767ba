"""A trial with folds or several seeds. Its parts run, and it sums them up."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from operator import itemgetter

from dasktrain.core import events
from dasktrain.core.events import Metrics
from dasktrain.core.trial_state import TrialState, Turn, WeightsFate
from dasktrain.protocol.trial_files import MODEL
from dasktrain.spec.parts import means, means_and_deviations
from dasktrain.spec.plain import digest

_EPOCH = itemgetter("epoch")


def state_for(plan: events.TrialPlanned) -> TrialState:
    return WholeState(plan) if plan.folds or plan.seeds > 1 else TrialState(plan)


class WholeState(TrialState):
    """An event about the whole reaches its parts, and one about a part shows in the whole.

    Only its own events pause or end it, so its parts may be done a moment before it is.
    """

    __slots__ = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        division, plan = self.division, self.plan
        plans = (
            dataclasses.replace(
                plan,
                desc=division.desc_of(part, plan.desc),
                repeat=plan.repeat + division.repeat_of(part),
                folds=None,
                seeds=1,
            )
            for part in range(len(division))
        )
        self.parts = tuple(TrialState(each, self, part) for part, each in enumerate(plans))

    @property
    def holds_files(self) -> bool:
        return self.weights is not None or any(part.holds_files for part in self.parts)

    @property
    def can_go_on(self) -> bool:
        return any(part.status == "finished" or part.can_go_on for part in self.parts)

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.TrialEvent) and event.part is not None:
            part = self.parts[event.part]
            earlier = part.epoch
            part.apply(event)
            if isinstance(event, events.AttemptStarted):
                self.attempts.append(part.attempts[-1])
            self.snapshot = part.snapshot or self.snapshot
            self.follow_parts(min(earlier, part.epoch))
            return
        if isinstance(event, events.TrialEnded):
            cut_off = events.TrialEnded(
                number=event.number,
                time=event.time,
                status="pruned" if event.status == "pruned" else "stopped",
                performance={},
            )
            for part in (part for part in self.parts if not part.has_ended):
                part.apply(dataclasses.replace(cut_off, performance=part.last_metrics))
        elif isinstance(event, events.WeightsDropped | events.TrialReset):
            for part in self.parts:
                part.apply(event)
        super().apply(event)
        if isinstance(event, events.TrialEnded) and event.status == "finished":
            self.fingerprint = digest([part.fingerprint for part in self.parts])
            self.trained = max(part.trained or 0 for part in self.parts)
            if all(part.reused_from for part in self.parts):
                self.reused_from = self.parts[0].reused_from
            if any(part.weights_dropped for part in self.parts):  # as reused ones may be
                self.weights_fate = WeightsFate.DROPPED

    def follow_parts(self, changed_from: int = 0) -> None:
        """The history goes as far as every part that may yet report has come."""
        self.version += 1
        if self.status in ("unstarted", "running"):
            is_running = any(part.status == "running" for part in self.parts)
            self.status, self.message = "running" if is_running else "unstarted", None
        unfinished = [part.epoch for part in self.parts if part.status != "finished"]
        last = min(unfinished) if unfinished else max(part.epoch for part in self.parts)
        while self.history and (self.epoch > last or self.epoch > changed_from):
            self.history.pop()
        rows = list(_mean_rows([part.history for part in self.parts], self.epoch, last))
        if rows and self.history and rows[0]["epoch"] == self.epoch:
            # An unchanged row stays the same object, by which views know that it is unchanged.
            self.history[-1] = self.history[-1] if rows[0] == self.history[-1] else rows[0]
            del rows[0]
        self.history += rows

    def take_turn(self, turn: Turn) -> None:
        super().take_turn(turn)
        for part in self.parts:
            if turn.until is None or part.reached < turn.until:
                part.wake()

    def reopen(self, why: str | None) -> None:
        super().reopen(why)
        for part in self.parts:
            if part.has_ended and (part.status != "finished" or part.weights_dropped):
                part.reopen(why)
        self.follow_parts()

    def next_event(self, now: float) -> events.TrialEnded | events.TrialPaused | None:
        """What its parts have decided about the whole, if it has yet to be recorded."""
        if self.status not in ("unstarted", "running"):
            return None
        for part in self.parts:
            if part.status == "error" or part.weights_fate is WeightsFate.UNRECOVERED:
                message = f"{part.part_name}: {part.message}"
                return events.TrialEnded(
                    number=self.number, time=now, status="error", performance={}, message=message
                )
        if any(part.status in ("unstarted", "running") for part in self.parts):
            return None
        if any(part.status == "paused" for part in self.parts):
            return events.TrialPaused(number=self.number, time=now)
        return events.TrialEnded(
            number=self.number,
            time=now,
            status="finished",
            performance=means_and_deviations([part.performance for part in self.parts]),
            message=next((f"{p.part_name}: {p.message}" for p in self.parts if p.message), None),
            weights=MODEL if all(part.weights for part in self.parts) else None,
            unhashed_code=next((p.unhashed_code for p in self.parts if p.unhashed_code), None),
        )


def _mean_rows(histories: Sequence[list[Metrics]], first: int, last: int) -> Iterator[Metrics]:
    """A row for each epoch from `first` to `last` that some history has.

    A history that lacks the epoch, as after early stopping, counts with its row before.
    """
    epochs = set()
    for rows in histories:
        start = bisect.bisect_left(rows, first, key=_EPOCH)
        epochs |= set(map(_EPOCH, rows[start : bisect.bisect_right(rows, last, key=_EPOCH)]))
    for epoch in sorted(epochs):
        counts = [bisect.bisect_right(rows, epoch, key=_EPOCH) for rows in histories]
        if all(counts):
            latest = [rows[count - 1] for rows, count in zip(histories, counts, strict=True)]
            yield means(latest) | {"epoch": epoch}
