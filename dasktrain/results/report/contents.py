"""The contents of a report as plain data: all of them, or what is new to a page that has some.

Names that the user chose are never used as keys, because a JavaScript object already has some keys,
such as `constructor`.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.results.report.importance import LEAST_TRIALS, Importance, importances
from dasktrain.results.report.standings import standings
from dasktrain.results.report.trials import axis_of, bars_of, batch
from dasktrain.results.report.values import MessageTable, plain_hp
from dasktrain.search import ranking
from dasktrain.spec.plain import digest
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.space import Domain
from dasktrain.views.records import Describer, scores_of


class StepCursor(NamedTuple):
    version: int = -1
    status: str = ""
    about: str = ""
    """A hash of all that the page knows of the step besides its trials."""


class Cursor(NamedTuple):
    """What a page has. It counts events, so it also holds for another server process."""

    run: str = ""
    alive: bool = False
    steps: tuple[StepCursor, ...] = ()


class Analyses:
    """The parts of a step's contents that look at all its trials. A server computes them rarely."""

    def standings(self, run: RunState, plan: StepPlan) -> dict[str, Any]:
        return standings(run, plan)

    def importances(self, run: RunState, plan: StepPlan) -> list[Importance]:
        return importances(plan, list(run.steps[plan.name].trials.values()))


def contents(
    describer: Describer,
    since: Cursor | None = None,
    wanted: Collection[tuple[str, int]] = (),
    analyses: Analyses | None = None,
) -> dict[str, Any]:
    """What has changed `since`. The `wanted` trials come with their curves in any case."""
    run, now, messages = describer.run, time.time(), MessageTable()
    plans = list(run.inputs.plans.values())
    identity = digest(run.start_time, run.revision, run.has_new_libraries)
    if since is None or since.run != identity or len(since.steps) != len(plans):
        since = Cursor(steps=(StepCursor(),) * len(plans))
    steps, cursors = [], []
    for plan, known in zip(plans, since.steps, strict=True):
        step, about = run.steps[plan.name], _about(describer, plan, analyses or Analyses())
        cursors.append(cursor := StepCursor(step.version, step.status, digest(about)))
        changed = step.changed_since(known.version)
        is_other = known.status != step.status or known.version > step.version
        is_whole = is_other or (known.version < step.version and len(changed) == len(step.trials))
        if is_whole:
            changed = list(step.trials.values())
        elif since.alive != describer.alive:  # without a master, no trial runs
            changed += step.unfinished()
        first = [step.trials[n] for name, n in wanted if name == plan.name and n in step.trials]
        trials = list(dict.fromkeys([*first, *_best_first(plan, about["kept"], changed)]))
        is_running = about["status"] == "running"
        steps.append(
            {
                "name": plan.name,
                "seconds": step.elapsed(now) if is_running else step.spent,
                "about": about if cursor.about != known.about else None,
                "isWhole": is_whole,
                "trials": batch(describer, plan, trials, messages) if trials else None,
                "aside": [
                    (trial.number, list(bars_of(describer, plan.name, trial, messages)))
                    for trial in ((*step.set_aside.values(), *step.archived) if is_whole else ())
                ],
            }
        )
    return {
        "cursor": Cursor(identity, describer.alive, tuple(cursors)),
        "name": run.inputs.pipeline.name,
        "status": "crashed" if describer.has_crashed else describer.status,
        "message": run.message,
        "start": run.start_time,
        "written": now,
        "leastTrials": LEAST_TRIALS,
        "steps": steps,
        "messages": messages.messages,
    }


def _about(describer: Describer, plan: StepPlan, analyses: Analyses) -> dict[str, Any]:
    run, pruner = describer.run, plan.step.pruner
    return {
        "type": plan.step.type,
        "status": describer.step_status(plan.name),
        "message": describer.step_message(plan.name),
        "parentSteps": [parent.name for parent in plan.parent_steps if run.is_current(plan.name)],
        "objectives": list(plan.objectives.items()),
        "parts": str(plan.parts) if plan.parts else None,
        "hasSpreads": _has_subtrial_scores(plan),
        "axis": plan.step.progress or axis_of(plan),
        "pruner": pruner and pruner.type,
        "domains": [_axis(key, domain) for key, domain in plan.domains.items()],
        "importances": analyses.importances(run, plan),
        **analyses.standings(run, plan),
    }


def _best_first(plan: StepPlan, kept: list[int], trials: Iterable[TrialState]) -> list[TrialState]:
    places = {number: place for place, number in enumerate(kept)}

    def order(trial: TrialState) -> tuple[object, ...]:
        costs = ranking.costs(scores_of(trial), plan.objectives)
        place, is_unranked = (
            places.get(trial.number, len(kept)),
            costs is None or trial.status == "error",
        )
        return (
            place,
            trial.status != "running",
            is_unranked,
            trial.status != "finished",
            costs or (),
        )

    return sorted(trials, key=order)


def _has_subtrial_scores(plan: StepPlan) -> bool:
    """A model that is made of folds has deviations wherever it is scored, also in a later step."""
    scored = plan.parent_steps if plan.evaluates else ()
    return bool(plan.parts) or any(map(_has_subtrial_scores, scored))


def _axis(key: str, domain: Domain) -> dict[str, Any]:
    return {
        "name": key,
        "log": domain.is_log,
        "whole": bool(domain.is_whole or domain.choice),
        "choices": domain.choice and list(map(plain_hp, domain.choice)),
    }
