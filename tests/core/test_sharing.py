"""Runs that share machines, in the simulation of `lab.py`."""

import random

import pytest

from dasktrain.core.schedule.allotment import allot
from dasktrain.core.slots import NodeState
from dasktrain.protocol.node_messages import Offer
from dasktrain.protocol.tickets import Machine
from tests.core.lab import Lab, fit


def shares(*runs):
    return [run.gpus for run in runs]


def test_a_higher_priority_takes_only_the_gpus_that_it_needs_and_costs_no_retry():
    lab = Lab(a=2, b=2, c=2)
    low = lab.start(fit(trials=6, seconds=100) | {"retries": 0})
    lab.advance(20)
    high = lab.start(fit(trials=1), user="bob", priority=1)
    assert lab.until(lambda: high.gpus, 100) <= 5
    lab.until(lambda: not lab.live, 110)
    assert [why for _, _, why in lab.preemptions] == ["it was pre-empted by bob's run run1 (priority 1)"]  # fmt: skip
    assert low.finished == 6


def test_a_trial_that_saves_is_pre_empted_and_one_that_cannot_ends_first():
    lab = Lab(a=2)
    stubborn = lab.start(fit(trials=1, seconds=100, saves=False), priority=-1)
    lab.start(fit(trials=1, seconds=100))
    lab.advance(10)
    first = lab.start(fit(trials=1, seconds=200), priority=1)
    assert lab.until(lambda: first.gpus, 100) <= 5
    second = lab.start(fit(trials=1), priority=1)
    lab.until(lambda: second.gpus, 100)
    assert stubborn.finished == 1
    assert len(stubborn.state.steps["fit"].trials[0].attempts) == 1
    assert any("waiting for GPUs in use by ann's run run0" in text for text in second.notices)


@pytest.mark.parametrize(
    ("machines", "users", "expected"),
    [
        ({"a": 4}, "ab", [2, 2]),
        ({"a": 4}, "aa", [2, 2]),
        ({"a": 8}, "aab", [2, 2, 4]),
        ({"a": 2, "b": 2}, "ab", [2, 2]),
        (dict.fromkeys("abcd", 1), "ab", [2, 2]),
    ],
)
@pytest.mark.parametrize("gpus", [1, 0.5])
def test_equals_settle_on_even_shares_by_user_and_then_by_run(machines, users, expected, gpus):
    lab, runs = Lab(**machines), []
    for number, user in enumerate(users):
        runs.append(lab.start(fit(gpus=gpus, seconds=7 + number), user=user))
        lab.advance(13)
    lab.advance(100)
    for _ in range(30):
        lab.advance(1)
        assert shares(*runs) == expected
    assert not lab.preemptions


def test_a_user_gains_nothing_by_starting_more_runs_than_there_are_gpus():
    lab = Lab(a=4)
    many = [lab.start(fit(seconds=5)) for _ in range(8)]
    lab.advance(20)
    one = lab.start(fit(seconds=5), user="bob")
    lab.until(lambda: one.gpus == 2, 10)
    for _ in range(150):
        lab.advance(1)
        assert one.gpus == 2
    assert all(run.finished >= 5 for run in many)


@pytest.mark.parametrize("large", [{"gpus": 4}, {"gpus": 4, "nodes": 2}, {"gpus": 3}])
def test_large_and_small_trials_take_turns(large):
    lab = Lab(a=4, b=4)
    small = [lab.start(fit(seconds=3 + 4 * n), user=user) for n, user in enumerate("abc")]
    lab.advance(20)
    rivals = [lab.start(fit(**large), user=user) for user in "ad"]
    lab.advance(300)
    assert all(run.finished >= 3 for run in small + rivals), [r.finished for r in small + rivals]


def test_a_runs_own_small_trials_do_not_starve_its_large_one():
    lab = Lab(a=4)
    lab.start(fit(), user="bob")
    lab.advance(5)
    run = lab.start(fit("small", seconds=3), fit("large", trials=1, gpus=4))
    lab.until(lambda: run.state.is_finished("large"), 100)


def test_a_run_that_cannot_have_all_it_needs_takes_and_blocks_nothing():
    lab = Lab(a=2, b=2)
    lab.start(fit(trials=1, seconds=500), priority=2, machines=["a"])
    lab.advance(5)
    low = lab.start(fit(), priority=0)
    lab.advance(10)
    lab.start(fit(gpus=2, nodes=2), priority=1)
    lab.start(fit(gpus=2), priority=1, machines=["a"])
    lab.advance(60)
    assert (low.gpus, lab.preemptions) == (3, [])


def test_gpus_that_a_run_has_no_cores_for_stay_with_the_others():
    lab = Lab(a=4)
    low = lab.start(fit())
    lab.advance(10)
    high = lab.start(fit("first", gpus=0, cpus=2), fit(), priority=1, cpus=3)
    lab.advance(30)
    assert (shares(low, high), len(lab.preemptions)) == ([3, 1], 1)


