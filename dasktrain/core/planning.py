"""Planning a step: when it may begin, which trials it has, and which of them survive an update."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, best_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import RunFailed, SettingError
from dasktrain.protocol.attempt_types import TRAINER_RULES
from dasktrain.search import ranking
from dasktrain.spec.pipeline import MeanOfLast
from dasktrain.spec.plain import digest, same, value_key
from dasktrain.spec.planning.layers import add_sampled
from dasktrain.spec.planning.limits import too_many_trials
from dasktrain.spec.planning.plan import DESC_CHOICE, FolderModel, StepPlan
from dasktrain.spec.planning.subtrials import Subtrials
from dasktrain.spec.work import Work, hashed_desc, work_of

SMOKE_TRIALS = 2


@dataclass(frozen=True, kw_only=True)
class Parent:
    """A kept trial of an earlier step, or a model of a `models_folder`."""

    identity: str
    version: Any
    """Changes when the parent is retrained, so that children of its old weights are redone."""
    link: dict[str, Any]
    """The `step_name` and `worker_id` by which a child names this parent."""
    desc: dict[str, Any]
    hps: dict[str, Any]
    model: str | None = None
    unit: str | None = None
    repeat: int = 0
    parts: Subtrials = field(default_factory=Subtrials)


def parents_of(
    run: RunState, plan: StepPlan, foreseen: Mapping[str, list[TrialState]] | None = None
) -> list[Parent]:
    """A step's parent trials, ordered by the step that they come from, and then best first.

    `foreseen` has the trials that steps will end with, to forecast the parents before they do.
    """

    def chosen(step: StepPlan) -> list[TrialState]:
        trials = foreseen[step.name] if foreseen else list(run.steps[step.name].trials.values())
        if plan.step.take:
            return _best_settings(step, trials, plan.step.take)
        return best_of(step, trials) if foreseen else run.kept(step.name)

    if not plan.parent_steps:
        return [_from_folder(model) for model in plan.folder]
    return [
        Parent(
            identity=trial.plan.identity,
            version=(trial.fingerprint, trial.trained),
            link={"step_name": step.name, "worker_id": trial.number},
            desc=trial.assumed_desc,
            hps=trial.plan.hps,
            unit=trial.plan.unit,
            repeat=trial.plan.repeat,
            parts=trial.subtrials,
        )
        for step in plan.parent_steps
        for trial in chosen(step)
    ]


def _best_settings(search: StepPlan, trials: list[TrialState], count: int) -> list[TrialState]:
    """A search's best finished trials, and then those that it cut short, the furthest first."""
    objective = dict([next(iter(search.objectives.items()))])
    cut_short = [
        (-trial.epoch, costs, trial.number)
        for trial in trials
        if trial.status in ("pruned", "stopped") and not trial.was_stopped_by_request
        if (costs := ranking.costs(trial.performance, objective))
    ]
    by_number = {trial.number: trial for trial in trials}
    ranked = best_of(search, trials, "all") + [by_number[each[-1]] for each in sorted(cut_short)]
    by_point: dict[str, TrialState] = {}
    for trial in ranked:
        by_point.setdefault(trial.point, trial)
    return list(by_point.values())[:count]


def _from_folder(model: FolderModel) -> Parent:
    return Parent(
        identity=digest(model.name, model.desc),
        version=model.content,
        model=model.name,
        link={"step_name": model.step_name, "worker_id": model.worker_id},
        desc=model.desc,
        hps=model.hps,
    )


