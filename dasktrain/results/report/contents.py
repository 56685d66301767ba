"""The contents of a report, as plain data for its scripts.

Names that the user chose are never used as keys, because a JavaScript object already has some keys,
such as `constructor`.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterable
from typing import Any

from dasktrain.core.events import Metrics
from dasktrain.core.run_state import RunState
from dasktrain.core.trial_state import TrialState
from dasktrain.results.report.timeline import timeline
from dasktrain.search import ranking
from dasktrain.spec.plan import StepPlan
from dasktrain.views.cause import cause
from dasktrain.views.records import Describer

POINTS_OF_A_CURVE = 250
CURVE_VALUES_OF_A_STEP = 200_000
WHOLE_MESSAGES = 200
"""This many distinct messages get `_MESSAGE_LENGTH` characters; later ones `_SHORT_LENGTH`."""
_MESSAGE_LENGTH = 20_000
_SHORT_LENGTH = 300
_MAX_DESCS_PER_STEP = 20

_FIELDS = (
    *("number", "status", "scores", "hps", "epoch", "unit", "repeat", "group"),
    *("parent", "message", "curve"),
)


def contents(describer: Describer) -> dict[str, Any]:
    run, now, messages = describer.run, time.time(), _MessageTable()
    groups = _groups_of_repeats(run)
    return {
        "name": run.inputs.pipeline.name,
        "status": describer.status,
        "message": run.message,
        "start": run.start_time,
        "written": now,
        "fields": _FIELDS,
        "steps": [
            _step(describer, plan, groups, messages, now) for plan in run.inputs.plans.values()
        ],
        "timeline": timeline(describer, now),
        "messages": messages.texts,
        "causes": messages.causes,
    }


class _MessageTable:
    """Each distinct message, stored once: thousands of trials may fail with the same traceback."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.causes: list[str] = []
        self._indexes: dict[str, int] = {}

    def index_of(self, message: str | None) -> int | None:
        if not message:
            return None
        if message not in self._indexes:
            self._indexes[message] = len(self.texts)
            length = _MESSAGE_LENGTH if len(self.texts) < WHOLE_MESSAGES else _SHORT_LENGTH
            cut = "[cut short; reports.json has all of it]\n…" if len(message) > length else ""
            self.texts.append(cut + message[-length:])
            self.causes.append(cause(message)[:_SHORT_LENGTH])
        return self._indexes[message]


def _step(
    describer: Describer,
    plan: StepPlan,
    groups: dict[TrialState, int],
    messages: _MessageTable,
    now: float,
) -> dict[str, Any]:
    step, summary = describer.run.steps[plan.name], describer.step(plan.name)
    kept = [step.trials[number] for number in summary["best_models"]]
    scores = {t: t.performance if t.has_ended else t.last_metrics for t in step.trials.values()}
    costs = {trial: ranking.costs(scores[trial], plan.objectives) for trial in scores}
    trials = _best_first(kept, costs)
    # A test score is what people look for after the objectives.
    metrics = sorted(
        _names([plan.objectives, *scores.values()]),
        key=lambda metric: (metric not in plan.objectives, not metric.startswith("test")),
    )
    keys = _names([plan.step.space, *(trial.plan.hps for trial in trials)])
    axis = "step" if trials and all(trial.axis == "step" for trial in trials) else "epoch"
    curve_metrics, curves = _curves(trials, axis)
    record, is_current = describer.recorder(plan.name), describer.run.is_current(plan.name)
    return {
        "name": plan.name,
        "type": plan.step.type,
        "status": summary["status"],
        "message": summary["message"],
        "seconds": step.elapsed(now) if summary["status"] == "running" else step.spent,
        "parentSteps": [parent.name for parent in plan.parent_steps if is_current],
        "objectives": list(plan.objectives.items()),
        "metrics": metrics,
        "axis": axis,
        "curveMetrics": curve_metrics,
        "hps": [_axis(plan, key) for key in keys],
        "kept": summary["best_models"],
        "front": _front(costs) if len(plan.objectives) > 1 else [],
        "models": [
            [trial.number, record(trial)["weights_file"], json.dumps(trial.plan.desc, indent=2)]
            for trial in kept[:_MAX_DESCS_PER_STEP]
        ],
        "trials": [
            (
                trial.number,
                describer.trial_status(plan.name, trial),
                [_score(scores[trial].get(metric)) for metric in metrics],
                [_value(trial.plan.hps[key]) if key in trial.plan.hps else None for key in keys],
                trial.place if axis == "step" else trial.epoch,
                trial.plan.unit,
                trial.plan.repeat,
                groups.get(trial),
                (parent := trial.plan.parent) and (parent["step_name"], parent["worker_id"]),
                messages.index_of(trial.message),
                curves.get(trial),
            )
            for trial in trials
        ],
    }


