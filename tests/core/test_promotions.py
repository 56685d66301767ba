"""Folds, repeated seeds, pausing and epoch budgets, as the decisions see them."""

import contextlib
import math
import random
import statistics

import pytest

from dasktrain.cli.summary import summary
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.core.steps.endings import stop_by_request
from dasktrain.store.layout import RunFolder
from dasktrain.views.plans import describe_step
from dasktrain.views.records import Describer
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search

PAUSE = {"type": "asha", "pause": True, "reduction_factor": 2}
AUTO = {"sampler": "auto", "pruner": "auto"}
LATER = ({"name": "test", "type": "evaluate", "function": "m:g"},)
SEARCHES = {
    "folds": {"folds": 2, "trials": 3},
    "folds and asha": {"folds": 2, "trials": 7, "pruner": "asha"},
    "seeds and folds": {"folds": 2, "repeats": 2, "trials": 2},
    "pause": {"pruner": PAUSE | {"max_paused": 2}},
    "pause and folds": {"pruner": PAUSE, "folds": 2, "trials": 4},
    "auto with a budget": {**AUTO, "trials": None, "epoch_budget": 24},
    "a budget": {"pruner": "asha", "trials": None, "epoch_budget": 17},
}


def trials_of(run, step="search"):
    return list(run.steps[step].trials.values())


def epochs_taken(run):
    return sum(each.epoch for trial in trials_of(run) for each in trial.trainings)


def each_moment(simulation):
    replay = RunState.beginning(simulation.log[0][1])
    for name, event in simulation.log[1:]:
        (replay.steps[name] if name else replay).apply(event)
        yield replay.steps["search"]


@pytest.mark.parametrize("keys", SEARCHES.values(), ids=SEARCHES)
def test_a_crash_after_any_event_changes_nothing(keys):
    data = pipeline(search(**keys), *LATER)
    whole = Simulation(data)
    expected = outcome(whole.run())
    assert expected["test"][0] == "finished"
    assert any(trial[1] == "pruned" for trial in expected["search"][2]) == ("pruner" in keys)
    for count in range(1, len(whole.log)):
        crashed = Simulation(data)
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected, f"after event {count}"


@pytest.mark.parametrize("keys", SEARCHES.values(), ids=SEARCHES)
def test_a_reproducible_one_is_the_same_on_any_slots_with_any_timing_and_kills(keys):
    size = (
        {"trials": 3 * keys.get("trials", 8)}
        if "epoch_budget" not in keys
        else {"epoch_budget": 60}
    )
    data = pipeline(search(**keys | size, reproducible=3, keep=2, retries=99, params={"length": 7}))
    expected = outcome(Simulation(data).run())
    assert len(expected["search"][1]) == 2
    for slots in (2, 5, 9):
        for seed in range(2):
            simulation = Simulation(data)
            for attempt in range(5):
                with contextlib.suppress(Crash):
                    simulation.run(slots, seed + attempt, crash_after=29 + 7 * seed, faults=0.05)
            assert outcome(simulation.run(slots, seed, faults=0.05)) == expected


@pytest.mark.parametrize("budget", [8, 13, 30])
def test_a_reproducible_budget_allows_the_same_trials_on_any_slots(budget):
    data = pipeline(search(trials=None, epoch_budget=budget, reproducible=3))
    assert outcome(Simulation(data).run(1)) == outcome(Simulation(data).run(3))


@pytest.mark.parametrize("fate", ["fails", "diverges", "is stopped"])
def test_another_trial_wins_if_the_leader(fate):
    def metrics(desc, epoch):
        if desc["params"]["x"] == 0.3 and epoch > 1 and fate != "is stopped":
            return {"loss": math.nan if fate == "diverges" else 1 / 0}
        return bowl(desc, epoch)

    space = {"params.x": {"choice": [0.3, 0.7, 0.9]}}
    simulation = Simulation(pipeline(search(sampler="grid", space=space, pruner="auto")), metrics)
    if fate == "is stopped":
        with pytest.raises(Crash):
            simulation.run(crash_after=9, asks=False)
        leader = simulation.state().steps["search"].paused[0]
        simulation.log.append(("search", stop_by_request(leader, simulation.now)))
    assert simulation.run().steps["search"].kept == [1]


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("trials", [3, None])
def test_if_curves_never_cross_the_best_that_was_tried_wins_on_any_budget(trials, slots):
    for budget in range(8, 30):
        data = pipeline(
            search(trials=trials, epoch_budget=budget, pruner="auto", params={"length": 6})
        )
        run = Simulation(data, lambda desc, epoch: {"loss": desc["params"]["x"] + 1 / epoch}).run(
            slots
        )
        assert run.kept("search") == [min(trials_of(run), key=lambda t: t.plan.hps["params.x"])]


