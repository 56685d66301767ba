"""`was`, which keeps trials when a key joins the space, and `take`."""

import pytest

from dasktrain.core import planning
from dasktrain.core.opening import contradicts
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import InputError
from dasktrain.launch.admission import describe_update
from tests.core.simulation import Simulation, inputs_of, pipeline, search

X = {"params.x": {"choice": [0, 1, 2]}}
TRAIN = {"name": "train", "type": "train"}


def grid(space=(), **keys):
    return search(sampler="grid", trials=None, space=X | dict(space), **keys)


def updated(simulation, *steps):
    since = len(simulation.log)
    simulation.update(pipeline(*steps), update=True)
    plan = "\n".join(describe_update(simulation.state()))
    return simulation.run(), simulation.started("search", since), plan


def hps_of(run):
    return [tuple(trial.plan.hps.values()) for trial in run.steps["search"].trials.values()]


@pytest.mark.parametrize("params", [{}, {"y": 5}], ids=["a default in the code", "a param"])
def test_was_keeps_the_trials_and_their_children_and_a_grid_fills_in_the_rest(params):
    simulation = Simulation(pipeline(grid(params=params), TRAIN))
    before = simulation.run().steps["search"].trials
    run, started, plan = updated(
        simulation, grid({"params.y": {"choice": [5, 6], "was": 5}}), TRAIN
    )
    assert "search: keeps 3 trials, sets aside 0, runs 3 trials" in plan
    assert "takes params.y to have been 5 in 3 earlier trials" in plan
    assert started == [3, 4, 5]
    assert hps_of(run) == [(0, 5), (1, 5), (2, 5), (0, 6), (1, 6), (2, 6)]
    assert all(run.steps["search"].trials[n].plan.desc == before[n].plan.desc for n in before)
    assert hps_of(simulation.run()) == hps_of(simulation.state()) == hps_of(run)


def test_a_corrected_or_removed_was_is_taken_back():
    simulation = Simulation(pipeline(grid()))
    simulation.run()
    updated(simulation, grid({"params.y": {"choice": [5, None], "was": 5}}))
    run, started, _ = updated(simulation, grid({"params.y": {"choice": [5, None], "was": None}}))
    assert hps_of(run)[:3] == [(0, None), (1, None), (2, None)]
    assert sorted(hps_of(run)[3:]) == [(0, 5), (1, 5), (2, 5)] and len(started) == 3
    run, started, _ = updated(simulation, grid())
    assert (hps_of(run), started) == ([(0,), (1,), (2,)], [])


def test_was_applies_only_where_its_condition_holds():
    simulation = Simulation(pipeline(grid()))
    simulation.run()
    run, started, _ = updated(
        simulation, grid({"params.y": {"choice": [5, 6], "was": 5, "when": {"params.x": [1]}}})
    )
    assert (hps_of(run), started) == ([(0,), (1, 5), (2,), (1, 6)], [3])


def test_without_was_the_trials_are_set_aside_and_a_false_one_is_refused():
    simulation = Simulation(pipeline(grid(params={"y": 5})))
    simulation.run()
    with pytest.raises(InputError, match=r"params\.y\.was: search #0 had 5, not 6"):
        updated(simulation, grid({"params.y": {"choice": [5, 6], "was": 6}}))
    run, started, plan = updated(simulation, grid({"params.y": {"choice": [5, 6]}}))
    assert "give its domain their value as `was`" in plan
    assert (list(run.steps["search"].set_aside), len(started)) == ([0, 1, 2], 6)


