"""`pruner: auto` on trials of hundreds of noisy reports, and on short ones of unknown length."""

import contextlib
import math
import random

import pytest

from dasktrain.core.state import events
from dasktrain.core.state.run_state import Inputs
from dasktrain.spec.planning.auto import Settled, settled
from tests.core.simulation import Crash, Simulation, inputs_of, outcome, pipeline, search
from tests.core.test_promotions import each_moment, epochs_taken, trials_of

PLAIN = {"type": "asha", "adaptive": True}
BOTH = pytest.mark.parametrize("pruner", [PLAIN, "auto"], ids=["plain", "pausing"])
LENGTH = 130


def grid(values, length=LENGTH, **keys):
    space = {"params.x": {"choice": values}}
    return pipeline(
        search(sampler="grid", trials=None, space=space, params={"length": length}, **keys)
    )


def noisy(desc, epoch):
    """All trials begin alike, and the higher `x`, the sooner the loss falls below its noise."""
    noise = random.Random(f"{desc['seed']} {epoch} {desc.get('fold')}").gauss(0, 1)
    return {"loss": noise - desc["params"]["x"] * epoch / 10}


def smooth(desc, epoch):
    return {"loss": desc["params"]["x"] + 1 / epoch}


def pruned_at(run):
    return [trial.reached for trial in trials_of(run) if trial.status == "pruned"]


@pytest.mark.parametrize("slots", [1, 3])
@BOTH
def test_the_best_wins_though_first_reports_are_noise(pruner, slots):
    pruned = []
    for seed in range(8):
        values = random.Random(seed).sample([0, 0.1, 0.2, 0.3, 0.5, 1], 6)
        run = Simulation(grid(values, pruner=pruner, seed=seed), noisy).run(slots, seed)
        assert run.kept("search")[0].plan.hps == {"params.x": 1}
        pruned += pruned_at(run)
    assert len(pruned) >= 16
    assert min(pruned) >= 9


@BOTH
def test_one_lucky_report_does_not_carry_a_long_trial(pruner):
    def lucky(desc, epoch):
        x = desc["params"]["x"]
        return {"loss": -2 if (x, epoch) == (9, 27) else x}

    run = Simulation(grid([1, 9], pruner=pruner), lucky).run()
    assert [(trial.status, trial.reached) for trial in trials_of(run)] == [
        ("finished", LENGTH),
        ("pruned", 27),
    ]


@BOTH
def test_rungs_go_by_a_counter_whose_values_differ_between_trials(pruner):
    def stride(desc):
        return 1000 + 24 * desc["params"]["x"]

    def by_step(desc, step):
        return noisy(desc, step / 1000)

    run = Simulation(grid([1, 4, 0, 2], pruner=pruner), by_step).run(report_every=stride)
    assert run.kept("search")[0].plan.hps == {"params.x": 4}
    assert LENGTH * 100 < min(pruned_at(run)) < LENGTH * 350


@pytest.mark.parametrize("keys", [{}, {"epoch_budget": 1500}], ids=str)
def test_trials_that_lost_their_checkpoints_before_the_length_was_known_can_still_win(keys):
    def slow_start(desc, epoch):
        x = desc["params"]["x"]
        return {"loss": x if epoch < 5 else -x}

    pruner = {"type": "asha", "pause": True, "adaptive": True, "max_paused": 2}
    simulation = Simulation(grid(list(range(12)), pruner=pruner, **keys), slow_start)
    (best,) = simulation.run().kept("search")
    assert best.plan.hps == {"params.x": 11}
    assert ("search", events.WeightsDropped(number=best.number)) in simulation.log
    early = (step for step in each_moment(simulation) if not step.in_progress)
    saved = ([t for t in step.paused.values() if t.checkpoint and t.reached == 1] for step in early)
    assert max(map(len, saved)) <= 3


@pytest.mark.parametrize("limit", [{"epoch_budget": 200}, {"time_budget": 30}], ids=str)
def test_a_budget_too_small_for_all_to_reach_the_first_rung_leaves_enough_to_keep(limit):
    step = search(trials=None, pruner="auto", keep=2, params={"length": LENGTH}, **limit)
    run = Simulation(pipeline(step), noisy).run(2)
    assert [trial.epoch for trial in run.kept("search")] == [LENGTH] * 2
    assert all(trial.has_ended for trial in trials_of(run))


