"""One-line descriptions of what each step of a pipeline will do."""

from __future__ import annotations

from collections.abc import Iterable

from dasktrain.spec.planning.dependencies import uses_after
from dasktrain.spec.planning.plan import StepPlan


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def in_words(names: Iterable[str]) -> str:
    """The names joined as in "a, b and c"."""
    *most, last = list(names) or [""]
    return f"{', '.join(most)} and {last}" if most else last


def _trials(plan: StepPlan) -> int | None:
    """How many trials a step will have at most, if that is known beforehand."""
    if plan.step.type == "search":
        return plan.trials
    if plan.step.type == "ensemble":
        return 1
    take = plan.step.take
    kept = [min(take, step.trials or take) if take else _kept(step) for step in plan.parent_steps]
    if None in kept:
        return None
    parents = sum(filter(None, kept)) or len(plan.folder) or 1
    return parents * len(plan.step.units or [None]) * plan.step.repeats


def _kept(plan: StepPlan) -> int | None:
    """How many records a step will keep at most, if that is known beforehand."""
    keep, trials = plan.step.keep, _trials(plan)
    if isinstance(keep, int):
        return min(keep, trials or keep)
    if keep is None and plan.step.type == "search":
        return 1 if len(plan.objectives) == 1 else None
    return trials


def _may_lack_parents(plan: StepPlan) -> bool:
    """Whether pruning in an earlier search may leave this step fewer parents than `keep` says."""
    parents = plan.parent_steps if plan.step.type != "ensemble" and not plan.step.take else ()
    return any((p.step.pruner and _kept(p) != 1) or _may_lack_parents(p) for p in parents)


def describe_step(plan: StepPlan, planned: int | None = None) -> str:
    """One line on what a step will do. `planned` is its number of trials, if already known."""
    step, trials = plan.step, planned or _trials(plan)
    parts = [count(trials, "trial") if trials else "trials"]
    if step.type == "ensemble":
        parts[0] = f"combines models, by {next(iter(plan.objectives))},"
    elif step.type != "search":
        up_to = "up to " if not planned and _may_lack_parents(plan) else ""
        parts[0] = f"{step.type}s {up_to + count(trials, 'model') if trials else 'models'}"
    if step.type == "search":
        grid_is_larger = plan.sampler.type == "grid" and (plan.size or 0) > (trials or 0)
        parts[0] += f" by {plan.sampler.type} over {', '.join(plan.domains)}"
        parts += ["the grid has more points than that"] if grid_is_larger else []
        verb = "paused and pruned" if plan.rungs.pause else "pruned"
        parts += [f"{verb} by {step.pruner.type}"] if step.pruner else []
        parts += [f"learning from {in_words(step.learn_from)}"] if step.learn_from else []
        parts += [f"for up to {count(step.epoch_budget, 'epoch')}"] if step.epoch_budget else []
        parts += [f"for up to {step.time_budget:g} s"] if step.time_budget else []
        parts += [f"until {step.target:g} is reached"] if step.target is not None else []
    elif plan.parent_steps or plan.folder:
        parents = in_words(parent.name for parent in plan.parent_steps)
        best = f"the {step.take} best settings of " if step.take else ""
        parts[0] += f" from {best}{parents or step.models_folder}"
    parts += [f"each in {plan.parts}"] if plan.parts else []
    parts += [f"up to {plan.max_group_size} together in a slot"] if plan.max_group_size > 1 else []
    if plan.objectives and (step.type == "search" or isinstance(step.keep, int)):
        goals = ", ".join(f"{direction} {metric}" for metric, direction in plan.objectives.items())
        most = min(filter(None, (_kept(plan), planned)), default="the Pareto front")
        kept = "all" if step.keep == "all" else most
        parts.append(f"keeps {kept} by {goals}")
    if uses_after(plan.pipeline) and plan.position:
        parts += _waits(plan)
    return f"{plan.name}: {'; '.join(parts)}"


def _waits(plan: StepPlan) -> list[str]:
    """Phrases on the steps that a step waits for, other than its parents."""
    parents = {parent.name for parent in plan.parent_steps}
    others = [name for name in plan.waits_for if name not in parents]
    if not others:
        return [] if parents else ["waits for no other step"]
    why = " (the step before it; set after to change that)" if plan.step.after is None else ""
    return [f"{'also ' if parents else ''}waits for {in_words(others)}{why}"]
