"""What a tracker is to show of a run: an entry for the run, and one for each trial."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dasktrain.core.state.events import Status
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.views.records import Describer, hps_with_unit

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
    """The metric values that are final, even if the trial resumes. The list grows at its end."""
    has_all_points: bool = False


def run_entry(describer: Describer) -> Entry:
    run, root, status = describer.run, describer.folder.root, describer.status
    tags = {"status": status, "message": run.message or "", "folder": str(root)}
    return Entry(
        key=RUN_KEY,
        name=root.name,
        status=status,
        start_time=run.start_time or 0,
        end_time=run.end_time,
        tags=tags | {"pipeline": run.inputs.pipeline.name},
    )


def changed_entries(run: RunState, seen: dict[str, object], *, is_alive: bool) -> Iterator[Entry]:
    """The entry of each trial that has started, even if it is set aside or archived.

    `seen` remembers the entries between calls, so that an unchanged one is left out.
    """
    for name, step in run.steps.items():
        kept = set(step.kept)
        # A step that is redone numbers its trials from 0 again.
        uses: Counter[int] = Counter()
        for trial in (*step.archived, *step.set_aside.values(), *step.trials.values()):
            uses[trial.number] += 1
            if not (trial.attempts or trial.has_ended):
                continue
            key = f"{name}/{trial.number}/{uses[trial.number]}"
            entry = _entry(run, name, trial, key, is_kept=trial.number in kept, is_alive=is_alive)
            if seen.get(key) != (stamp := (entry, trial, trial.version)):
                seen[key] = stamp
                points = _points(trial.earlier_result or trial, is_settled=entry.has_all_points)
                yield replace(entry, points=list(points))


def _entry(
    run: RunState, name: str, trial: TrialState, key: str, *, is_kept: bool, is_alive: bool
) -> Entry:
    """A trial's entry without its points, which are slow to list."""
    step = run.steps[name]
    is_current = name in run.inputs.plans and step.trials.get(trial.number) is trial
    can_run = is_current and is_alive and run.status == "running"
    # A trial that retrains for its weights still has its result.
    trial = trial.earlier_result or trial
    status = trial.status if trial.has_ended or trial.status == "paused" or can_run else "stopped"
    # Resuming a step that has not finished may retry a failed or stopped trial.
    is_settled = status in ("finished", "pruned") or (trial.has_ended and step.status == "finished")
    tags = {
        "step": name,
        "number": str(trial.number),
        "status": status,
        "message": (trial.message or "").strip().rpartition("\n")[2],
        "kept": str(is_current and is_kept).lower(),
        "set_aside": str(not is_current).lower(),
        "reused_from": trial.reused_from or "",
        "outdated": run.outdated(trial) or "",
    }
    return Entry(
        key=key,
        name=f"{name} #{trial.number}{'' if is_current else ' (set aside)'}",
        status=status,
        start_time=trial.attempts[0].start if trial.attempts else trial.end_time or 0,
        end_time=trial.end_time,
        tags=tags,
        hps=hps_with_unit(trial),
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