@pytest.mark.parametrize("ends", [True, False])
def test_a_gpu_of_another_program_is_passed_over_until_that_ends_or_the_user_allows_it(ends):
    lab = Lab(a=2)
    lab.occupied["a"]["0"] = "bob's python"
    run = lab.start(fit())
    lab.advance(20)
    assert (run.gpus, run.dispatcher.nodes[0].obstacles) == (1, {"0": "bob's python"})
    if ends:
        lab.occupied.clear()
    else:
        run.set(use_busy_gpus=True)
    lab.until(lambda: run.gpus == 2, 5)


def test_each_worker_of_a_machine_passes_over_the_programs_on_its_own_gpus():
    lab = Lab(a=1)
    dispatcher = lab.start(fit()).dispatcher
    second = NodeState("a2", Offer("a", 4, ("1",)), machine=Machine("a", programs={"1": "bob's"}))
    dispatcher.add_node(second)
    dispatcher.arrange(lab.now)
    assert (second.slots, second.obstacles) == ([], {"1": "bob's"})


def test_a_trial_that_is_slow_to_start_pre_empts_no_second_trial_on_its_node():
    lab = Lab(a=4)
    low = lab.start(fit(seconds=1000))
    lab.advance(5)
    high = lab.start(fit(trials=1), priority=1)
    high.start_seconds = [200]
    lab.until(lambda: high.gpus, 210)
    assert (low.gpus, len(lab.preemptions)) == (3, 1)


def test_waiting_for_another_run_does_not_use_up_a_time_budget():
    lab = Lab(a=1)
    low = lab.start(fit(seconds=5) | {"time_budget": 50})
    lab.advance(10)
    lab.start(fit(trials=1, seconds=200), priority=1)
    lab.until(lambda: not lab.live, 300)
    assert low.finished >= 8


def _random_run(lab, dice):
    machines = dice.sample(list(lab.gpus), dice.randint(1, len(lab.gpus)))
    steps = []
    for name in ("one", "two")[: dice.choice([1, 1, 2])]:
        nodes = dice.choice([1, 1, 1, len(machines)])
        most = sorted(len(lab.gpus[machine]) for machine in machines)[-nodes]
        gpus = dice.choice([0.5 if nodes == 1 else 1, 1, 1, dice.randint(1, most), most])
        sizes = {"trials": dice.randint(1, 12), "seconds": dice.randint(1, 15)}
        steps.append(fit(name, **sizes, saves=dice.random() < 0.7, gpus=gpus, nodes=nodes))
    who = {"user": dice.choice("abc"), "priority": dice.choice([0, 0, 0, 1, 2])}
    return lab.start(*steps, **who, machines=machines, cpus=dice.choice([2, 16, 16]))


def _disturb(lab, dice, times):
    for _ in range(times):
        if len(lab.runs) < 10 and (not lab.live or dice.random() < 0.5):
            _random_run(lab, dice)
        elif lab.live:
            run, action = dice.choice(lab.live), dice.choice(["kill", "node", "priority"])
            if action == "kill":
                run.kill()
                lab.advance(dice.choice([0, 3]))
                run.resume()
            elif action == "node":
                run.lose_a_node()
            else:
                run.set(priority=dice.randint(0, 2))
        lab.advance(dice.randint(0, 6))


def _random_lab(seed):
    dice = random.Random(seed)
    return Lab(seed, **{f"m{n}": dice.choice([1, 2, 4, 8]) for n in range(dice.randint(1, 4))}), dice  # fmt: skip


@pytest.mark.parametrize("seed", range(10))
def test_any_lab_finishes_its_runs_without_double_booking_or_endless_pre_empting(seed):
    lab, dice = _random_lab(seed)
    _disturb(lab, dice, 25)
    calm, before = len(lab.preemptions), sum(run.finished for run in lab.runs)
    while lab.live:  # a deadlock would stop all progress
        done = sum(run.finished for run in lab.runs)
        lab.until(lambda done=done: sum(r.finished for r in lab.runs) > done or not lab.live, 60)
        for tickets in map(list, map(dict.values, lab.posted.values())):
            assert allot(tickets) == allot(dice.sample(tickets, len(tickets)))
    # Once nothing else changes, pre-emptions must not outnumber results, beyond one for each slot.
    trials, gpus = sum(r.finished for r in lab.runs) - before, sum(map(len, lab.gpus.values()))
    assert len(lab.preemptions) - calm <= trials + 2 * gpus


@pytest.mark.parametrize("seed", range(6))
def test_among_equals_that_never_run_out_of_trials_no_run_starves(seed):
    lab, dice = _random_lab(seed)
    for _ in range(dice.randint(2, 10)):
        machines = dice.sample(list(lab.gpus), dice.randint(1, len(lab.gpus)))
        nodes = dice.choice([1, 1, len(machines)])
        most = sorted(len(lab.gpus[machine]) for machine in machines)[-nodes]
        step = fit(seconds=dice.randint(1, 10), gpus=dice.choice([1, dice.randint(1, most)]), nodes=nodes)  # fmt: skip
        lab.start(step, user=dice.choice("abc"), machines=machines)
    for _ in range(2):
        done = {run: run.finished for run in lab.runs}
        # Each run ahead in the queue may need a time slice, a trial and a hand-over.
        lab.until(lambda done=done: all(r.finished > n for r, n in done.items()), 25 * len(done))
    assert not lab.preemptions
