"""Searching by the clock: going on at a rung, the measured costs, and the time budget."""

import contextlib
import math
import random
import statistics

import pytest

from dasktrain.core.state import events
from dasktrain.search.promotion import SearchState
from dasktrain.search.timed import TimedPromoter, Timing
from dasktrain.search.view import SearchTrial, Standings
from dasktrain.spec.schema.algorithms import AshaSettings
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search

LENGTH = 12
CHEAP, COSTLY = 0, 2
"""Seconds for a start. On one slot, an epoch takes an eighth of a second."""


def simulation(metrics=bowl, **keys):
    keys = {"trials": 16, "pruner": "auto", "params": {"length": LENGTH}} | keys
    return Simulation(pipeline(search(**keys)), metrics)


def recorded(simulated, kind):
    return [event for _, event in simulated.log if isinstance(event, kind)]


def trials_of(run):
    return list(run.steps["search"].trials.values())


@pytest.mark.parametrize("seed", range(4))
def test_going_on_saves_starts_and_finds_the_same_winner(seed):
    def metrics(desc, epoch):
        return bowl(desc | {"seed": desc["seed"] + seed}, epoch)

    asking, pausing = (simulation(metrics, pruner={"type": "asha", "pause": True}) for _ in "12")
    assert asking.run().steps["search"].kept == pausing.run(asks=False).steps["search"].kept
    assert len(asking.started("search")) < len(pausing.started("search"))
    assert not recorded(asking, events.CostsMeasured)


def test_the_costs_are_those_of_a_start_and_an_epoch():
    simulated = simulation()
    costs = simulated.run(start_seconds=COSTLY).steps["search"].costs
    assert (costs.epoch, costs.includes_imports) == (0.125, False)
    assert costs.start == pytest.approx(COSTLY, abs=0.13)
    assert len(recorded(simulated, events.CostsMeasured)) < 8


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize("start", [CHEAP, 0.25, COSTLY, 20])
def test_auto_is_never_much_slower_than_plain_asha(start, slots):
    times = {}
    for pruner in ("auto", "asha"):
        simulated = [simulation(pruner=pruner, trials=trials) for trials in (16, 24, 32)]
        for seed, each in enumerate(simulated):
            assert each.run(slots, seed, start_seconds=start * slots).kept("search")
        times[pruner] = sum(each.now for each in simulated)
    assert times["auto"] < 1.1 * times["asha"]


def test_trials_pause_only_if_a_restart_is_cheap():
    cheap, costly = simulation(), simulation()
    cheap.run(start_seconds=CHEAP)
    run = costly.run(start_seconds=COSTLY)
    assert len(cheap.started("search")) > len(costly.started("search")) == 16
    assert not recorded(cheap, events.PrunedAtRung)
    assert not recorded(costly, events.TrialPaused)
    assert {trial.status for trial in trials_of(run)} == {"pruned", "finished"}


def test_a_very_slow_start_moves_the_first_rung_up():
    for start, first_rung in ((COSTLY, 1), (5, 3)):
        later = trials_of(simulation().run(start_seconds=start))[3:]
        assert min(trial.epoch for trial in later) == first_rung


def test_long_noisy_trials_are_not_judged_by_their_first_report_when_starts_are_slow():
    def metrics(desc, epoch):
        noise = random.Random(f"{desc['seed']} {epoch}").gauss(0, 0.2)
        return {"loss": desc["params"]["x"] * epoch / 20 + noise}

    run = simulation(metrics, trials=8, params={"length": 100}).run(2, start_seconds=20)
    assert min(trial.epoch for trial in trials_of(run)) >= 27
    assert run.kept("search") == [min(trials_of(run), key=lambda t: t.plan.hps["params.x"])]


@pytest.mark.parametrize(("trials", "rung"), [(None, 9), (1000, 27)])
def test_long_trials_are_judged_sooner_if_only_time_limits_their_number(trials, rung):
    def metrics(desc, epoch):
        return {"loss": desc["params"]["x"] + random.Random(f"{desc['seed']} {epoch}").random()}

    run = simulation(metrics, trials=trials, time_budget=200, params={"length": 200}).run()
    assert statistics.mode(trial.epoch for trial in trials_of(run) if trial.epoch > 3) == rung


def test_the_only_full_trial_that_a_budget_allows_is_the_best_and_not_the_furthest():
    def metrics(desc, epoch):
        return {"loss": desc["params"]["x"] + 1 / epoch}

    run = simulation(metrics, trials=None, time_budget=300, params={"length": 1000}).run()
    tried = sorted(trials_of(run), key=lambda trial: trial.plan.hps["params.x"])
    assert len(tried) > 100
    assert run.kept("search") == tried[:1]