@pytest.mark.parametrize("length", [4, 12, 50])
@pytest.mark.parametrize("pause", [False, True])
def test_short_trials_on_one_slot_are_judged_as_by_fixed_rungs(pause, length):
    def epochs(**arguments):
        pruner = {"type": "asha", "pause": pause, **arguments}
        run = Simulation(
            pipeline(search(trials=12, pruner=pruner, params={"length": length}))
        ).run()
        return [(trial.status, trial.epoch) for trial in trials_of(run)]

    assert epochs(adaptive=True) == epochs()
    assert ("pruned", 1) in epochs()


def test_before_any_trial_has_finished_plain_asha_prunes_clear_losers_only():
    data = grid([0, 1, 2, 3, 4, 5], length=30, pruner=PLAIN)
    run = Simulation(data, smooth).run(6)
    assert min(pruned_at(run)) == 3
    assert epochs_taken(run) < 6 * 30 * 0.7

    def alike(desc, epoch):
        return noisy(desc, epoch / 1000)

    assert min(pruned_at(Simulation(data, alike).run(6)), default=27) == 27


@pytest.mark.parametrize("lag", [None, 4])
def test_plain_asha_spends_no_budget_on_trials_that_it_cannot_judge_yet(lag):
    keys = {"trials": None, "epoch_budget": 100, "reproducible": lag, "params": {"length": 20}}
    simulation = Simulation(pipeline(search(pruner=PLAIN, **keys)), noisy)
    assert 80 < epochs_taken(simulation.run(8)) <= 100
    assert any(len(step.running) > 1 for step in each_moment(simulation))
    log = [event for _, event in simulation.log]
    kinds = [type(e) for e in log if isinstance(e, events.AttemptStarted | events.TrialEnded)]
    assert kinds[:2] == [events.AttemptStarted, events.TrialEnded]


@BOTH
def test_a_long_trial_that_diverges_is_pruned_and_huge_values_do_no_harm(pruner):
    def wild(desc, epoch):
        x = desc["params"]["x"]
        return {"loss": [1 / epoch, math.nan, 1e300 * (epoch % 2 + 1)][x]}

    run = Simulation(grid([0, 1, 2], pruner=pruner), wild).run()
    assert [trial.status for trial in trials_of(run)] == ["finished", "pruned", "pruned"]


@BOTH
def test_crashes_change_nothing(pruner):
    data = grid([0.2, 1, 0, 0.1], length=70, pruner=pruner)
    whole = Simulation(data, noisy)
    expected = outcome(whole.run())
    assert any(trial[1] == "pruned" for trial in expected["search"][2])
    for count in range(1, len(whole.log), 17):
        crashed = Simulation(data, noisy)
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected, f"after event {count}"


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
@pytest.mark.parametrize("pruner", [PLAIN, PLAIN | {"pause": True, "max_paused": 1}], ids=str)
def test_a_reproducible_search_is_the_same_on_any_slots_with_kills(pruner, keys):
    step = search(pruner=pruner, reproducible=3, retries=99, params={"length": 70}, **keys)
    expected = outcome(Simulation(pipeline(step), noisy).run())
    for seed, slots in enumerate((2, 6)):
        simulation = Simulation(pipeline(step), noisy)
        for attempt in range(4):
            with contextlib.suppress(Crash):
                simulation.run(slots, seed + attempt, crash_after=83, faults=0.01)
        assert outcome(simulation.run(slots, seed)) == expected


@pytest.mark.parametrize(
    ("trainer", "arguments"),
    [
        ({"epochs": 64}, {}),
        ({"epochs": 300}, {"first_rung": 9}),
        ({"epochs": 300, "early_stopping": {"patience": 3}}, {}),
        ({"max_steps": 9000, "validate_steps": 10}, {"adaptive": True}),
    ],
)
def test_the_trainers_first_rung_follows_its_epochs(trainer, arguments):
    space = {"model.x": {"uniform": [0, 1]}}
    step = search(pruner="auto", space=space, model="m:Net", data="m:load", trainer=trainer)
    (choice,) = inputs_of({"steps": [step]}).stored.settled
    assert choice["value"] == {"type": "asha", "pause": True, "timed": True, **arguments}


def test_a_stored_run_keeps_the_fixed_rungs_that_its_auto_was_settled_as():
    stored = inputs_of(pipeline(search(pruner="auto"))).stored
    stored.pipeline["steps"][0]["pruner"] = "auto"
    value = {"type": "asha", "pause": True}
    earlier = Settled(step="search", key="pruner", given={"can_pause": True}, value=value)
    data, choices = settled(stored.pipeline, Inputs(stored).plans, [earlier])
    assert (data["steps"][0]["pruner"], choices) == (value, [earlier])
