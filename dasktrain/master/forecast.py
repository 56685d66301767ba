"""In words: what a pipeline is going to do, and what an update is going to keep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dasktrain.core import wanted
from dasktrain.core.run_state import RunState, best_of
from dasktrain.core.trial_state import TrialState
from dasktrain.spec.plan import StepPlan


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _trials(plan: StepPlan) -> int | None:
    """How many trials a step will have at most, if that is known beforehand."""
    if plan.step.type == "search":
        return plan.trials
    parents = _kept(plan.source) if plan.source else len(plan.folder) or 1
    return parents and parents * len(plan.step.units or [None]) * plan.step.repeats


def _kept(plan: StepPlan) -> int | None:
    keep, trials = plan.step.keep, _trials(plan)
    if isinstance(keep, int):
        return min(keep, trials or keep)
    if keep is None and plan.step.type == "search":
        return 1 if len(plan.objectives) == 1 else None
    return trials


def describe_step(plan: StepPlan) -> str:
    step, trials = plan.step, _trials(plan)
    parts = [count(trials, "trial") if trials else "trials"]
    if step.type != "search":
        parts[0] = f"{step.type}s {count(trials, 'model') if trials else 'models'}"
    if step.type == "search":
        larger = plan.sampler.type == "grid" and (plan.size or 0) > (trials or 0)
        parts[0] += f" by {plan.sampler.type} over {', '.join(plan.domains)}"
        parts += ["the grid has more points than that"] if larger else []
        parts += [f"pruned by {step.pruner.type}"] if step.pruner else []
        parts += [f"for up to {step.time_budget:g} s"] if step.time_budget else []
        parts += [f"until {step.target:g} is reached"] if step.target is not None else []
    elif plan.source or plan.folder:
        parts[0] += f" from {plan.source.name if plan.source else step.models_folder}"
    if plan.objectives and (step.type == "search" or isinstance(step.keep, int)):
        goals = ", ".join(f"{way} {metric}" for metric, way in plan.objectives.items())
        kept = "all" if step.keep == "all" else _kept(plan) or "the Pareto front"
        parts.append(f"keeps {kept} by {goals}")
    return f"{plan.name}: {'; '.join(parts)}"


def describe_plans(plans: Mapping[str, StepPlan]) -> Iterator[str]:
    return (f"  {describe_step(plan)}" for plan in plans.values())


def describe_update(run: RunState) -> Iterator[str]:
    """For a run whose new pipeline is stored, and whose steps have yet to catch up."""
    foreseen: dict[str, list[TrialState]] = {}
    for name, plan in run.inputs.plans.items():
        step = run.steps[name]
        everything = step.trials | step.set_aside
        redone = run.redone.get(name, 0) > step.revision
        if not everything or redone:
            aside = f"sets aside {count(len(step.trials), 'trial')}, and " if everything else ""
            yield f"  {name}: {aside}runs from the start"
            continue
        if plan.source and plan.source.name not in foreseen:
            yield f"  {name}: keeps the trials whose parent {plan.source.name} still keeps"
            continue
        parents = wanted.parents_of(run, plan, foreseen[plan.source.name] if plan.source else ())
        opened = wanted.opening(run, plan, parents, 0.0)
        gone = set(opened.set_aside)
        staying = [trial for number, trial in everything.items() if number not in gone]
        done = [trial for trial in staying if trial.has_ended and trial.number not in opened.again]
        total = (
            plan.trials if plan.step.type == "search" else len(wanted.children(run, plan, parents))
        )
        more = "more" if total is None else count(total - len(done), "trial")
        if total != len(done) and (plan.step.time_budget or plan.step.target is not None):
            more += " if its budget and target leave room"
        leaving = len(gone & step.trials.keys())
        line = f"  {name}: keeps {count(len(done), 'trial')}, sets aside {leaving}, runs {more}"
        if total == len(done):
            kept = best_of(plan, done)
            if lacking := sum(trial.weights_dropped for trial in kept):
                line += f", retrains {lacking} whose weights had been removed"
            elif kept:
                foreseen[name] = kept
            if plan.step.type == "search" and plan.sampler.type != "grid":
                line += " (to try new points, raise trials)"
        yield line
