"""Searches over simulated reinforcement learning, which reports a noisy return for each episode."""

import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.search_quality.dasktrain_tuner import any_slot, open_search
from benchmarks.tables import progress, table
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import ending_of
from dasktrain.protocol.attempt_types import Outcome

_STEPS = 20_000
_TRIALS = 16
_SCORED_EPISODES = 10
_SLOTS = (1, 4)
_PRUNERS: dict[str, Any] = {
    "none": None,
    "asha": "asha",
    "asha, pausing": {"type": "asha", "pause": True},
    "auto, not pausing": {"type": "asha", "adaptive": True},
    "auto": "auto",
}


class _Result(NamedTuple):
    regret: float
    """How far the kept trial's skill is below the best that was tried, as a share of that."""
    share_of_steps: float


def _returns(skill: float, seed: int) -> Iterator[int]:
    """A trial's returns.

    A return is its episode's length, so a better policy reports less often.
    """
    dice, step = random.Random(seed), 0
    while step < _STEPS:
        expected = 25 + 400 * skill * step / _STEPS
        step += (length := 1 + round(dice.expovariate(1 / expected)))
        yield length


def _skill(trial: TrialState) -> float:
    return float(trial.plan.hps["params.x"] ** 2)


def _take(search: StepDecisions, trial: TrialState, length: int | None) -> None:
    """Record an episode, or with `None` the end of the training."""
    if length is not None:
        search.report(trial, trial.epoch + 1, {"return": length}, False, 0)
    if length is None or trial.pruned_by:
        score = statistics.fmean(row["return"] for row in trial.history[-_SCORED_EPISODES:])
        search.end(trial, ending_of(search.plan, trial, Outcome(performance={"return": score}), 0))
    elif trial.until and trial.epoch >= trial.until:
        search.pause(trial, 0)


def _search(pruner: Any, slots: int, seed: int) -> _Result:
    search = open_search(
        seed,
        function="episodes:train",
        space={"params.x": {"uniform": [0, 1]}},
        trials=_TRIALS,
        pruner=pruner,
        objectives={"return": "max"},
    )
    returns: dict[TrialState, Iterator[int]] = {}
    free_at: dict[TrialState, int] = {}
    now = steps = 0
    while True:
        while len(free_at) < slots and (trial := search.next_trial(None, 0)):
            search.start(trial, any_slot(), 0)
            # A replay saves nothing, so a resumed trial makes its earlier reports again, for free.
            returns[trial] = _returns(_skill(trial), seed * _TRIALS + trial.number)
            for length in itertools.islice(returns[trial], trial.reached):
                search.report(trial, trial.epoch + 1, {"return": length}, False, 0)
            free_at[trial] = now
        if not free_at:
            break
        trial = min(free_at, key=free_at.__getitem__)
        now, episode = free_at.pop(trial), next(returns[trial], None)
        steps += episode or 0
        _take(search, trial, episode)
        if trial.status == "running":
            free_at[trial] = now + (episode or 0)
    ending, trials = search.conclude(0), search.state.trials
    assert ending is not None
    regret = 1 - _skill(trials[ending.kept[0]]) / max(map(_skill, trials.values()))
    return _Result(regret, steps / (_TRIALS * _STEPS))


def compare_on_episodes(seeds: int) -> str:
    rows = []
    for (name, pruner), slots in itertools.product(_PRUNERS.items(), _SLOTS):
        if pruner is None and slots > 1:
            continue
        progress(f"episodes: {name}, {slots}")
        found, shares = zip(*(_search(pruner, slots, seed) for seed in range(seeds)), strict=True)
        mean = statistics.fmean(found)
        regret = f"{mean:.2f} ± {statistics.stdev(found) / seeds**0.5:.2f}"
        rows.append([name, slots, regret, f"{max(found):.2f}", f"{statistics.fmean(shares):.0%}"])
    return table(["pruner", "slots", "mean regret", "worst", "share of the steps"], rows)