def test_a_point_has_one_record_with_the_mean_and_deviation_of_its_parts():
    simulation = Simulation(pipeline(search(folds=3, repeats=2, trials=5, keep=2)))
    run = simulation.run(slots=4)
    means = {}
    for trial in trials_of(run):
        desc = trial.plan.desc
        losses = [
            bowl(desc | {"seed": desc["seed"] + repeat, "fold": fold}, 4)["loss"]
            for repeat in range(2)
            for fold in range(3)
        ]
        means[trial.number] = statistics.mean(losses)
        expected = {"loss": means[trial.number], "loss_std": statistics.stdev(losses)}
        assert trial.performance == pytest.approx(expected)
        assert [row["epoch"] for row in trial.history] == [1, 2, 3, 4]
        assert trial.history[-1]["loss"] == pytest.approx(means[trial.number])
    assert run.steps["search"].kept == sorted(means, key=means.get)[:2]
    assert [t.number for t in trials_of(run) if t.holds_files] == sorted(run.steps["search"].kept)
    at_once = (
        {t.number for t in step.running.values()}
        for step in each_moment(simulation)
        if len(step.running) == 4
    )
    assert any(len(numbers) == 1 for numbers in at_once), "the parts of a point run side by side"


@pytest.mark.parametrize("pruner", ["asha", PAUSE, "m:AboveOne"], ids=["asha", "pause", "own"])
def test_the_pruner_goes_by_the_mean_and_not_by_the_first_fold(pruner):
    def lopsided(desc, epoch):
        """The second point is the better in fold 0, and far worse on the whole."""
        by_fold = {0.1: (0.6, 0.6), 0.2: (0.1, 5.0), 0.3: (0.9, 0.1)}[desc["params"]["x"]]
        return {"loss": by_fold[desc["fold"]]}

    class AboveOne:
        def prune(self, trial, search):
            return trial.curve[max(trial.curve)] > 1

    space = {"params.x": {"choice": [0.1, 0.2, 0.3]}}
    data = pipeline(search(sampler="grid", trials=None, space=space, folds=2, pruner=pruner))
    run = Simulation(data, lopsided, {"m:AboveOne": AboveOne}).run()
    assert run.steps["search"].kept == [2]
    assert [(part.status, part.epoch) for part in trials_of(run)[1].parts] == [("pruned", 1)] * 2


def test_a_failed_fold_fails_its_point_and_only_it_runs_again():
    is_broken = True

    def flaky(desc, epoch):
        return {"loss": 1 / (not is_broken or desc["fold"] != 1 or epoch != 3)}

    simulation = Simulation(pipeline({"name": "fit", "type": "train", "folds": 3}), flaky)
    (trial,) = trials_of(simulation.run(), "fit")
    assert (trial.status, trial.message) == ("error", "fold_1: division by zero")
    is_broken = False
    (trial,) = trials_of(simulation.run(), "fit")
    assert trial.performance == {"loss": 1, "loss_std": 0}
    assert [len(part.attempts) for part in trial.parts] == [1, 2, 1]


def test_a_point_that_is_kept_after_an_update_trains_all_its_parts_again():
    simulation = Simulation(pipeline(search(folds=2, trials=3)))
    before = [trial.performance for trial in trials_of(simulation.run())]
    run = simulation.update(pipeline(search(folds=2, trials=3, keep=3)), update=True).run()
    assert [trial.performance for trial in trials_of(run)] == before
    assert all(part.weights for trial in trials_of(run) for part in (trial, *trial.parts))
    run = simulation.update(pipeline(search(folds=3, trials=3, keep=3)), update=True).run()
    assert len(run.steps["search"].set_aside) == 3


def test_children_do_not_inherit_folds_and_defaults_give_a_search_no_repeats():
    data = pipeline(search(trials=2, folds=2), {"name": "fit", "type": "train"})
    data["defaults"]["repeats"] = 3
    run = Simulation(data).run()
    assert [len(trial.parts) for trial in trials_of(run)] == [2, 2]
    assert [(trial.parts, "fold" in trial.plan.desc) for trial in trials_of(run, "fit")] == [
        ((), False)
    ] * 3


@pytest.mark.parametrize("slots", [1, 6])
def test_paused_trials_hold_no_slot_few_wait_and_the_best_finish(slots):
    pruner = PAUSE | {"max_paused": 3}
    simulation = Simulation(
        pipeline(search(trials=40, keep=3, pruner=pruner, params={"length": 7}))
    )
    run = simulation.run(slots)
    assert {trial.status for trial in trials_of(run)} == {"finished", "pruned"}
    assert [trial.epoch for trial in run.kept("search")] == [7] * 3
    assert epochs_taken(run) < 40 * 7 / 2
    most = max(len(step.paused) for step in each_moment(simulation))
    assert slots < most <= 3 * 3 + 1, "three rungs, and the trial that has just paused"
    assert [t for t in trials_of(run) if t.holds_files] == sorted(
        run.kept("search"), key=lambda t: t.number
    )


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("keys", [{}, {"pruner": "asha"}, AUTO, AUTO | {"folds": 2}], ids=str)
def test_an_epoch_budget_is_used_and_not_passed(keys, slots):
    data = pipeline(search(trials=None, epoch_budget=90, params={"length": 7}, **keys))
    run = Simulation(data).run(slots)
    assert 90 - 7 * keys.get("folds", 1) < epochs_taken(run) <= 90
    assert (
        run.steps["search"].message
        == f"it has taken {epochs_taken(run)} epochs of its budget of 90"
    )
    assert "stopped" not in {trial.status for trial in trials_of(run)}