def test_the_first_at_a_rung_stops_if_a_running_trial_is_better_already():
    settings = AshaSettings(pause=True, timed=True)
    timing = Timing(restart=9, is_upper_bound=False, epoch=1, epoch_of=lambda _: 1, slots=2, furthest=3)  # fmt: skip
    for rival, goes_on in (({1: 0.2}, False), ({1: 0.8}, True), ({1: 0.2, 2: math.nan}, True)):
        curves = {"paused": {1: 0.9, 2: 0.6, 3: 0.5}, "running": rival}
        trials = (SearchTrial(number=n, hps={}, status=s, performance={}, curve=c) for n, (s, c) in enumerate(curves.items()))  # fmt: skip
        state = SearchState(trials=Standings(trials), pauses_at={1: 3}, sign=1, keep=1, may_begin=True, length=LENGTH, budget=None, spent=0, may_go_on=True, arrived=0)  # fmt: skip
        assert bool(TimedPromoter(settings, state, timing).going_on(0)) == goes_on


@pytest.mark.parametrize("start", [CHEAP, COSTLY])
def test_a_crash_after_any_event_changes_no_decision(start):
    whole = simulation(trials=7)
    expected = outcome(whole.run(start_seconds=start))
    for count in range(1, len(whole.log)):
        crashed = simulation(trials=7)
        with pytest.raises(Crash):
            crashed.run(crash_after=count, start_seconds=start)
        assert outcome(crashed.run(start_seconds=start)) == expected, f"after event {count}"


def test_a_resume_goes_by_the_recorded_costs_until_it_has_as_many_new_ones():
    simulated = simulation(trials=12)
    while len(simulated.started("search")) < 9:
        with contextlib.suppress(Crash):
            simulated.run(crash_after=40, start_seconds=COSTLY)
    pauses = len(recorded(simulated, events.TrialPaused))
    simulated.run(start_seconds=CHEAP)
    assert len(recorded(simulated, events.TrialPaused)) == pauses


def test_a_reproducible_search_uses_no_measurement():
    found = []
    for slots, start in ((1, CHEAP), (1, COSTLY), (5, 20)):
        simulated = simulation(reproducible=3, sampler="auto")
        found.append(outcome(simulated.run(slots, start_seconds=start)))
        assert not recorded(simulated, events.CostsMeasured)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("keys", [{}, {"keep": 3}, {"folds": 2}, {"epoch_budget": 1000}], ids=str)
def test_a_search_ends_near_its_time_budget_with_the_best_trials_finished(keys, slots):
    def metrics(desc, epoch):
        return {"loss": desc["params"]["x"] + 1 / epoch}

    run = simulation(metrics, trials=None, time_budget=40, **keys).run(slots)
    assert 32 <= run.steps["search"].spent <= 44
    tried = sorted(trials_of(run), key=lambda trial: trial.plan.hps["params.x"])
    assert run.kept("search")[0] is tried[0]
    assert sum(trial in tried[:5] for trial in run.kept("search")) == keys.get("keep", 1)
    assert len(tried) > 30


@pytest.mark.parametrize("leads", [True, False])
def test_after_the_time_budget_only_a_leading_trial_may_go_on(leads):
    def metrics(desc, epoch):
        if desc["params"]["x"] == 1:
            return {"loss": 1 if epoch < 10 else 0.5}
        simulated.now += 10 * (epoch > 9)
        return {"loss": 0.4 if leads else 0.9}

    space = {"params.x": {"choice": [1, 2]}}
    keys = {"trials": None, "sampler": "grid", "space": space, "time_budget": 15, "keep": 1}
    simulated = simulation(metrics, **keys)
    run = simulated.run(start_seconds=5)
    statuses = [trial.status for trial in trials_of(run)]
    assert statuses == ["finished", "finished" if leads else "stopped"]


def on_a_tight_budget(seed, slots, length=LENGTH, **keys):
    """A search with time for 0.3 to 2 trials on each slot, whose first epochs tell the best."""
    budget = random.Random(seed).uniform(0.3, 2) * length * slots / 8
    keys |= {"trials": None, "time_budget": budget, "params": {"length": length}}
    steps = pipeline(search(pruner="auto", sampler="random", **keys), seed=seed)
    return Simulation(steps, lambda desc, epoch: {"loss": desc["params"]["x"] + 0.1 / epoch}).run(slots, seed)  # fmt: skip


@pytest.mark.parametrize(
    ("slots", "keys"),
    [(1, {}), (1, {"length": 70}), (4, {}), (3, {"keep": 2}), (2, {"folds": 2})],
    ids=str,
)
def test_a_tight_budget_drops_no_trial_that_has_beaten_a_kept_one(slots, keys):
    for seed in range(20):
        run = on_a_tight_budget(seed, slots, **keys)
        best = min(trials_of(run), key=lambda trial: min(trial.curve.values(), default=math.inf))
        assert run.kept("search")[0] is best, seed


