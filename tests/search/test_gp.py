"""The `gp` sampler, and what it shares with `tpe` in a search that pauses."""

import dataclasses
import math
import statistics

import numpy as np
import pytest

from dasktrain.search.gp import GpSampler, fit_kernel, predict
from dasktrain.search.samplers import RandomSampler, draw, fraction_of, value_at
from dasktrain.search.tpe import TpeSampler
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.schema.algorithms import GpSettings, TpeSettings
from dasktrain.spec.schema.space import Domain, Space

SQUARE = {"x": Domain(uniform=[0, 1]), "y": Domain(uniform=[0, 1])}
MIXED = {
    "kind": Domain(choice=["adam", "sgd", [1, 2], True, 1]),
    "lr": Domain(loguniform=[1e-5, 1]),
    "layers": Domain(int=[1, 4]),
    "momentum": Domain(uniform=[0, 1], when={"kind": ["sgd"]}),
    "width": Domain(logint=[8, 512], when={"layers": [3, 4]}),
    "only": Domain(int=[7, 7]),
}
LOSS = {"loss": "min"}


def gp(**settings):
    return GpSampler(GpSettings(**settings))


def bowl(point):
    return {"loss": (point["x"] - 0.3) ** 2 + (point["y"] - 0.8) ** 2}


def mixed_loss(point):
    momentum, width = point.get("momentum", 0), point.get("width", 8)
    return {"loss": abs(math.log10(point["lr"]) + 2) + 2 * (1 - momentum) + abs(math.log(width / 128)) / 2}  # fmt: skip


def view(trials, space=SQUARE, objectives=LOSS, seed=0):
    seed = 1000 * seed + len(trials)
    return Search(number=len(trials), seed=seed, space=space, objectives=objectives, _others=lambda: trials)  # fmt: skip


def searched(sampler, metrics, count, **keys):
    trials = []
    for number in range(count):
        point = sampler.propose(view(trials, **keys))
        trials.append(SearchTrial(number=number, hps=point, status="finished", performance=metrics(point), curve={}))  # fmt: skip
    return trials


def best(trials):
    return min(trial.performance["loss"] for trial in trials)


def at_a_rung(status, count=30):
    """Trials whose only values are on their curves."""
    return [
        dataclasses.replace(t, status=status, performance={}, curve={1: t.performance["loss"]})
        for t in searched(RandomSampler(), bowl, count)
    ]


@pytest.mark.parametrize("refine", [True, False])
def test_it_finds_the_bottom_of_a_bowl(refine):
    assert best(searched(gp(refine=refine), bowl, 40)) < 0.001


def test_it_beats_chance_among_choices_whole_numbers_and_conditions():
    def mean_best(sampler):
        searches = [searched(sampler(), mixed_loss, 50, space=MIXED, seed=s) for s in range(4)]
        assert not any(Space(MIXED).misfit(t.hps) for trials in searches for t in trials)
        return statistics.fmean(map(best, searches))

    assert mean_best(gp) < mean_best(RandomSampler) / 2


def test_only_the_order_of_the_values_matters():
    def score(point):
        return {"score": -math.exp(30 * bowl(point)["loss"])}

    maximised = searched(gp(), score, 20, objectives={"score": "max"})
    assert [t.hps for t in maximised] == [t.hps for t in searched(gp(), bowl, 20)]


def test_with_two_objectives_it_spreads_along_the_front():
    def both(point):
        return {"a": point["x"] + point["y"], "b": point["x"] - point["y"]}

    late = searched(gp(), both, 60, objectives={"a": "min", "b": "min"})[30:]
    assert statistics.median(t.hps["x"] for t in late) < 0.1
    assert statistics.stdev(t.hps["y"] for t in late) > 0.15


@pytest.mark.parametrize("failure", [{"status": "error"}, {"performance": {"loss": math.nan}}])
def test_it_avoids_where_trials_fail(failure):
    trials = searched(RandomSampler(), lambda point: {"loss": 1.0}, 40)
    trials = [dataclasses.replace(t, **failure) if t.hps["x"] > 0.5 else t for t in trials]
    assert all(gp().propose(view(trials, seed=seed))["x"] < 0.5 for seed in range(10))


def test_it_repeats_no_point_of_a_small_space_even_on_a_plateau():
    space = {"x": Domain(int=[1, 5]), "y": Domain(choice=["a", "b", "c"])}
    trials = searched(gp(startup_trials=2), lambda point: {"loss": 1.0}, 13, space=space)
    assert len({str(trial.hps) for trial in trials[1:]}) == 12


def test_trials_that_begin_together_are_kept_apart():
    trials = searched(RandomSampler(), bowl, 12)
    first = gp().propose(view(trials))
    running = SearchTrial(number=12, hps=first, status="running", performance={}, curve={})
    search = dataclasses.replace(view(trials), _others=lambda: [*trials, running])
    assert math.dist(first.values(), gp().propose(search).values()) > 0.05


@pytest.mark.parametrize("make", [gp, lambda: TpeSampler(TpeSettings())])
def test_a_paused_trial_counts_by_its_curve_as_a_pruned_one_does(make):
    paused = [make().propose(view(at_a_rung("paused"), seed=seed)) for seed in range(5)]
    assert paused == [make().propose(view(at_a_rung("pruned"), seed=seed)) for seed in range(5)]
    assert statistics.median(bowl(point)["loss"] for point in paused) < 0.05


@pytest.mark.parametrize("make", [gp, lambda: TpeSampler(TpeSettings())])
def test_a_sampler_that_saw_shorter_curves_proposes_what_a_new_one_does(make):
    used, trials = make(), at_a_rung("paused")
    before = used.propose(view(trials))
    grown = [dataclasses.replace(t, curve={**t.curve, 3: -t.hps["x"]}) for t in trials]
    assert used.propose(view(grown)) == make().propose(view(grown)) != before


def test_a_long_search_gives_the_model_only_a_sample(monkeypatch):
    sizes, invert = [], np.linalg.inv
    monkeypatch.setattr(np.linalg, "inv", lambda matrix: sizes.append(len(matrix)) or invert(matrix))  # fmt: skip
    assert bowl(gp().propose(view(at_a_rung("pruned", 1000))))["loss"] < 0.01
    assert max(sizes) < 100


def test_the_model_learns_which_feature_matters():
    features, unseen = np.random.default_rng(0).random((2, 60, 2))
    targets = np.sin(8 * features[:, 0])
    kernel = fit_kernel(features, targets)
    assert kernel.lengths[1] > 5 * kernel.lengths[0]
    assert predict(kernel, features, targets, unseen)[0] == pytest.approx(np.sin(8 * unseen[:, 0]), abs=0.1)  # fmt: skip


@pytest.mark.parametrize("domain", MIXED.values())
def test_a_value_is_found_again_at_its_fraction(domain):
    for seed in range(50):
        value = draw({"x": domain.model_copy(update={"when": {}})}, seed, {})["x"]
        assert repr(value_at(domain, fraction_of(domain, value))) == repr(value)
