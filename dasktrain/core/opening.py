"""Opening a step: which of its trials survive an update, and which of them run again."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from dasktrain.core.planning import Parent, children, pruning_rule, search_size, search_trial
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import SettingError
from dasktrain.protocol.attempt_types import TRAINER_RULES
from dasktrain.spec.plain import same, value_key
from dasktrain.spec.planning.layers import add_sampled
from dasktrain.spec.planning.plan import DESC_CHOICE, StepPlan
from dasktrain.spec.work import work_of


def opening(
    run: RunState, plan: StepPlan, parents: Sequence[Parent], now: float
) -> events.StepOpened:
    """The event that opens a step, which says which trials are set aside and which run again."""
    step = run.steps[plan.name]
    everything = step.trials | step.set_aside
    updated = step.revision != run.revision
    opened = events.StepOpened(
        time=now,
        revision=run.revision,
        objective=next(iter(plan.objectives), None),
        trainer_rules=TRAINER_RULES,
    )
    if everything and max(run.redone.get(plan.name, 0), run.restarted) > step.revision:
        return dataclasses.replace(opened, afresh=True)
    # Current trials come first, so that they win over set-aside trials with the same identity.
    usable = [t for t in (*step.trials.values(), *step.set_aside.values()) if _can_rank(t, plan)]
    if plan.step.type == "search":
        assumed = {trial.number: assumed_hps(plan, trial) for trial in usable}
        wanted = _wanted_by_search(run, plan, usable, assumed) if updated else set(step.trials)
    else:
        asked = {child.identity: child for child in children(run, plan, parents)}
        pairs = [(t, asked[t.plan.identity]) for t in usable if t.plan.identity in asked]
        # What a parent is assumed to have had, its children had too.
        assumed = {
            t.number: {k: x for k, x in child.hps.items() if k not in (*t.sampled, DESC_CHOICE)}
            for t, child in pairs
        }
        wanted = _one_per_identity(t for t, c in pairs if _matches(t, c, assumed[t.number]))
    retry = step.status == "error" or run.retried > step.revision
    trials = [everything[number] for number in sorted(wanted)]
    accepted = {t.number for t in trials if any(_has_result(each, plan) for each in t.trainings)}
    # A trial that was pruned or stopped by the user runs again only if the step has no other.
    is_stuck = step.status == "error" and not any(t.status in ("finished", "error") for t in trials)

    def runs_again(trial: TrialState) -> bool:
        if trial.status == "error":
            return bool(trial.parts) if trial.number in accepted else retry
        if trial.status == "pruned" or trial.was_stopped_by_request:
            return is_stuck and trial.status == last_resort
        return trial.status == "stopped" and updated

    last_resort = "stopped" if any(t.status == "stopped" for t in trials) else "pruned"
    again = [trial.number for trial in trials if runs_again(trial)]
    aside = sorted(everything.keys() - wanted)
    assumed = {number: hps for number, hps in assumed.items() if hps and number in wanted}
    return dataclasses.replace(
        opened, set_aside=aside, again=again, accepted=sorted(accepted), assumed=assumed
    )


def assumed_hps(plan: StepPlan, trial: TrialState) -> dict[str, Any]:
    """The `was` of each key that came into the space after the trial was planned."""
    point = dict(trial.sampled)
    for key, domain in plan.space.domains.items():
        if domain.has_was and key not in point and domain.applies(point):
            point[key] = domain.was
    return {key: value for key, value in point.items() if key not in trial.sampled}


def contradicts(trial: TrialState, hps: Mapping[str, Any]) -> bool:
    """Whether the trial's desc, or a default of dasktrain's, shows that it did not have `hps`."""

    def is_kept(old: Any, new: Any) -> bool:
        if not isinstance(new, dict):
            return same(old, new) or same(old, {"type": new})
        old = {"type": old} if isinstance(old, str) else old
        return isinstance(old, dict) and all(is_kept(x, new.get(key)) for key, x in old.items())

    try:
        claimed = work_of(add_sampled(trial.plan.desc, hps)).with_defaults()
    except (SettingError, ValueError):  # the trial is of an older pipeline, which `hps` do not fit
        return True
    return not is_kept(dict(trial.work.with_defaults()), dict(claimed))


def _can_rank(trial: TrialState, plan: StepPlan) -> bool:
    """False for a finished trial that lacks an objective, as after an update has added one."""
    return trial.status != "finished" or plan.objectives.keys() <= trial.performance.keys()


def _has_result(trial: TrialState, plan: StepPlan) -> bool:
    """Whether a trial that failed over a missing metric has all the step's current objectives."""
    return trial.lacks_objective and plan.objectives.keys() <= trial.performance.keys()


