"""Which attempt ran where, and when."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from dasktrain.core.trial_state import Attempt
from dasktrain.views.records import Describer


class Bar(NamedTuple):
    start: float
    """In seconds since the run began, as `end` is."""
    end: float
    step: int
    number: int
    outcome: str
    """The trial's status, or `lost` or `set aside` if this attempt did not give its result."""
    why: str | None
    """Why the attempt was lost, if it was."""


def timeline(describer: Describer, now: float) -> list[dict[str, Any]]:
    """The rows of the timeline, each with attempts that do not overlap.

    A slot lasts no longer than its step, and the next slot has another name. So that each slot does
    not take a row of its own, slots that followed one another on the same host and devices share a
    row.
    """
    places: dict[tuple[str, str], dict[str, list[Bar]]] = defaultdict(lambda: defaultdict(list))
    for attempt, bar in _bars(describer, now):
        places[attempt.host, ",".join(attempt.devices)][attempt.slot].append(bar)
    return [
        {"host": host, "devices": devices, "slot": position, "bars": bars}
        for (host, devices), slots in sorted(places.items())
        for position, bars in enumerate(_packed(sorted(map(_by_time, slots.values()), key=_began)))
    ]


def _by_time(bars: list[Bar]) -> list[Bar]:
    return sorted(bars, key=lambda bar: (bar.start, bar.end))


def _began(slot: list[Bar]) -> float:
    return slot[0].start


def _packed(slots: list[list[Bar]]) -> list[list[Bar]]:
    """Put each slot's bars in the first row that is free by the time the slot starts."""
    rows: list[list[Bar]] = []
    for slot in slots:
        free = next((row for row in rows if row[-1].end <= slot[0].start), None)
        if free is None:
            rows.append(slot)
        else:
            free += slot
    return rows


def _bars(describer: Describer, now: float) -> Iterator[tuple[Attempt, Bar]]:
    run = describer.run
    run_start = run.start_time or 0
    for position, name in enumerate(run.inputs.plans):
        step = run.steps[name]
        last_heard = now if describer.step_status(name) == "running" else step.last_time or 0
        for trial in (*step.trials.values(), *step.set_aside.values(), *step.archived):
            for each, attempt in ((t, a) for t in trial.trainings for a in t.attempts):
                if step.trials.get(trial.number) is not trial:
                    outcome = "set aside"
                elif attempt.paused and (attempt is not each.attempts[-1] or not each.has_ended):
                    outcome = "paused"
                elif attempt.lost or attempt is not each.attempts[-1]:
                    outcome = "lost"
                else:
                    outcome = describer.trial_status(name, each)
                start = round(attempt.start - run_start, 4)
                end = max(start, round((attempt.end or last_heard) - run_start, 4))
                yield attempt, Bar(start, end, position, trial.number, outcome, attempt.lost)
