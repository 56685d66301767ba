"""Which parameters mattered."""

import itertools
import math
import random

import pytest

from dasktrain.results.report.importance import LEAST_TRIALS, importances
from tests.core.simulation import Simulation, pipeline, search
from tests.results.known_functions import CASES, searched
from tests.story import SEARCH, Story

SPACE = {
    "params.x": {"uniform": [0, 1]},
    "params.lr": {"loguniform": [1e-5, 1]},
    "params.depth": {"int": [1, 8]},
    "params.kind": {"choice": ["a", "b", None]},
}
LOSSES = {
    "x": lambda x: (x - 0.5) ** 2 * 4,
    "lr": lambda lr: (math.log10(lr) + 3) ** 2 / 4,
    "depth": lambda depth: depth / 8,
    "kind": lambda kind: float(kind is None),
}


def random_search(root, ending, trials=60, seed=0, **keys):
    """`ending` gives a point's status, last epoch and scores."""
    story, chance = Story(root, SEARCH | {"space": SPACE} | keys), random.Random(seed)
    story.open()
    for _ in range(trials):
        point = {"x": chance.random(), "lr": 10 ** chance.uniform(-5, 0)}
        point |= {"depth": chance.randint(1, 8), "kind": chance.choice(["a", "b", None])}
        status, epoch, scores = ending(point, chance.random())
        trial = story.start(story.propose(**point))
        story.report(trial, epoch, **scores)
        story.end(trial, status, **scores)
    return story


def judged(story):
    return importances(story.plan, list(story.step.trials.values()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("key", LOSSES)
def test_the_one_of_four_that_matters_ranks_first(tmp_path, key, seed):
    def ending(point, noise):
        return "finished", 1, {"loss": LOSSES[key](point[key]) + noise / 10}

    first, *others = judged(random_search(tmp_path, ending, seed=seed))[0].effects
    assert (first.key, first.is_clear) == (f"params.{key}", True)
    assert first.share > 0.5 and len(others) == 3 and all(each.share < 0.1 for each in others)


@pytest.mark.parametrize("seed", range(8))
def test_a_conditional_key_gets_no_credit_for_its_condition(seed):
    def metrics(desc, epoch):
        return {"loss": (desc["params"]["opt"] == "sgd") + random.Random(desc["seed"]).random() / 2}

    momentum = {"uniform": [0, 1], "when": {"params.opt": ["sgd"]}}
    space = {
        "params.opt": {"choice": ["sgd", "adam"]},
        "params.momentum": momentum,
        "params.x": SPACE["params.x"],
    }
    run = Simulation(pipeline(search(trials=30, space=space), seed=seed), metrics).run()
    (found,) = importances(run.inputs.plans["search"], list(run.steps["search"].trials.values()))
    assert found.effects[0].key == "params.opt"


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_it_ranks_first_where_most_trials_are_pruned_at_epoch_one(sampler):
    def metrics(desc, epoch):
        noise = random.Random(f"{desc['seed']} {epoch}").random()
        return {"loss": LOSSES["lr"](desc["params"]["lr"]) + noise / 20 + 5 / epoch}

    step = search(trials=40, space=SPACE, sampler=sampler, pruner="asha")
    run = Simulation(pipeline(step), metrics).run()
    trials = list(run.steps["search"].trials.values())
    assert sum((trial.status, trial.epoch) == ("pruned", 1) for trial in trials) > 20

    (found,) = importances(run.inputs.plans["search"], trials)
    assert found.effects[0].key == "params.lr" and found.effects[0].share > 0.4
    assert found.finished + found.cut_short == 40


def test_a_choice_that_fails_and_a_rate_that_diverges_matter(tmp_path):
    def ending(point, noise):
        loss = math.nan if point["lr"] > 0.02 else noise
        return "error" if point["kind"] == "b" else "finished", 1, {"loss": loss}

    (found,) = judged(random_search(tmp_path, ending, trials=150))
    assert {each.key for each in found.effects[:2]} == {"params.kind", "params.lr"}
    assert found.failed > found.finished > 0


def test_noise_is_not_taken_for_an_effect(tmp_path):
    story = random_search(tmp_path, lambda _, noise: ("finished", 1, {"loss": noise}), trials=2500)
    (found,) = judged(story)
    assert not any(each.is_clear or each.share > 0.03 for each in found.effects)
    assert found.finished == 2000


def test_each_objective_has_its_own_and_pruning_speaks_only_for_the_first(tmp_path):
    def ending(point, noise):
        scores = {"loss": point["x"], "speed": -point["depth"] + noise}
        return ("pruned", 1, scores) if point["x"] > 0.5 else ("finished", 9, scores)

    story = random_search(tmp_path, ending, objectives={"loss": "min", "speed": "max"})
    loss, speed = judged(story)
    assert (loss.effects[0].key, speed.effects[0].key) == ("params.x", "params.depth")
    assert loss.cut_short > 0 == speed.cut_short


@pytest.mark.parametrize(("trials", "slope"), [(LEAST_TRIALS - 1, 1), (40, 0)])
def test_too_few_or_equal_trials_give_no_estimate(tmp_path, trials, slope):
    story = random_search(tmp_path, lambda p, _: ("finished", 1, {"loss": slope * p["x"]}), trials)
    assert judged(story) == [([], trials, 0, 0)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sampler", ["grid", "random"])
@pytest.mark.parametrize("case", CASES)
def test_the_keys_of_a_known_function_rank_first(tmp_path, case, sampler, seed):
    story, mattering = searched(tmp_path, case, sampler, seed)
    effects = judged(story)[0].effects
    first, rest = effects[: len(mattering)], effects[len(mattering) :]
    assert {each.key for each in first} == mattering
    assert all(each.is_clear for each in first) and all(each.share < 0.1 for each in rest)


@pytest.mark.parametrize(("sizes", "deciding"), [((40, 50, 2), 2), ((6, 2), 0), ((6, 2), 1)])
def test_the_key_that_decides_a_grid_is_first_and_certain(tmp_path, sizes, deciding):
    names = "abc"[: len(sizes)]
    space = {
        f"params.{name}": {"int": [0, size - 1]} for name, size in zip(names, sizes, strict=True)
    }
    story = Story(tmp_path, SEARCH | {"space": space})
    story.open()
    for point in itertools.product(*map(range, sizes)):
        story.end(
            story.start(story.propose(**dict(zip(names, point, strict=True)))), loss=point[deciding]
        )
    first, *others = judged(story)[0].effects
    assert (first.key, first.is_clear) == (f"params.{names[deciding]}", True)
    assert first.share > 0.7 and not any(each.is_clear for each in others)
