"""`learn_from`: earlier results guide the sampler, and are never ranked."""

import math
import statistics

import pytest

from dasktrain.core.search.earlier import within
from dasktrain.core.state import events
from dasktrain.errors import InputError
from dasktrain.spec.schema.space import Domain, Space
from tests.core.simulation import Crash, Simulation, inputs_of, outcome, pipeline, search

SPACE = {f"params.{name}": {"uniform": [0, 1]} for name in "xyz"}


def distance(params, best=0.3):
    return sum((params[name] - best) ** 2 for name in "xyz")


def simulation(seed=0, **keys):
    keys = {"space": SPACE, "sampler": "auto", "trials": 30} | keys
    step = search(**keys | {"params": {"length": 1, **keys.get("params", {})}})
    return Simulation(pipeline(step, seed=seed), lambda desc, _: {"loss": distance(desc["params"])})


def after(cost, seed=0, **keys):
    """A search that has copied in 40 random trials, which `cost` has scored."""
    trials = simulation(99 + seed, sampler="random", trials=40).run().steps["search"].trials
    results = [(t.plan.hps, cost(t.plan.desc["params"])) for t in trials.values()]
    simulated = simulation(seed, learn_from="old", **keys)
    simulated.log.append(("search", events.EarlierRunCopied(name="old", results=results)))
    return simulated, results


def losses(run):
    return [trial.performance["loss"] for trial in run.steps["search"].trials.values()]


@pytest.mark.parametrize("sampler", ["random", "tpe", "auto"])
def test_the_best_earlier_points_follow_try_first_and_only_new_trials_are_kept(sampler):
    first = {"params.x": 1.0, "params.y": 1.0, "params.z": 1.0}
    simulated, results = after(distance, sampler=sampler, trials=5, try_first=[first], keep="all")
    step = simulated.run().steps["search"]
    best = [point for point, _ in sorted(results, key=lambda result: result[1])[:3]]
    assert [trial.plan.hps for trial in step.trials.values()][:4] == [first, *best]
    assert len(step.kept) == 5


def test_a_related_run_helps_and_a_misleading_one_is_overcome():
    seeds = range(3)
    alone = [losses(simulation(seed).run()) for seed in seeds]
    helped = [losses(after(lambda p: 9 * distance(p, 0.35), seed)[0].run()) for seed in seeds]
    misled = [losses(after(lambda p: -distance(p), seed)[0].run()) for seed in seeds]

    def mean(runs, start, end):
        return statistics.fmean(loss for run in runs for loss in run[start:end])

    assert mean(helped, 3, 10) < mean(alone, 3, 10) / 2
    assert mean(misled, 3, 10) > mean(alone, 3, 10)
    assert all(min(run) < 0.02 for run in misled)


def test_a_crash_changes_no_proposal():
    expected = outcome(after(distance, trials=13)[0].run())
    for count in (2, 9, 30, 44):
        crashed = after(distance, trials=13)[0]
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected


def test_trials_that_an_update_sets_aside_guide_their_successors():
    simulated = simulation(trials=12)
    old = simulated.run().steps["search"]
    best = min(old.trials.values(), key=lambda trial: trial.performance["loss"])
    step = search(space=SPACE, trials=4, params={"length": 2}, learn_from="set_aside")
    new = simulated.update(pipeline(step, seed=0), update=True).run().steps["search"]
    assert (len(new.set_aside), len(new.trials)) == (12, 4)
    assert new.trials[12].plan.hps == best.plan.hps
    assert new.kept[0] >= 12


def test_a_search_with_the_same_seed_draws_other_points_than_the_one_it_learns_from():
    old = simulation(sampler="random", trials=8).run().steps["search"].trials.values()
    simulated = simulation(sampler="random", trials=8, learn_from="old")
    results = [(trial.plan.hps, trial.performance["loss"]) for trial in old]
    simulated.log.append(("search", events.EarlierRunCopied(name="old", results=results)))
    new = simulated.run().steps["search"].trials.values()
    assert len({trial.point for trial in old} & {trial.point for trial in new}) == 3


def test_only_results_within_the_space_are_used():
    domains = {
        "lr": Domain(uniform=[0, 1]),
        "kind": Domain(choice=["a", "b", "c"]),
        "momentum": Domain(uniform=[0, 1], when={"kind": ["b"]}),
    }
    results = [
        ({"lr": 0.5, "kind": "a", "momentum": 7, "gone": 1}, math.inf),
        ({"lr": 2, "kind": "a"}, 0),
        ({"lr": "high"}, 0),
        ({"kind": "c"}, 0),
        ({"momentum": 0.5}, 0),
        ({"kind": "b", "momentum": 0.5}, 1),
    ]
    assert within(Space(domains, [{"kind": "c"}]), results) == [
        ({"kind": "b", "momentum": 0.5}, 1),
        ({"lr": 0.5, "kind": "a"}, math.inf),
    ]


def test_a_grid_refuses_it():
    step = search(sampler="grid", space={"params.x": {"choice": [1]}}, learn_from="old")
    with pytest.raises(InputError, match="cannot guide a grid"):
        inputs_of(pipeline(step))
