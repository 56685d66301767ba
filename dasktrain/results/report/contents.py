"""The contents of a report, as plain data for its scripts.

Names that the user chose are never used as keys, because a JavaScript object already has some keys,
such as `constructor`.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain.core.state.events import Metrics
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.results.report.importance import LEAST_TRIALS, importances
from dasktrain.results.report.timeline import timeline
from dasktrain.results.report.values import MessageTable, plain_hp, plain_score
from dasktrain.search import ranking
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.views.records import Describer, names_in, scores_of

_MAX_DESCS_PER_STEP = 20
POINTS_OF_A_CURVE = 250
"""A curve with more points is thinned to about this many."""
POINTS_OF_A_STEP = 150_000

_FIELDS = (
    *("number", "status", "scores", "spreads", "hps", "epoch", "unit", "repeat", "group"),
    *("parent", "model", "candidates", "parts", "message", "curves", "outdated"),
)


def contents(describer: Describer) -> dict[str, Any]:
    run, now, messages = describer.run, time.time(), MessageTable()
    groups = _groups_of_repeats(run)
    return {
        "name": run.inputs.pipeline.name,
        "status": describer.status,
        "message": run.message,
        "start": run.start_time,
        "written": now,
        "fields": _FIELDS,
        "leastTrials": LEAST_TRIALS,
        "steps": [
            _step(describer, plan, groups, messages, now) for plan in run.inputs.plans.values()
        ],
        "timeline": timeline(describer, messages, now),
        "messages": messages.messages,
    }


def _step(
    describer: Describer,
    plan: StepPlan,
    groups: dict[TrialState, int],
    messages: MessageTable,
    now: float,
) -> dict[str, Any]:
    step, summary = describer.run.steps[plan.name], describer.step(plan.name)
    kept = [step.trials[number] for number in summary["best_models"]]
    costs = {t: ranking.costs(scores_of(t), plan.objectives) for t in step.trials.values()}
    trials = _best_first(kept, costs)
    metrics, has_spreads = _metrics(plan, list(step.trials.values()))
    keys = names_in([plan.step.space, *(trial.plan.hps for trial in trials)])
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
        "parts": str(plan.parts) if plan.parts else None,
        "metrics": metrics,
        "axis": plan.step.progress or axis,
        "curveMetrics": curve_metrics,
        "hps": [_axis(plan, key) for key in keys],
        "importances": importances(plan, list(step.trials.values())),
        "kept": summary["best_models"],
        "front": _front(costs) if len(plan.objectives) > 1 else [],
        "weights": [record(trial)["weights_file"] if trial.weights else None for trial in kept],
        "descs": [json.dumps(trial.plan.desc, indent=2) for trial in kept[:_MAX_DESCS_PER_STEP]],
        "trials": [
            (
                trial.number,
                describer.trial_status(plan.name, trial),
                _in_order(scores_of(trial), metrics),
                _in_order(scores_of(trial), metrics, "_std") if has_spreads else None,
                [plain_hp(trial.plan.hps[key]) if key in trial.plan.hps else None for key in keys],
                trial.place if axis == "step" else trial.epoch,
                trial.plan.unit,
                trial.plan.repeat,
                groups.get(trial),
                _parent_key(trial),
                trial.plan.model,
                trial.plan.candidates
                and candidates_of(trial, describer.folder.trial(plan.name, trial)),
                [
                    (
                        subtrial.subtrial_name,
                        describer.trial_status(plan.name, subtrial),
                        _in_order(scores_of(subtrial), metrics),
                        subtrial.place if axis == "step" else subtrial.epoch,
                    )
                    for subtrial in trial.parts
                ],
                messages.index_of(trial.message),
                curves.get(trial),
                describer.run.outdated(trial),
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


def _parent_key(trial: TrialState) -> tuple[str, int] | None:
    parent = trial.plan.parent
    return (parent["step_name"], parent["worker_id"]) if parent else None


def _metrics(plan: StepPlan, trials: list[TrialState]) -> tuple[list[str], bool]:
    """The metrics in the order to show them, and whether they have deviations over subtrials."""
    names = names_in([plan.objectives, *map(scores_of, trials)])
    # A model that is made of folds has deviations wherever it is scored, also in a later step.
    deviations = ({f"{name}_std" for name in names} & set(names)) - set(plan.objectives)
    if not _has_subtrial_scores(plan):
        deviations = set()
    # A test score is what people look for after the objectives.
    metrics = sorted(
        (name for name in names if name not in deviations),
        key=lambda metric: (metric not in plan.objectives, not metric.startswith("test")),
    )
    return metrics, bool(deviations)


def _has_subtrial_scores(plan: StepPlan) -> bool:
    scores_parents = plan.step.type in ("evaluate", "ensemble")
    return bool(plan.parts) or (
        scores_parents and any(map(_has_subtrial_scores, plan.parent_steps))
    )


def _in_order(scores: Metrics, metrics: list[str], suffix: str = "") -> list[float | str | None]:
    return [plain_score(scores.get(metric + suffix)) for metric in metrics]


def _axis(plan: StepPlan, key: str) -> dict[str, Any]:
    domain = plan.domains.get(key)
    return {
        "name": key,
        "log": bool(domain and domain.is_log),
        "whole": bool(domain and (domain.is_whole or domain.choice)),
        "choices": domain and domain.choice and list(map(plain_hp, domain.choice)),
    }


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
            parent_key = _parent_key(trial)
            shared_source: object
            if plan.step.type == "train" and plan.step.repeats > 1:
                shared_source = parent_key
            elif parent_key and parents.get(parent_key) in groups:
                shared_source = groups[parents[parent_key]]
            else:
                continue
            groups[trial] = numbers.setdefault((name, shared_source, trial.plan.unit), len(numbers))
    return groups


class Curve(NamedTuple):
    """One metric of one trial. Each point is a report, and `places` has its epoch or step."""

    places: list[float]
    values: list[float | str | None]
    reported: int
    """How many points the curve had before it was thinned."""


def _curves(
    trials: Iterable[TrialState], axis: str
) -> tuple[list[str], dict[TrialState, list[Curve | None]]]:
    """The metrics' names, and each trial's curves, until they total `POINTS_OF_A_STEP` points."""
    found: dict[TrialState, dict[str, Curve]] = {}
    points = 0
    for trial in trials:
        if points >= POINTS_OF_A_STEP:
            break
        if trial.history:
            metrics = (name for name in names_in(trial.history) if name not in ("epoch", axis))
            found[trial] = {metric: _curve(trial.history, metric, axis) for metric in metrics}
            points += sum(len(curve.places) for curve in found[trial].values())
    names = names_in(found.values())
    return names, {trial: [curves.get(name) for name in names] for trial, curves in found.items()}


def _curve(history: list[Metrics], metric: str, axis: str) -> Curve:
    rows = [row for row in history if metric in row]
    values = [row[metric] for row in rows]
    kept = range(len(values)) if len(values) <= POINTS_OF_A_CURVE else _extremes(values)
    rounded = [plain_score(float(f"{values[i]:.6g}")) for i in kept]
    return Curve([rows[i][axis] for i in kept], rounded, len(values))


def _extremes(values: list[float]) -> list[int]:
    """The indexes of both ends, and of each interval's min, max and first non-finite value.

    Taking every nth value instead would hide a spike, or the epochs in which a trial diverged.
    """
    kept = {0, len(values) - 1}
    length = math.ceil(2 * len(values) / POINTS_OF_A_CURVE)
    for start in range(0, len(values), length):
        interval = range(start, min(start + length, len(values)))
        finite = [i for i in interval if math.isfinite(values[i])]
        if finite:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(interval):
            kept.add(next(i for i in interval if not math.isfinite(values[i])))
    return sorted(kept)


class Candidate(NamedTuple):
    step: str
    number: int
    share: float | None
    """The weight of all the candidate's folds and seeds together, or `None` if it is unknown."""


def candidates_of(trial: TrialState, folder: Path) -> list[Candidate]:
    """An ensemble's candidates, the largest share first. `folder` is the trial's folder."""
    links = [(link["step_name"], link["worker_id"]) for link in trial.plan.candidates or ()]
    members = _member_shares(folder) if trial.status == "finished" else {}
    # A member's name is `<step>-<number>`, followed by `-<subtrial>` if it has subtrials.
    prefixes = {f"{step}-{number}-": (step, number) for step, number in links}
    shares = dict.fromkeys(links, 0.0)
    for name, share in members.items():
        if matching := [prefix for prefix in prefixes if f"{name}-".startswith(prefix)]:
            shares[prefixes[max(matching, key=len)]] += share
    ordered = sorted(links, key=lambda link: -shares[link])
    return [Candidate(*link, round(shares[link], 6) if members else None) for link in ordered]


def _member_shares(folder: Path) -> dict[str, float]:
    """The weight of each ensemble member, or nothing if `stats.json` is missing or damaged."""
    try:
        members = json.loads((folder / "stats.json").read_bytes())["members"]
        shares = {name: float(share) for name, share in members.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return shares if all(0 <= share < 2 for share in shares.values()) else {}
