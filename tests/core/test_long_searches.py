"""Long searches decide as if they looked at every trial, and yet do not look at every trial."""

import dataclasses
import math
import os
import random
import sys
from collections import Counter

import optuna
import pytest

import dasktrain
from dasktrain.core.search import epochs, searching
from dasktrain.core.state import events
from dasktrain.core.steps import retention
from dasktrain.search import asha, promotion, tpe
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.schema.algorithms import TpeSettings
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search

SPACE = {
    "params.x": {"uniform": [0, 1]},
    "params.kind": {"choice": ["a", "b"]},
    "params.depth": {"int": [1, 9], "when": {"params.kind": ["a"]}},
}
PAUSING = {"type": "asha", "pause": True}
TWO = {"loss": "min", "size": "min"}


def rough(desc, epoch):
    """With ties, failures and values that are not finite."""
    luck = random.Random(f"luck {desc['seed']} {epoch}").random()
    if luck < 0.02:
        raise ArithmeticError("it failed")
    loss = math.nan if luck < 0.04 else -math.inf if luck < 0.05 else bowl(desc, epoch)["loss"]
    return {"loss": round(loss, 2), "size": luck}


class PlainAsha:
    """Scans every curve at each rung."""

    def prune(self, trial, search):
        sign = 1 if search.objectives["loss"] == "min" else -1
        *_, before, epoch = 0, *trial.curve
        value = sign * trial.curve[epoch]
        for rung in (rung for rung in (1, 3, 9) if before < rung <= epoch):
            later = ([v for e, v in t.curve.items() if e >= rung] for t in search.trials)
            rivals = [sign * values[0] for values in later if values]
            better = sum(math.isfinite(rival) and rival < value for rival in rivals)
            if not math.isfinite(value) or better >= max(1, (len(rivals) + 1) // 3):
                return True
        return False


class PlainTpe:
    """Converts every trial anew, and adds it to a study in Optuna's usual way."""

    def propose(self, search):
        distributions = {key: tpe._distribution(domain) for key, domain in search.space.items()}
        sampler = optuna.samplers.TPESampler(seed=search.seed, constant_liar=True)
        directions = [f"{direction}imize" for direction in search.objectives.values()]
        study = optuna.create_study(sampler=sampler, directions=directions)
        converted = (tpe._as_optuna(trial, search, distributions) for trial in search.trials)
        study.add_trials(trial for trial in converted if trial is not None)
        asked = study.ask()
        point = {"params.x": asked.suggest_float("params.x", 0, 1)}
        point["params.kind"] = "ab"[asked.suggest_categorical("params.kind", [0, 1])]
        if point["params.kind"] == "a":
            point["params.depth"] = asked.suggest_int("params.depth", 1, 9)
        return point


def others_made_anew(searcher, index):
    lag, by_index = searcher._plan.step.reproducible, sorted(searcher._by_index.items())
    visible = (t for i, t in by_index if (i <= index - lag if lag else i != index))
    return list(map(searching.as_search_trial, visible))


def decisions_of(objects=None, **keys):
    """Of a search that meets faults, and is then updated so that trials retry and retrain."""
    step = search(space=SPACE, retries=2, **keys)
    simulation = Simulation(pipeline(step), rough, objects)
    simulation.run(slots=4, faults=0.02)
    longer = step | {"trials": step["trials"] + 10, "keep": 20}
    simulation.update(pipeline(longer), update=True, retry_failed=True).run(slots=4, faults=0.02)
    log = [event for _, event in simulation.log]
    assert any(isinstance(event, events.TrialReset) for event in log)
    points = [event.hps for event in log if isinstance(event, events.TrialPlanned)]
    reports = [event for event in log if isinstance(event, events.Reported)]
    return points, [(report.number, report.epoch, bool(report.pruned_by)) for report in reports]


@pytest.mark.parametrize("lag", [None, 3])
@pytest.mark.parametrize(
    ("sampler", "trials", "objectives"),
    [
        ("random", 300, {"loss": "min"}),
        ("random", 300, {"loss": "max"}),
        ("tpe", 50, {"loss": "min"}),
        ("tpe", 50, TWO),
    ],
)
def test_a_search_proposes_and_prunes_as_one_that_looks_at_every_trial(
    monkeypatch, sampler, trials, objectives, lag
):
    keys = {"trials": trials, "objectives": objectives, "reproducible": lag}
    points, verdicts = decisions_of(sampler=sampler, pruner="asha", **keys)
    assert any(pruned for _, _, pruned in verdicts)
    monkeypatch.setattr(searching.Searcher, "_others", others_made_anew)
    plain = {"m:Asha": PlainAsha, "m:Tpe": PlainTpe}
    sampler = "m:Tpe" if sampler == "tpe" else sampler
    assert (points, verdicts) == decisions_of(plain, sampler=sampler, pruner="m:Asha", **keys)


def past(count, objectives):
    """A search whose trials 7, 107 and so on are running. The higher `x`, the lower the loss."""
    dice, trials = random.Random(0), []
    for number in range(count):
        x = dice.random()
        status = "running" if number % 100 == 7 else "pruned" if number % 3 else "finished"
        performance = {"loss": -x, "size": x} if status == "finished" else {}
        hps = {"params.x": x, "params.kind": "b"}
        trials.append(
            SearchTrial(number=number, hps=hps, status=status, performance=performance, curve={1: -x})
        )  # fmt: skip
    plan = Simulation(pipeline(search(space=SPACE))).state().inputs.plans["search"]
    space = plan.space.domains
    return Search(number=count, seed=1, space=space, objectives=objectives, _others=lambda: trials)


def test_tpe_goes_by_every_one_of_a_thousand_trials():
    view = past(1000, {"loss": "min"})
    assert tpe.TpeSampler(TpeSettings()).propose(view) == PlainTpe().propose(view)


@pytest.mark.parametrize("objectives", [{"loss": "min"}, {"loss": "max"}, TWO])
def test_beyond_that_it_gets_the_best_the_running_the_newest_and_a_seeded_sample(objectives):
    view = past(5000, objectives)
    chosen = [trial.number for trial in tpe.representative_trials(view)]
    assert chosen == sorted(set(chosen))
    assert len(chosen) <= 350
    finished = [trial for trial in view.trials if trial.status == "finished"]
    finished.sort(key=lambda t: t.performance["loss"], reverse=objectives["loss"] == "max")
    best = [finished[0], finished[-1]] if objectives == TWO else finished[:30]
    assert {*(t.number for t in best), *range(7, 5000, 100), *range(4970, 5000)} <= set(chosen)
    assert min(Counter(number // 1000 for number in chosen).values()) >= 48
    reseeded = tpe.representative_trials(dataclasses.replace(view, seed=2))
    assert [trial.number for trial in reseeded] != chosen


@pytest.mark.parametrize("pruner", ["asha", PAUSING])
def test_a_search_that_goes_by_a_subset_is_the_same_after_crashes_on_other_slots(
    monkeypatch, pruner
):
    for name, size in {"ALL_UP_TO": 20, "_BEST": 4, "_NEWEST": 3, "_SAMPLED": 8}.items():
        monkeypatch.setattr(tpe, name, size)
    data = pipeline(search(trials=60, sampler="tpe", pruner=pruner, reproducible=3))
    expected, crashing = outcome(Simulation(data).run()), Simulation(data)
    for seed in range(4):
        with pytest.raises(Crash):
            crashing.run(slots=3, seed=seed, crash_after=70)
    assert outcome(crashing.run(slots=2)) == expected
    monkeypatch.setattr(tpe, "ALL_UP_TO", 1000)
    assert outcome(Simulation(data).run()) != expected


def trade_off(desc, epoch):
    return {"loss": desc["params"]["x"], "size": -desc["params"]["x"]}


@pytest.mark.parametrize(
    ("owner", "name", "keys"),
    [
        (searching, "as_search_trial", {"pruner": "asha"}),
        (promotion, "epoch_of", {"pruner": PAUSING}),
        (searching, "as_search_trial", {"pruner": PAUSING, "reproducible": 2}),
        (epochs, "epochs_of", {"epoch_budget": 10_000}),
        (asha._CostAtRung, "__call__", {"pruner": "asha"}),
        (asha._CostAtRung, "__call__", {"pruner": "asha", "reproducible": 2}),
        (retention, "dominates", {"objectives": TWO}),
        (retention, "dominates", {"objectives": TWO, "keep": 3}),
    ],
)
def test_ten_times_the_trials_take_about_ten_times_the_operations(monkeypatch, owner, name, keys):
    original, calls = getattr(owner, name), Counter()

    def counted(*arguments):
        calls[trials] += 1
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    for trials in (30, 300):
        Simulation(pipeline(search(trials=trials, **keys)), trade_off).run(slots=2)
    assert 0 < calls[300] <= 15 * calls[30]


def lines_run(action):
    """How many lines of Python an action runs, in dasktrain."""
    count, package = 0, os.path.dirname(dasktrain.__file__)

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("pruner", [None, "asha", PAUSING], ids=str)
def test_ten_times_the_folds_and_seeds_take_ten_times_the_work(pruner):
    few, many = (
        Simulation(pipeline(search(trials=1, folds=5, repeats=n, pruner=pruner))) for n in (4, 40)
    )
    assert lines_run(many.run) <= 11 * lines_run(few.run)
    assert lines_run(many.state) <= 11 * lines_run(few.state)


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
@pytest.mark.parametrize("pruner", ["asha", PAUSING, "auto"], ids=str)
def test_ten_times_the_reports_copy_ten_times_the_points_of_curves(monkeypatch, pruner, keys):
    points, make = Counter(), SearchTrial.__init__

    def counted(trial, **fields):
        points[length] += len(fields["curve"])
        make(trial, **fields)

    monkeypatch.setattr(SearchTrial, "__init__", counted)
    for length in (100, 900):
        Simulation(
            pipeline(search(trials=1, pruner=pruner, params={"length": length}, **keys))
        ).run()
    assert 0 < points[900] <= 11 * points[100]
