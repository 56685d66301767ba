"""Describing which trials `--update` will keep, set aside and run."""

from __future__ import annotations

from collections.abc import Iterator

from dasktrain.core import planning
from dasktrain.core.state.run_state import RunState, best_of
from dasktrain.core.state.trial_state import TrialState
from dasktrain.views.plans import count


def describe_update(run: RunState) -> Iterator[str]:
    """Yield a summary line per step, after the new pipeline is stored but before any step opens."""
    foreseen: dict[str, list[TrialState]] = {}
    for name, plan in run.inputs.plans.items():
        step = run.steps[name]
        everything = step.trials | step.set_aside
        redone = run.redone.get(name, 0) > step.revision
        if not everything or redone:
            aside = f"sets aside {count(len(step.trials), 'trial')}, and " if everything else ""
            yield f"  {name}: {aside}runs from the start"
            continue
        if any(parent.name not in foreseen for parent in plan.parent_steps):
            parent_steps = " or ".join(parent.name for parent in plan.parent_steps)
            yield f"  {name}: keeps the trials whose parents are still kept by {parent_steps}"
            continue
        parents = planning.parents_of(run, plan, foreseen.__getitem__)
        opened = planning.opening(run, plan, parents, 0.0)
        gone = set(opened.set_aside)
        staying = [trial for number, trial in everything.items() if number not in gone]
        done = [trial for trial in staying if trial.has_ended and trial.number not in opened.again]
        total = (
            plan.trials
            if plan.step.type == "search"
            else len(planning.children(run, plan, parents))
        )
        more = "more" if total is None else count(total - len(done), "trial")
        budget = plan.step.time_budget or plan.step.epoch_budget
        if total != len(done) and (budget or plan.step.target is not None):
            more += " if its budget and target allow"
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
