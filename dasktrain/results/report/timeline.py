"""The data of the report's timeline: when, and on which host and devices, each attempt ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dasktrain.core.state.trial_state import Attempt, TrialState
from dasktrain.disk import natural_order
from dasktrain.results.report.values import MessageTable
from dasktrain.views.records import Describer


class Bar(NamedTuple):
    start: float
    """When the attempt started. `start` and `end` are in seconds since the run began."""
    end: float
    step: int
    number: int
    part: str | None
    outcome: str
    """The status that the attempt left its trial in, or `lost`, `retried` or `set aside`."""
    message: int | None
    """The index of the message that says why the attempt failed or was lost."""
    nodes: list[tuple[str, str]]
    """The host and devices of each node of a multi-node attempt, which has a bar on each."""
    node: int = 0


def timeline(describer: Describer, messages: MessageTable, now: float) -> list[dict[str, Any]]:
    """The rows of the timeline, each with attempts that do not overlap.

    A slot lasts no longer than its step, and the next slot has another name. To save rows, slots
    that followed one another on the same host and devices share one.
    """
    places: dict[tuple[str, str], dict[str, list[Bar]]] = defaultdict(lambda: defaultdict(list))
    for attempt, bar in _bars(describer, messages, now):
        for node, (host, devices, slot) in enumerate(_slots(attempt)):
            places[host, devices][slot].append(bar._replace(node=node) if node else bar)
    return [
        {"host": host, "devices": devices, "slot": position, "bars": bars}
        for host, devices in sorted(places, key=lambda place: list(map(natural_order, place)))
        for position, bars in enumerate(_packed(places[host, devices].values()))
    ]


def _slots(attempt: Attempt) -> list[tuple[str, str, str]]:
    slots = [(attempt.host, attempt.devices, attempt.slot), *attempt.other_slots]
    return [(host, ",".join(devices), slot) for host, devices, slot in slots]


def _packed(slots: Iterable[list[Bar]]) -> list[list[Bar]]:
    """Put each slot's bars in the first row that is free by the time the slot starts."""
    rows: list[list[Bar]] = []
    by_time = (sorted(bars, key=lambda bar: (bar.start, bar.end)) for bars in slots)
    for slot in sorted(by_time, key=lambda bars: bars[0].start):
        free = next((row for row in rows if row[-1].end <= slot[0].start), None)
        if free is None:
            rows.append(slot)
        else:
            free += slot
    return rows


def _bars(
    describer: Describer, messages: MessageTable, now: float
) -> Iterator[tuple[Attempt, Bar]]:
    run = describer.run
    run_start = run.start_time or 0
    for position, name in enumerate(run.inputs.plans):
        step = run.steps[name]
        last_heard = now if describer.step_status(name) == "running" else step.last_time or 0
        for trial in (*step.trials.values(), *step.set_aside.values(), *step.archived):
            is_current = step.trials.get(trial.number) is trial
            for training, attempt in ((t, a) for t in trial.trainings for a in t.attempts):
                status = describer.trial_status(name, training)
                ending = attempt.ending
                failure = ending.message if ending and ending.status == "error" else None
                start = round(attempt.start - run_start, 4)
                bar = Bar(
                    start=start,
                    end=max(start, round((attempt.end or last_heard) - run_start, 4)),
                    step=position,
                    number=trial.number,
                    part=training.subtrial_name,
                    outcome=_outcome(attempt, training, status) if is_current else "set aside",
                    message=messages.index_of(attempt.lost or failure),
                    nodes=[slot[:2] for slot in _slots(attempt)] if attempt.other_slots else [],
                )
                yield attempt, bar


def _outcome(attempt: Attempt, training: TrialState, status: str) -> str:
    """How an attempt ended. `status` is the trial's current one, perhaps from a later attempt."""
    is_last = attempt is training.attempts[-1]
    if attempt.lost:
        return "lost"
    if attempt.ending:
        is_retried = attempt.ending.status == "error" and not (is_last and training.has_ended)
        return "retried" if is_retried else attempt.ending.status
    if attempt.paused and not (is_last and status == "pruned"):
        return "paused"
    return status