@pytest.mark.parametrize(
    "limit", [{"time_budget": 5}, {"epoch_budget": 2}, {"target": 0.4}], ids=str
)
def test_whatever_ends_a_pausing_search_it_has_a_winner(limit):
    run = Simulation(
        pipeline(search(trials=None, pruner=PAUSE, params={"length": 9}, **limit))
    ).run(2)
    assert [trial.epoch for trial in run.kept("search")] == [9]
    assert all(trial.has_ended for trial in trials_of(run))


@pytest.mark.parametrize("pruner", [None, "asha", PAUSE | {"first_rung": 3}], ids=str)
@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_paused_trials_go_on_under_another_pruner(pruner, keys):
    simulation = Simulation(pipeline(search(pruner=PAUSE, **keys)))
    with pytest.raises(Crash):
        simulation.run(crash_after=37)
    assert simulation.state().steps["search"].paused
    run = simulation.update(pipeline(search(pruner=pruner, **keys)), update=True).run()
    assert run.steps["search"].status == "finished"
    assert len(trials_of(run)) == 8
    assert all(trial.status == "finished" for trial in trials_of(run)) == (pruner is None)


def test_a_paused_trial_that_the_user_stops_never_goes_on():
    simulation = Simulation(pipeline(search(pruner=PAUSE, folds=2)))
    with pytest.raises(Crash):
        simulation.run(crash_after=14)
    (paused,) = simulation.state().steps["search"].paused.values()
    simulation.log.append(("search", stop_by_request(paused, simulation.now)))
    since = len(simulation.log)
    assert simulation.run().steps["search"].trials[paused.number].status == "stopped"
    assert paused.number not in simulation.started("search", since)
    assert any(isinstance(event, events.TurnGiven) for _, event in simulation.log[since:])


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("pruner", [None, "asha", "auto"])
def test_folds_that_report_at_different_epochs_are_judged_by_their_mean(pruner, slots):
    """Each report is at a multiple of the fold's number of batches."""

    def batches(desc):
        return -(-(1000 + desc["fold"]) // desc["params"]["x"])

    def metrics(desc, epoch):
        return {"loss": 1 / desc["params"]["x"] + batches(desc) / epoch}

    space = {"params.x": {"choice": [100, 64]}}
    simulation = Simulation(
        pipeline(search(sampler="grid", space=space, folds=2, pruner=pruner)), metrics
    )
    (best,) = simulation.run(slots, report_every=batches).kept("search")
    assert (best.plan.hps, best.performance["loss"]) == ({"params.x": 100}, pytest.approx(0.26))
    assert best.history[0] == {"epoch": 10, "loss": pytest.approx(1.01)}
    assert best.history[-1] == {"epoch": 44, "loss": pytest.approx(0.26)}


@pytest.mark.parametrize("seed", range(20))
def test_the_mean_history_is_what_the_parts_histories_give_after_any_events(seed):
    dice = random.Random(seed)
    simulation = Simulation(pipeline(search(folds=3, trials=3, pruner=PAUSE, retries=99)))
    simulation.run(3, seed, faults=0.05, report_every=lambda desc: dice.randint(1, 3))
    for trial in (trial for step in each_moment(simulation) for trial in step.trials.values()):
        curves = [part.curve_of("loss") for part in trial.parts]
        last = min((p.epoch for p in trial.parts if p.status != "finished"), default=math.inf)
        epochs = sorted({epoch for curve in curves for epoch in curve if epoch <= last})
        expected = [
            statistics.mean(c[min((e for e in c if e >= epoch), default=max(c))] for c in curves)
            for epoch in epochs
        ]
        assert [row["epoch"] for row in trial.history] == epochs
        assert [row["loss"] for row in trial.history] == pytest.approx(expected)


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_trials_that_never_report_count_as_one_epoch_wherever_a_budget_is_shown(tmp_path, keys):
    data = pipeline(search(trials=None, epoch_budget=4, params={"length": 0}, **keys))
    run = Simulation(data).run(returns={"loss": 1})
    assert run.steps["search"].message == "it has taken 4 epochs of its budget of 4"
    assert "; 4 of 4 epochs" in list(summary(Describer(RunFolder(tmp_path), run, False)))[1]


def test_a_search_says_if_fewer_trials_survive_than_it_keeps():
    space = {"params.x": {"choice": [0.3, 2, 3]}}
    step = search(sampler="grid", space=space, pruner="asha", keep=3)
    run = Simulation(pipeline(step, {"name": "fit", "type": "train", "repeats": 3})).run()
    assert run.steps["search"].message == "it keeps 1, not 3, as the pruner stopped 2"
    assert describe_step(run.inputs.plans["fit"]) == "fit: trains up to 9 models from search"
    assert describe_step(run.inputs.plans["fit"], 3) == "fit: trains 3 models from search"