def _matches(trial: TrialState, asked: events.TrialPlanned, assumed: Mapping[str, Any]) -> bool:
    """Whether an existing trial is the one that the pipeline asks for, whatever its number."""
    if assumed and contradicts(trial, assumed):
        return False
    if not same(add_sampled(trial.plan.desc, assumed) if assumed else trial.plan.desc, asked.desc):
        return False
    # A folder's model is matched by name, since its `worker_id` shifts when another is added.
    parent = trial.plan.parent if asked.model else asked.parent
    own = dataclasses.replace(
        asked,
        number=trial.number,
        desc=trial.plan.desc,
        hps=trial.plan.hps,
        parent=parent,
        first_rung=trial.plan.first_rung,
    )
    return own == trial.plan


def _one_per_identity(trials: Iterable[TrialState]) -> set[int]:
    """One trial for each identity: a finished one if there is one, else the first."""
    chosen: dict[str, int] = {}
    for trial in sorted(trials, key=lambda trial: trial.status != "finished"):
        chosen.setdefault(trial.plan.identity, trial.number)
    return set(chosen.values())


def _wanted_by_search(
    run: RunState,
    plan: StepPlan,
    trials: Collection[TrialState],
    assumed: Mapping[int, dict[str, Any]],
) -> set[int]:
    """The numbers of the trials that still belong to the search after an update."""
    points = {trial: trial.sampled | assumed[trial.number] for trial in trials}

    def fits(trial: TrialState) -> bool:
        index, hps = trial.plan.index, points[trial]
        return (
            index is not None
            and plan.space.misfit(hps) is None
            and not plan.space.forbids(hps)
            and _matches(trial, search_trial(plan, -1, index, hps), assumed[trial.number])
            and trial.pruned_by in (None, pruning_rule(plan))
        )

    step = run.steps[plan.name]
    fitting = _with_their_rivals(step, plan, [trial for trial in trials if fits(trial)])
    numbers = _one_per_identity(fitting)
    in_order = sorted((t for t in fitting if t.number in numbers), key=lambda t: t.plan.index or 0)
    if plan.sampler.type == "grid":  # a grid tries each point once
        firsts = {value_key(points[trial]): trial for trial in reversed(in_order)}
        in_order = [trial for trial in in_order if firsts[value_key(points[trial])] is trial]
    staying = _with_their_rivals(step, plan, in_order[: search_size(run, plan)])
    return {trial.number for trial in staying}


def _with_their_rivals(
    step: StepState, plan: StepPlan, trials: list[TrialState]
) -> list[TrialState]:
    """`trials`, without those that were pruned in comparison with a trial that is now gone."""
    everything = step.trials | step.set_aside
    gone = everything.keys() - {trial.number for trial in trials}
    # A reproducible pruner saw only lower indexes, however many trials were planned by then.
    by_index = plan.step.reproducible and not plan.rungs.pause

    @functools.cache
    def first_gone(absent: frozenset[int]) -> float:
        places = ((everything[n].plan.index or 0) if by_index else n for n in gone - absent)
        return min(places, default=math.inf)

    def stands(trial: TrialState) -> bool:
        if not (trial.pruned_by and trial.rivals):
            return True
        seen = (trial.plan.index or 0) if by_index else trial.rivals.planned
        return seen <= first_gone(trial.rivals.absent)

    return list(filter(stands, trials))
