"""Greedy ensemble selection with replacement, on predictions for held-out rows."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from dasktrain.errors import TrialError
from dasktrain.protocol.members import Member, scaled
from dasktrain.training.inference.averaging import Averager, Outputs, mix
from dasktrain.training.job import Job
from dasktrain.training.scoring.goals import is_validated, objective_goals
from dasktrain.training.trial import TrainerTrial

PICKS = 25
_ROUNDING = 1e-6
"""A relative gain below this may be rounding error, and does not count as an improvement."""

Cost = tuple[float, float]
"""The objective, negated if it is maximised, and the loss, which breaks ties."""


def choose(job: Job, trial: TrainerTrial) -> list[Member]:
    """Select the members of the ensemble. Those of the best single candidate come first."""
    candidates = _candidates(trial.candidates)
    groups, goal = list(candidates.values()), objective_goals(job.objectives)[0]
    averager = Averager(job, trial, groups[0][0], is_validated)
    outputs = averager.outputs_of(groups)
    if not all(outputs) or len({frozenset(each) for each in outputs}) > 1:
        raise TrialError("an ensemble is chosen on val rows, which its parents do not all have")
    averager.join_batches(outputs)
    sign = 1 if goal.mode == "min" else -1

    def cost_of(mean: Outputs) -> Cost:
        scores = averager.scores(mean)
        costs = sign * goal.value_in(scores), scores.get("val_loss", 0.0)
        return (math.inf, math.inf) if math.isnan(sum(costs)) else costs

    picks = Counter(greedy(outputs, cost_of))
    for position, name in enumerate(candidates):
        alone, share = sign * cost_of(outputs[position])[0], picks[position] / picks.total()
        print(f"{name}: {goal.metric} {alone:.5g} alone, share {share:.3g}")
    chosen = (scaled(groups[position], n / picks.total()) for position, n in picks.items())
    return [member for group in chosen for member in group]


def greedy(outputs: Sequence[Outputs], cost_of: Callable[[Outputs], Cost]) -> list[int]:
    """Add the candidate that most improves the mean, `PICKS` times, and keep the best prefix.

    The first pick is the best single candidate, so the ensemble is never worse than that.
    """
    picks: list[int] = []
    mean, best, length = outputs[0], (math.inf, math.inf), 1
    for count in range(1, PICKS + 1):
        weights = [1 - 1 / count, 1 / count]
        means = (mix([mean, each], weights) if picks else each for each in outputs)
        cost, pick, mean = min((cost_of(each), index, each) for index, each in enumerate(means))
        picks.append(pick)
        if count == 1 or _is_better(cost, best):
            best, length = cost, count
    return picks[:length]


def _is_better(cost: Cost, best: Cost) -> bool:
    ours, theirs = (cost[1], best[1]) if cost[0] == best[0] else (cost[0], best[0])
    return ours < theirs - _ROUNDING * abs(theirs)


def _candidates(parents: Mapping[tuple[str, int], list[Member]]) -> dict[str, list[Member]]:
    """Group the parents' models into candidates, one for each seed of each parent."""
    found: dict[str, list[Member]] = {}
    for (step, number), members in parents.items():
        seeds = list(dict.fromkeys(member.desc["seed"] for member in members))
        for member in members:
            repeat = f" repeat {seeds.index(member.desc['seed'])}" if len(seeds) > 1 else ""
            name = "-".join(filter(None, (step, str(number), member.name)))
            found.setdefault(f"{step} #{number}{repeat}", []).append(
                dataclasses.replace(member, name=name)
            )
    return found