def test_a_late_leader_does_not_exceed_the_epoch_budget():
    for seed in range(30):
        run = on_a_tight_budget(seed, 2, epoch_budget=24)
        assert sum(trial.epoch for trial in trials_of(run)) <= 24, seed


@pytest.mark.parametrize(("slots", "keep", "budget"), [(1, 2, 60), (2, 1, 60), (4, 3, 150)])
def test_long_trials_that_there_is_no_time_to_judge_are_taken_best_first(slots, keep, budget):
    def metrics(desc, epoch):
        return {"loss": desc["params"]["x"] + 1 / epoch}

    keys = {"trials": None, "time_budget": budget, "keep": keep, "params": {"length": 100}}
    run = simulation(metrics, **keys).run(slots)
    tried = sorted(trials_of(run), key=lambda trial: trial.plan.hps["params.x"])
    assert run.kept("search")[0] is tried[0]
    assert sum(trial in tried[:8] for trial in run.kept("search")) == keep


def test_a_slow_first_start_does_not_end_the_search():
    def load_the_data(_):
        is_first = simulated.started("search") and not recorded(simulated, events.Reported)
        simulated.now += 35 if is_first and simulated.now < 35 else 0

    simulated = simulation(trials=None, time_budget=60)
    assert len(trials_of(simulated.run(user=load_the_data))) > 20


def test_a_paused_trial_keeps_no_later_one_from_going_on():
    simulated = simulation(trials=30)
    step = simulated.run(4, start_seconds=8).steps["search"]
    arrived = []
    for event in recorded(simulated, (events.Reported, events.PrunedAtRung)):
        if isinstance(event, events.Reported):
            arrived += [event.value] if event.epoch == 1 else []
        elif step.trials[event.number].epoch == 1:
            assert sum(value < arrived[-1] for value in arrived) >= len(arrived) // 3
    assert recorded(simulated, events.TrialPaused)
    assert recorded(simulated, events.PrunedAtRung)


def test_without_pausing_no_trial_starts_that_the_time_budget_would_stop():
    pruner = {"type": "asha", "timed": True, "first_rung": 99}
    run = simulation(trials=None, time_budget=4.2, pruner=pruner).run()
    assert [trial.status for trial in trials_of(run)] == ["finished"] * 2
    assert "no other trial could finish" in run.steps["search"].message


def test_a_search_with_a_bug_after_the_training_loop_fails_and_can_be_resumed():
    def metrics(desc, epoch):
        if epoch == 30:
            raise ArithmeticError("a typo")
        return bowl(desc, epoch)

    keys = {"trials": None, "time_budget": 40, "sampler": "random", "params": {"length": 30}}
    step = (simulated := simulation(metrics, **keys)).run().steps["search"]
    assert step.status == "error"
    assert "a typo" in step.message
    simulated.metrics = bowl
    assert simulated.run().kept("search")


@pytest.mark.parametrize("limits", [{"trials": 16}, {"trials": None, "time_budget": 80}], ids=str)
def test_when_the_leaders_fail_late_the_best_sound_trial_is_kept_even_after_downtime(limits):
    def metrics(desc, epoch):
        if desc["params"]["x"] < 0.4 and epoch == 60:
            raise ArithmeticError("diverged")
        return {"loss": desc["params"]["x"] + 1 / epoch}

    keys = {"sampler": "random", "params": {"length": 60}, "try_first": [{"params.x": 0.01}]}
    whole, killed = (simulation(metrics, **keys, **limits) for _ in "12")
    run = whole.run()
    sound = (x for trial in trials_of(run) if (x := trial.plan.hps["params.x"]) >= 0.4)
    assert run.kept("search")[0].plan.hps["params.x"] == min(sound)
    failures = [
        index
        for index, (_, event) in enumerate(whole.log)
        if isinstance(event, events.TrialEnded) and event.status == "error"
    ]
    with pytest.raises(Crash):
        killed.run(crash_after=failures[-2])
    killed.now += 600
    assert outcome(killed.run()) == outcome(run)


def test_no_loser_is_pruned_until_keep_trials_have_a_result():
    def metrics(desc, epoch):
        x = desc["params"]["x"]
        return {"loss": math.nan if x < 2 and epoch == LENGTH else x + 1 / epoch}

    space = {"params.x": {"int": [0, 5]}}
    run = simulation(metrics, trials=None, sampler="grid", space=space).run(start_seconds=COSTLY)
    assert [trial.plan.hps for trial in run.kept("search")] == [{"params.x": 2}]


def test_a_short_trial_that_counts_its_steps_is_not_taken_for_a_long_one():
    def metrics(desc, epoch):
        return {"loss": desc["params"]["x"] + 1 / epoch}

    simulated = simulation(metrics, trials=None, time_budget=100, params={"length": 30})
    run = simulated.run(start_seconds=1.5, report_every=lambda _: 100)
    assert statistics.mode(len(trial.curve) for trial in trials_of(run)) == 1