def _conditions(plan: StepPlan, work: Work) -> list[Any]:
    """The settings, besides the desc and the parent, that affect a trial's result."""
    picks_best_epoch = work.picks_best_epoch and plan.step.type != "evaluate"
    objective = next(iter(plan.objectives.items()), None) if picks_best_epoch else None
    # Newer keys are included only when set, so that the fingerprints of stored runs do not change.
    later: dict[str, Any] = {"processes": plan.step.processes} if plan.step.processes else {}
    if plan.pipeline.env:
        later["env"] = plan.pipeline.env
    if scores_best_report(plan, work):
        later["best_by"] = next(iter(plan.objectives.items()))
    if isinstance(plan.step.score, MeanOfLast):
        later["mean_of_last"] = [plan.step.score.mean_of_last, sorted(plan.objectives)]
    if plan.step.progress:
        later["progress"] = plan.step.progress
    if plan.step.take and work.gets_parent_files:
        later["gets_parent_files"] = False
    return [plan.evaluates, plan.needs_parent_weights, objective, *sorted(later.items())]


def scores_best_report(plan: StepPlan, work: Work) -> bool:
    return plan.step.score == "best" and not work.picks_best_epoch


def _scores_saved(plan: StepPlan, work: Work) -> bool:
    return plan.step.score == "saved" and not work.picks_best_epoch


def gets_parent_files(plan: StepPlan, work: Work) -> bool:
    return plan.needs_parent_weights or (work.gets_parent_files and not plan.step.take)


def pruning_rule(plan: StepPlan) -> str | None:
    pruner = plan.step.pruner
    return digest(pruner.model_dump(), next(iter(plan.objectives.items()))) if pruner else None


def fingerprint(run: RunState, plan: StepPlan, trial: TrialState) -> str:
    """A hash that two trials share, also across runs, only if they are the same experiment."""
    desc = hashed_desc(trial.next_desc)
    parent = parent_of(run, plan, trial)
    ancestry: Any = (
        parent.content if isinstance(parent, FolderModel) else parent and parent.fingerprint
    )
    if trial.plan.candidates:
        ancestry = [linked(run, link).fingerprint for link in trial.plan.candidates]
    smoke = run.inputs.stored.smoke
    return digest(desc, _conditions(plan, trial.work), run.inputs.content, ancestry, smoke)


def linked(run: RunState, link: Mapping[str, Any]) -> TrialState:
    return run.steps[link["step_name"]].trials[link["worker_id"]]


def parent_of(run: RunState, plan: StepPlan, trial: TrialState) -> TrialState | FolderModel | None:
    """A trial's parent. A subtrial that loads weights gets the parent's matching subtrial."""
    link = trial.plan.parent
    if link is None:
        return None
    if plan.parent_steps:
        parent = linked(run, link)
        loads = plan.needs_parent_weights or trial.work.names_parent_model
        if loads and trial.composite and trial.composite.subtrials == parent.subtrials:
            return parent.parts[trial.part or 0]
        return parent
    return next(model for model in plan.folder if model.name == trial.plan.model)


def holder_of_weights(run: RunState, plan: StepPlan, trial: TrialState) -> tuple[str, TrialState]:
    """The step and trial that have a trial's model: the parent, if an evaluation saved none."""
    parent = parent_of(run, plan, trial) if plan.step.type == "evaluate" else None
    if trial.weights is None and trial.plan.parent and isinstance(parent, TrialState):
        return holder_of_weights(run, run.inputs.plans[trial.plan.parent["step_name"]], parent)
    return plan.name, trial


def search_trial(plan: StepPlan, number: int, index: int, hps: Any) -> events.TrialPlanned:
    desc = plan.search_desc(index, hps)
    return events.TrialPlanned(
        number=number,
        index=index,
        identity=plan.search_identity(index),
        desc=desc,
        hps=hps,
        origin=digest(_conditions(plan, work_of(desc))),
        folds=plan.parts.folds,
        seeds=plan.parts.seeds,
        scores_saved=_scores_saved(plan, work_of(desc)),
    )


