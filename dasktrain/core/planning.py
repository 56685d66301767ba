"""Planning a step: when it may begin, and which trials it has."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState, best_of
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import RunFailed
from dasktrain.search import ranking
from dasktrain.spec.pipeline import MeanOfLast
from dasktrain.spec.plain import digest
from dasktrain.spec.planning.limits import too_many_trials
from dasktrain.spec.planning.plan import FolderModel, StepPlan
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


def is_settled(run: RunState, plan: StepPlan) -> bool:
    """Whether a step has no work left: finished, with its weights, and for the current parents."""
    step = run.steps[plan.name]
    if not run.is_finished(plan.name) or any(t.weights_dropped for t in run.kept(plan.name)):
        return False
    if plan.step.type == "search":
        return True
    asked = {(child.identity, child.origin) for child in children(run, plan, parents_of(run, plan))}
    return asked == {(trial.plan.identity, trial.plan.origin) for trial in step.trials.values()}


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
