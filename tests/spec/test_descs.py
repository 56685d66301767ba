import pytest

from dasktrain.spec.planning.layers import add_layer, add_sampled
from tests.core.simulation import Simulation, inputs_of, pipeline, search

ADAM = {"trainer": {"epochs": 3, "metrics": ["mae"], "optimizer": {"type": "adam", "lr": 0.1}}}


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"optimizer": {"lr": 1}}, {"optimizer": {"type": "adam", "lr": 1}}),
        ({"optimizer": "adam"}, {}),
        ({"optimizer": "sgd"}, {"optimizer": {"type": "sgd"}}),
        (
            {"optimizer": {"type": "sgd", "momentum": 1}},
            {"optimizer": {"type": "sgd", "momentum": 1}},
        ),
        ({"optimizer": {"lr": None}}, {"optimizer": {"type": "adam"}}),
        ({"metrics": ["f1"]}, {"metrics": ["f1"]}),
    ],
)
def test_mappings_merge_lists_replace_null_unsets_and_a_new_type_drops_arguments(layer, expected):
    assert add_layer(ADAM, {"trainer": layer}) == {"trainer": ADAM["trainer"] | expected}


@pytest.mark.parametrize("key", ["trainer.optimizer", "trainer.optimizer.type"])
def test_a_sampled_type_keeps_the_arguments(key):
    assert add_sampled(ADAM, {key: "sgd"})["trainer"]["optimizer"] == {"type": "sgd", "lr": 0.1}


def test_params_are_plain_data():
    desc = {"function": "m:f", "params": {"net": {"type": "a", "size": 1}}}
    assert add_layer(desc, {"params": {"net": {"type": "b"}}})["params"]["net"] == {
        "type": "b",
        "size": 1,
    }
    assert add_sampled(desc, {"params.depth": None})["params"]["depth"] is None


def test_a_function_and_the_trainer_drop_each_other():
    function = add_layer(ADAM, {"function": "m:f", "params": {"a": 1}})
    assert function == {"function": "m:f", "params": {"a": 1}}
    assert add_layer(function, {"model": "mlp"}) == {"model": "mlp"}


def test_children_merge_in_order_and_inherit_objectives_and_untouched_hps():
    space = {"params.x": {"choice": [1]}, "params.y": {"choice": [2]}}
    units = [{"name": "u", "params": {"d": "unit"}}]
    data = pipeline(
        search(
            trials=1, space=space, params={"b": "parent", "c": "parent"}, objectives={"loss": "max"}
        ),
        {
            "name": "fit",
            "type": "train",
            "params": {"c": "step", "d": "step", "y": 5},
            "units": units,
        },
    )
    data["defaults"]["params"] = dict.fromkeys("abcd", "defaults")
    run = Simulation(data).run()
    child = run.steps["fit"].trials[0].plan
    assert child.desc["params"] == {
        "a": "defaults",
        "b": "parent",
        "c": "step",
        "d": "unit",
        "x": 1,
        "y": 5,
    }
    assert child.hps == {"params.x": 1}
    assert run.inputs.plans["fit"].objectives == {"loss": "max"}


def test_seeds_are_distinct_and_owe_nothing_to_rank():
    def seeds(way):
        steps = (
            search(trials=3, keep=3, objectives={"loss": way}),
            {"name": "fit", "type": "train", "repeats": 2},
        )
        run = Simulation(pipeline(*steps)).run()
        plans = [trial.plan for step in run.steps.values() for trial in step.trials.values()]
        assert len({plan.desc["data_seed"] for plan in plans}) == 1
        assert [p.parent["worker_id"] for p in plans[3::2]] == run.steps["search"].kept
        return {
            (p.index, p.parent and p.parent["worker_id"], p.repeat): p.desc["seed"] for p in plans
        }

    assert seeds("min") == seeds("max")
    assert len(set(seeds("min").values())) == 9


def test_seeds_and_random_points_stay_what_stored_runs_rely_on():
    trial = Simulation(pipeline(search(trials=1))).run().steps["search"].trials[0].plan
    assert (trial.desc["seed"], trial.desc["data_seed"], trial.hps) == (
        62072916,
        1328333325,
        {"params.x": 0.838198439189},
    )


def test_a_written_seed_is_used_and_never_inherited():
    steps = {"name": "a", "type": "train", "seed": 5, "repeats": 2}, {"name": "b", "type": "train"}
    run = Simulation(pipeline(*steps)).run()
    assert [trial.plan.desc["seed"] for trial in run.steps["a"].trials.values()] == [5, 6]
    assert not {trial.plan.desc["seed"] for trial in run.steps["b"].trials.values()} & {5, 6}


def test_defaults_reach_only_the_steps_that_have_such_a_key():
    data = pipeline(search(trials=None, resources={"gpus": 0}), {"name": "fit", "type": "train"})
    data["defaults"] |= {"repeats": 3, "resources": {"cpus": 2}, "trials": 7}
    del data["steps"][0]["trials"]
    first, second = inputs_of(data).pipeline.steps
    assert (first.trials, first.resources.cpus, first.resources.gpus) == (7, 2, 0)
    assert (second.repeats, second.trials) == (3, None)


def test_what_a_parent_unset_or_sampled_as_null_stays_so_in_its_children():
    step = search(trials=1, params={"a": None}, space={"params.depth": {"choice": [None]}})
    data = pipeline(step, {"name": "fit", "type": "train"})
    data["defaults"]["params"] = {"a": 1, "depth": 3}
    child = Simulation(data).run().steps["fit"].trials[0].plan
    assert (child.desc["params"], child.hps) == ({"depth": None}, {"params.depth": None})