def children(run: RunState, plan: StepPlan, parents: Sequence[Parent]) -> list[events.TrialPlanned]:
    """A non-search step's trials, not yet numbered: one per parent, entry of `units` and repeat."""
    if plan.step.type == "ensemble":
        return [_ensemble(plan, parents)]
    if problem := too_many_trials(len(parents) or 1, plan):
        raise RunFailed(f'step "{plan.name}" cannot begin: {problem}')
    found = list(_children(plan, parents))
    if not run.inputs.stored.smoke:
        return found
    # A smoke test runs few children: one for each parent step, then other units before repeats.
    found.sort(key=lambda child: child.repeat)
    firsts = {(child.parent or {}).get("step_name"): child for child in reversed(found)}
    found.sort(key=lambda child: child not in firsts.values())
    return found[: max(SMOKE_TRIALS, len(firsts))]


def _ensemble(plan: StepPlan, parents: Sequence[Parent]) -> events.TrialPlanned:
    """Plan an ensemble. The first parent's desc supplies its loss and metrics."""
    identity = plan.child_identity(None, None, 0)
    desc = plan.child_desc(parents[0].desc, None, identity, 0)
    return events.TrialPlanned(
        number=-1,
        identity=identity,
        desc=desc,
        hps={},
        origin=digest(_conditions(plan, work_of(desc)), [parent.version for parent in parents]),
        candidates=[parent.link for parent in parents],
    )


def _children(plan: StepPlan, parents: Sequence[Parent]) -> Iterator[events.TrialPlanned]:
    units, repeats = plan.step.units or (None,), range(plan.step.repeats)
    for parent, unit, repeat in itertools.product(parents or (None,), units, repeats):
        identity = plan.child_identity(parent.identity if parent else None, unit, repeat)
        desc = plan.child_desc(parent.desc if parent else None, unit, identity, repeat)
        work = work_of(desc)
        evaluated = parent if plan.step.type == "evaluate" else None
        version = parent.version if parent and gets_parent_files(plan, work) else None
        parts = plan.subtrials_of_child(work, parent.parts if parent else Subtrials())
        yield events.TrialPlanned(
            number=-1,
            identity=identity,
            desc=desc,
            hps=plan.child_hps(parent.hps, parent.desc, desc, unit) if parent else {},
            parent=parent.link if parent else None,
            model=parent.model if parent else None,
            origin=digest(_conditions(plan, work), version),
            unit=unit.name if unit else parent.unit if parent else None,
            repeat=evaluated.repeat if evaluated else repeat,
            folds=parts.folds,
            seeds=parts.seeds,
            scores_saved=_scores_saved(plan, work),
        )


def search_size(run: RunState, plan: StepPlan) -> int | None:
    if run.inputs.stored.smoke:
        return min(plan.trials or SMOKE_TRIALS, SMOKE_TRIALS)
    return plan.trials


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


def is_settled(run: RunState, plan: StepPlan) -> bool:
    """Whether a step has no work left: finished, with its weights, and for the current parents."""
    step = run.steps[plan.name]
    if not run.is_finished(plan.name) or any(t.weights_dropped for t in run.kept(plan.name)):
        return False
    if plan.step.type == "search":
        return True
    asked = {(child.identity, child.origin) for child in children(run, plan, parents_of(run, plan))}
    return asked == {(trial.plan.identity, trial.plan.origin) for trial in step.trials.values()}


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


class StepOrder:
    """Hands out each step once, when the steps that it waits for have finished.

    Steps that an earlier master finished are handed out too: an update may have changed their
    parents.
    """

    def __init__(self, plans: Mapping[str, StepPlan]) -> None:
        self.not_begun = dict(plans)
        self.failures: dict[str, str] = {}
        """The message of each step that has failed. The steps that wait for one never begin."""
        self._finished: set[str] = set()

    def begin_ready(self) -> list[StepPlan]:
        """The steps that have nothing left to wait for, each once, in the pipeline's order."""
        ready = [n for n, plan in self.not_begun.items() if self._finished >= set(plan.waits_for)]
        return [self.not_begun.pop(name) for name in ready]

    def note_end(self, name: str, failure: str | None) -> None:
        if failure is None:
            self._finished.add(name)
        else:
            self.failures[name] = failure
