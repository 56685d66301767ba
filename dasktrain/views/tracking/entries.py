"""What a tracker is to show of a run: an entry for the run, and one for each trial."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dasktrain.core.state.events import Status
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.views.records import hps_with_unit

RUN_KEY = "run"


class Point(NamedTuple):
    metric: str
    step: int
    value: float


@dataclass(frozen=True, kw_only=True)
class Entry:
    key: str
    """The entry's permanent identifier within its run."""
    name: str
    status: Status
    start_time: float
    end_time: float | None
    tags: dict[str, str]
    hps: dict[str, Any] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    """The metric values that no resume can change. Later ones are appended."""
    has_all_points: bool = False


@dataclass(frozen=True, kw_only=True)
class EntryInputs:
    """All that a trial's entry depends on, so that an unchanged entry need not be sent again."""

    key: str
    trial: TrialState
    version: int
    step: str
    is_step_finished: bool
    is_kept: bool
    is_set_aside: bool
    can_run: bool
    outdated: str | None


def run_entry(run: RunState, name: str, folder: str, *, is_alive: bool) -> Entry:
    status = "stopped" if run.status == "running" and not is_alive else run.status
    tags = {"status": status, "message": run.message or "", "folder": folder}
    return Entry(
        key=RUN_KEY,
        name=name,
        status=status,
        start_time=run.start_time or 0,
        end_time=run.end_time,
        tags=tags | {"pipeline": run.inputs.pipeline.name},
    )


def entry_inputs(run: RunState, *, is_alive: bool) -> Iterator[EntryInputs]:
    """The inputs of the entry of each trial that has started, even if set aside or archived."""
    for name, step in run.steps.items():
        is_planned, kept = name in run.inputs.plans, set(step.kept)
        # A step that is redone numbers its trials from 0 again.
        uses: Counter[int] = Counter()
        for trial in (*step.archived, *step.set_aside.values(), *step.trials.values()):
            uses[trial.number] += 1
            is_current = is_planned and step.trials.get(trial.number) is trial
            if trial.attempts or trial.has_ended:
                yield EntryInputs(
                    key=f"{name}/{trial.number}/{uses[trial.number]}",
                    trial=trial,
                    version=trial.version,
                    step=name,
                    is_step_finished=step.status == "finished",
                    is_kept=is_current and trial.number in kept,
                    is_set_aside=not is_current,
                    can_run=is_current and is_alive and run.status == "running",
                    outdated=run.outdated(trial.earlier_result or trial),
                )


def trial_entry(inputs: EntryInputs) -> Entry:
    # A trial that retrains for its weights still has its result.
    trial = inputs.trial.earlier_result or inputs.trial
    status = trial.status
    if not trial.has_ended and status != "paused" and not inputs.can_run:
        status = "stopped"
    # Resuming a step that has not finished may retry a failed or stopped trial.
    is_settled = status in ("finished", "pruned") or (trial.has_ended and inputs.is_step_finished)
    tags = {
        "step": inputs.step,
        "number": str(trial.number),
        "status": status,
        "message": (trial.message or "").strip().rpartition("\n")[2],
        "kept": str(inputs.is_kept).lower(),
        "set_aside": str(inputs.is_set_aside).lower(),
        "reused_from": trial.reused_from or "",
        "outdated": inputs.outdated or "",
    }
    return Entry(
        key=inputs.key,
        name=f"{inputs.step} #{trial.number}{' (set aside)' if inputs.is_set_aside else ''}",
        status=status,
        start_time=trial.attempts[0].start if trial.attempts else trial.end_time or 0,
        end_time=trial.end_time,
        tags=tags,
        hps=hps_with_unit(trial),
        points=list(_points(trial, is_settled=is_settled)),
        has_all_points=is_settled,
    )


def _points(trial: TrialState, *, is_settled: bool) -> Iterator[Point]:
    last, axis = math.inf if is_settled else min(map(_last_safe_epoch, trial.trainings)), trial.axis
    for row in trial.history:
        if row["epoch"] <= last:
            metrics = (name for name in row if name not in ("epoch", axis))
            yield from (Point(name, int(row[axis]), float(row[name])) for name in metrics)
    if is_settled:
        for name, value in trial.performance.items():
            yield Point(f"final/{name}", trial.place, float(value))


def _last_safe_epoch(training: TrialState) -> float:
    """The last epoch whose metrics cannot change if the trial resumes from its checkpoint."""
    if training.status == "finished":
        return math.inf
    if training.checkpoint is None:
        return -1
    # A function or a command may report the epoch of its checkpoint again, with other values.
    return training.checkpoint.position.epoch - (0 if training.work.reports_atomically else 1)