Costs = dict[TrialState, tuple[float, ...] | None]


def _best_first(kept: list[TrialState], costs: Costs) -> list[TrialState]:
    places = {trial: place for place, trial in enumerate(kept)}

    def order(trial: TrialState) -> tuple[object, ...]:
        cost = costs[trial]
        unranked = cost is None or trial.status == "error"
        return places.get(trial, len(kept)), unranked, trial.status != "finished", cost or ()

    return sorted(costs, key=order)


def _front(costs: Costs) -> list[int]:
    entries = [
        ranking.Entry(cost, trial.number, str(trial.number))
        for trial, cost in costs.items()
        if cost and trial.status == "finished"
    ]
    return ranking.kept(entries, "front")


def _names(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _score(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else json.dumps(value)


def _value(value: Any) -> float | str:
    """An hp's value as a number if JavaScript can hold it exactly, and otherwise as text."""
    is_exact = type(value) is float or (type(value) is int and abs(value) <= 2**53)
    return value if is_exact or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _axis(plan: StepPlan, key: str) -> dict[str, Any]:
    domain = plan.domains.get(key)
    choices = domain and domain.choice and list(map(_value, domain.choice))
    return {"name": key, "log": bool(domain and domain.is_log), "choices": choices}


def _curves(
    trials: list[TrialState], axis: str
) -> tuple[list[str], dict[TrialState, list[list[Any]]]]:
    """The metric names, and the curves of as many of the first `trials` as fit in the report.

    A trial's curve is a list of its epochs or steps, followed by a list of values for each metric.
    """
    chosen: dict[TrialState, list[Metrics]] = {}
    names, points = {axis: None}, 0
    for trial in trials:
        if points * len(names) >= CURVE_VALUES_OF_A_STEP:
            break
        if trial.history:
            chosen[trial] = rows = _thinned(trial.history)
            names |= dict.fromkeys(name for name in _names(rows) if name != "epoch")
            points += len(rows)
    curves = {
        trial: [[_rounded(row.get(name)) for row in rows] for name in names]
        for trial, rows in chosen.items()
    }
    return list(names)[1:], curves


def _thinned(history: list[Metrics]) -> list[Metrics]:
    """A row for each stretch of epochs, with the last value of each metric that it has.

    Taking every nth row instead could miss all values of a metric that is not in every row.
    """
    stride = math.ceil(len(history) / POINTS_OF_A_CURVE)
    if stride == 1:
        return history
    rows: list[Metrics] = []
    for start in range(0, len(history), stride):
        rows.append({})
        for row in history[start : start + stride]:
            rows[-1] |= row
    return rows


def _rounded(value: float | None) -> float | None:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _groups_of_repeats(run: RunState) -> dict[TrialState, int]:
    """A group number for each trial that is a repeat, or descends from one.

    Trials share a number if they differ only in their seed, or if their parents do.
    """
    groups: dict[TrialState, int] = {}
    numbers: dict[object, int] = {}
    for name, plan in run.inputs.plans.items():
        parents = {
            (step.name, number): trial
            for step in plan.parent_steps
            for number, trial in run.steps[step.name].trials.items()
        }
        for trial in run.steps[name].trials.values() if run.is_current(name) else ():
            parent_key = trial.plan.parent and (
                trial.plan.parent["step_name"],
                trial.plan.parent["worker_id"],
            )
            shared_source: object
            if plan.step.type == "train" and plan.step.repeats > 1:
                shared_source = parent_key
            elif parent_key and parents.get(parent_key) in groups:
                shared_source = groups[parents[parent_key]]
            else:
                continue
            groups[trial] = numbers.setdefault((name, shared_source, trial.plan.unit), len(numbers))
    return groups