@pytest.mark.parametrize("folds", [{}, {"folds": 2}])
def test_whatever_runs_after_the_update_gets_the_assumed_value(folds):
    seen = []

    def metrics(desc, epoch):
        seen.append(desc["params"])
        return {"loss": desc["params"]["x"] + desc["params"].get("y", 5)}

    simulation = Simulation(pipeline(grid(**folds), TRAIN), metrics)
    simulation.run()
    seen.clear()
    wider = grid({"params.y": {"choice": [5, 60], "was": 5}}, keep=2, **folds)
    simulation.update(pipeline(wider, TRAIN), "edited", update=True, keep_results=True)
    run = simulation.run()
    assert {"x": 1, "y": 5} in seen and all("y" in params for params in seen)
    for step in run.steps.values():  # the first of each has not run again
        assert [step.trials[n].plan.desc["params"] for n in (0, 1)] == [{"x": 0}, {"x": 1, "y": 5}]
        assert step.trials[0].plan.hps == {"params.x": 0, "params.y": 5} and not step.set_aside
    since = len(simulation.log)
    simulation.update(pipeline(wider, TRAIN | {"keep": 1}), "edited", update=True).run()
    assert simulation.started("search", since) == simulation.started("train", since) == []


@pytest.mark.parametrize(
    ("key", "was", "is_false"),
    [("trainer.accumulate", 1, False), ("trainer.accumulate", 2, True), ("trainer.clip_norm", 1.0, True), ("trainer.optimizer.weight_decay", 0.0, False), ("model.width", 128, False), ("model.width", 8, True), ("data.size", 8, False), ("model", "net:Other", True)],
)  # fmt: skip
def test_the_trainers_defaults_can_show_a_was_to_be_false(key, was, is_false):
    step = search(model="mlp", data="net:data", space={"trainer.epochs": {"int": [1, 3]}})
    plan = inputs_of({"name": "p", "steps": [step]}).plans["search"]
    trial = TrialState(planning.search_trial(plan, 0, 0, {"trainer.epochs": 1}))
    assert contradicts(trial, {key: was}) == is_false


@pytest.mark.parametrize("pruner", ["asha", {"type": "asha", "pause": True}])
def test_take_adds_the_pruned_trials_that_got_furthest_and_needs_no_weights(pruner):
    space = {"params.x": {"choice": [0.3, 0.8, 1.5, 3, 6, 9]}}
    first = search(sampler="grid", trials=None, space=space, pruner=pruner)
    simulation = Simulation(pipeline(first, TRAIN | {"take": 3, "repeats": 2}))
    run = simulation.run()
    parents = list(run.steps["search"].trials.values())
    assert parents[2].status == "pruned" and not parents[2].holds_files
    children = run.steps["train"].trials.values()
    assert [each.plan.desc["params"]["x"] for each in children] == [0.3, 0.3, 0.8, 0.8, 1.5, 1.5]
    assert len({each.plan.desc["seed"] for each in [*parents, *children]}) == 12
    assert run.steps["search"].kept == [0] and planning.is_settled(run, run.inputs.plans["train"])
    assert not any(
        planning.gets_parent_files(run.inputs.plans["train"], each.work) for each in children
    )

    since = len(simulation.log)
    *_, plan = updated(simulation, first, TRAIN | {"take": 4, "repeats": 2})
    assert "train: keeps 6 trials, sets aside 0, runs 2 trials" in plan
    assert simulation.started("train", since) == [6, 7]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([grid({"params.y": {"int": [1, 4], "was": 0}})], "was: 0 is outside this domain"),
        ([TRAIN | {"take": 2}], "take: takes the best trials of a search"),
        ([grid(), TRAIN, TRAIN | {"name": "more", "take": 2}], "take: takes the best trials of a search"),
        ([grid(), TRAIN | {"take": 2, "init": "parent"}], "take: gives settings and no weights"),
        ([grid(), TRAIN | {"take": 2, "command": "python a.py {parent_model}"}], "take: gives settings and no weights"),
        ([grid(take=2)], "take: is a key of train steps"),
    ],
)  # fmt: skip
def test_a_wrong_use_is_refused(steps, cause):
    with pytest.raises(InputError, match=cause):
        inputs_of(pipeline(*steps))
