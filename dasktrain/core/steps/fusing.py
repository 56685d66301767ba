"""Which trials share a slot under `trainer.fuse`, and how many slots a step needs for them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from dasktrain.core.slots import Lease
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.fusing import groups_in_space, shapes_the_group

GROUPS_AHEAD = 4
"""To fill a group, a search proposes trials until this many groups' worth are waiting."""


def _capacity(plan: StepPlan, trial: TrialState) -> int:
    """The most trials that a group with this trial may have."""
    capacity = plan.group_size_of(trial.work)
    return min(capacity, trial.group_limit or capacity)


def _group_of(trial: TrialState) -> tuple[str, float]:
    """A key that is equal for trials that may be fused: same `group_key` and share of a GPU."""
    return trial.work.group_key, trial.least_gpus


def active_trials(lease: Lease) -> list[TrialState]:
    return [trial for trial in lease.running if trial not in lease.leaving]


def has_capacity(plan: StepPlan, lease: Lease) -> bool:
    group = active_trials(lease)
    return all(len(group) < _capacity(plan, trial) for trial in group)


def compatible_with(
    plan: StepPlan, lease: Lease, waiting: Iterable[TrialState]
) -> Iterator[TrialState]:
    group, size = _group_of(lease.trials[0]), len(active_trials(lease))
    return (each for each in waiting if _group_of(each) == group and size < _capacity(plan, each))


def may_propose(plan: StepPlan, lease: Lease, state: StepState) -> bool:
    """Whether to propose more trials now. A model-based sampler waits for pending results."""
    learns = plan.sampler.type not in ("random", "grid") or plan.rungs.pause
    has_enough = len(state.waiting) >= GROUPS_AHEAD * plan.max_group_size
    return not (has_enough or (learns and lease.leaving))


def slots_in_demand(plan: StepPlan, state: StepState, coming: int) -> int:
    """The slots needed by the running and waiting trials, and by `coming` future trials."""

    def kind_of(trial: TrialState) -> tuple[int, str, float]:
        return _capacity(plan, trial), *_group_of(trial)

    counts = Counter(map(kind_of, (*state.running.values(), *state.waiting.values())))
    slots = defaultdict(set)
    for trial in state.running.values():
        slots[kind_of(trial)].add(trial.attempts[-1].slot)
    shares = {kind: count / kind[0] for kind, count in counts.items()}
    planned = sum(max(math.ceil(share), len(slots[kind])) for kind, share in shares.items())
    return max(
        planned + coming // plan.max_group_size,
        math.ceil(sum(shares.values()) + coming / plan.max_group_size),
    )


def sizing_warning(plan: StepPlan, state: StepState) -> str | None:
    """A warning for a step whose groups cannot be even half full."""
    step, capacity, parts = plan.step, plan.max_group_size, len(plan.parts) or 1
    if capacity == 1:
        return None
    if step.type == "search":
        trials = (plan.trials or math.inf) * parts / groups_in_space(plan.domains)
        most = max(trials, parts)
    else:
        trainings = (each for trial in state.trials.values() for each in trial.trainings)
        groups = Counter(each.work.group_key for each in trainings if each.work.group_size > 1)
        most = max(groups.values(), default=capacity)
    most = min(most, step.concurrency or most, (step.reproducible or most) * parts)
    if most * 2 >= capacity:
        return None
    keys = [key for key in plan.domains if shapes_the_group(key)]
    advice = f", or search fewer values of {', '.join(keys)}" if keys else ""
    return (
        f"about {math.ceil(most)} of its {capacity} model slots can be filled at a time, and an "
        f"empty one costs as much as a full one; lower trainer.fuse, which a step inherits{advice}"
    )
