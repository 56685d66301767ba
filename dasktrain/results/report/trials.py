"""Trials as rows for the report's scripts. A batch of rows can be read without any other."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dasktrain.core.state.trial_state import Attempt, TrialState
from dasktrain.results.report.curves import curves_of
from dasktrain.results.report.values import MessageTable, plain_hp, plain_score
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.views.records import Describer, names_in, scores_of
from dasktrain.views.repeats import has_repeats, setting_of

_FIELDS = (
    *("number", "status", "scores", "hps", "epoch", "scoredAt", "rung", "seed", "unit", "repeat"),
    *("setting", "parent", "model", "candidates", "parts", "message", "curves", "outdated"),
    *("weights", "attempts"),
)


def axis_of(plan: StepPlan) -> str:
    return "step" if plan.works and all(work.reports_steps for work in plan.works) else "epoch"


def batch(
    describer: Describer, plan: StepPlan, trials: Sequence[TrialState], messages: MessageTable
) -> dict[str, Any]:
    """The trials' rows, and the names of their scores, hps and curves. Curves go to the first."""
    run, folder, name, axis = describer.run, describer.folder, plan.name, axis_of(plan)
    metrics = names_in(scores_of(each) for trial in trials for each in (trial, *trial.parts))
    keys = names_in(trial.plan.hps for trial in trials)
    curve_metrics, curves = curves_of(trials, axis)
    published = set(run.steps[name].kept if run.is_finished(name) else ())
    is_repeated = has_repeats(plan)

    def progress(trial: TrialState) -> tuple[Any, ...]:
        scores = scores_of(trial)
        return (
            describer.trial_status(name, trial),
            [plain_score(scores.get(metric)) for metric in metrics],
            trial.place if axis == "step" else trial.epoch,
            _scored_at(plan, trial, axis),
        )

    def row(trial: TrialState) -> tuple[Any, ...]:
        status, scores, epoch, scored_at = progress(trial)
        planned, parent = trial.plan, trial.plan.parent
        weights = (folder.kept_model if trial.number in published else folder.weights)(name, trial)
        is_judged = trial.status == "pruned" and trial.curve
        return (
            trial.number,
            status,
            scores,
            [plain_hp(planned.hps[key]) if key in planned.hps else None for key in keys],
            epoch,
            scored_at,
            (trial.reached, plain_score(trial.curve[trial.reached])) if is_judged else None,
            planned.desc["seed"],
            planned.unit,
            planned.repeat,
            setting_of(run, name, trial) if is_repeated else None,
            parent and (parent["step_name"], parent["worker_id"]),
            planned.model,
            planned.candidates and candidates_of(trial, folder.trial(name, trial)),
            [(part.subtrial_name, *progress(part)) for part in trial.parts],
            messages.index_of(trial.message),
            curves.get(trial),
            run.outdated(trial),
            weights and folder.relative(weights),
            list(bars_of(describer, name, trial, messages)),
        )

    names = {"fields": _FIELDS, "metrics": metrics, "hps": keys, "curveMetrics": curve_metrics}
    return names | {"rows": list(map(row, trials))}


def _scored_at(plan: StepPlan, trial: TrialState, axis: str) -> float | None:
    """The epoch or step of the report that gave a finished trial its score, if one did."""
    if trial.status != "finished" or trial.parts:
        return None
    metric = next(iter(plan.objectives), "")
    if trial.scored_epoch is not None:
        rows = [row for row in trial.history if row["epoch"] == trial.scored_epoch]
    else:
        rows = [
            r for r in trial.history if metric in r and r[metric] == trial.performance.get(metric)
        ]
    row = (rows[0] if trial.work.picks_best_epoch else rows[-1]) if rows else {}
    return row.get(axis)


class Bar(NamedTuple):
    """One attempt. `start` and `end` are in seconds since the run began."""

    start: float
    end: float | None
    """`None` while the attempt runs."""
    part: str | None
    outcome: str
    """The status that the attempt left its trial in, or `lost`, `interrupted` or `retried`."""
    message: int | None
    """The index of the message that says why the attempt failed, or ended early."""
    slots: list[tuple[str, str, str]]
    """The host, devices and slot on each of the attempt's nodes."""


def bars_of(
    describer: Describer, name: str, trial: TrialState, messages: MessageTable
) -> Iterator[Bar]:
    began, step = describer.run.start_time or 0, describer.run.steps[name]
    for training, attempt in ((t, a) for t in trial.trainings for a in t.attempts):
        outcome = _outcome(attempt, training, describer.trial_status(name, training))
        ending = attempt.ending
        failure = ending.message if ending and ending.status == "error" else None
        end = max(attempt.start, attempt.end or step.last_time or 0)
        slots = [(attempt.host, attempt.devices, attempt.slot), *attempt.other_slots]
        yield Bar(
            start=round(attempt.start - began, 4),
            end=None if outcome == "running" else round(end - began, 4),
            part=training.subtrial_name,
            outcome=outcome,
            message=messages.index_of(attempt.lost or failure),
            slots=[(host, ",".join(devices), slot) for host, devices, slot in slots],
        )


def _outcome(attempt: Attempt, training: TrialState, status: str) -> str:
    """How an attempt ended. `status` is the trial's current one, perhaps from a later attempt."""
    is_last = attempt is training.attempts[-1]
    if attempt.lost:
        return "interrupted" if attempt.is_blameless else "lost"
    if attempt.ending:
        is_retried = attempt.ending.status == "error" and not (is_last and training.has_ended)
        return "retried" if is_retried else attempt.ending.status
    if attempt.paused and not (is_last and status == "pruned"):
        return "paused"
    return status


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
