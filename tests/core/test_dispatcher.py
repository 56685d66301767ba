"""Several steps on several nodes. The simulation checks `Invariants` after every event."""

import contextlib
import dataclasses
import itertools
import random

import pytest

from dasktrain.core.schedule import dispatcher
from dasktrain.core.state import events
from dasktrain.core.steps import endings
from dasktrain.protocol.node_messages import Offer
from tests.core.simulated_master import FAULTS
from tests.core.simulation import Crash, Simulation, bowl, outcome, pipeline, search

FOUR_GPUS = [Offer("gpu", 8, ("0", "1", "2", "3"))]
CLUSTER = [*FOUR_GPUS, Offer("small", 3, ("a", "b")), Offer("cpu", 4, ())]


def train(name, trials, gpus=1, cpus=1, **keys):
    resources = {"gpus": gpus, "cpus": cpus}
    alone = {"from": None, "after": [], "repeats": trials, "retries": 99}
    return {"name": name, "type": "train", "resources": resources, **alone, **keys}


def mixed(trials):
    """Shares of GPUs, whole GPUs, a whole node and cores alone, and a step that joins two."""
    pruned = {"pruner": "asha", "reproducible": 3, "keep": 2, "retries": 99}
    lanes = [{"name": f"u{n}", "lane": n % 2} for n in range(3)]
    return pipeline(
        search(name="halves", trials=trials, resources={"gpus": 0.5}, **pruned),
        train("ones", trials // 2, keep=1),
        train("fours", 2, gpus=4, cpus=2),
        train("cores", 1, gpus=0, cpus=3, units=lanes),
        train("both", 1, gpus=0.25, **{"from": ["halves", "ones"]}),
    )


def starts(simulation):
    return [step for step, event in simulation.log if isinstance(event, events.AttemptStarted)]


def test_a_crash_after_any_event_of_steps_side_by_side_changes_nothing():
    data = mixed(4)
    expected = outcome(Simulation(data).run(nodes=FOUR_GPUS))
    assert {status for status, _, _ in expected.values()} == {"finished"}
    whole = Simulation(data)
    assert outcome(whole.run(nodes=CLUSTER)) == expected
    for count in range(1, len(whole.log)):
        crashed = Simulation(data)
        with pytest.raises(Crash):
            crashed.run(nodes=CLUSTER, crash_after=count)
        mark, ended = len(crashed.log), crashed.state()
        assert outcome(crashed.run(nodes=CLUSTER, seed=count)) == expected, f"after event {count}"
        for name, step in ended.steps.items():
            done = {number for number, trial in step.trials.items() if trial.has_ended}
            assert not done & set(crashed.started(name, mark))


@pytest.mark.parametrize(
    "leases",
    [{}, {"spans": {"ones": 2, "cores": 3}, "per_lease": {"halves": 2, "ones": 3}}],
    ids=["one trial on one slot", "several trials on several nodes"],
)
def test_over_a_thousand_faults_give_the_undisturbed_result(leases, monkeypatch):
    monkeypatch.setattr(endings, "MAX_LOST_NODES", 99)  # at this rate, 10 in a row do happen
    data, faults = mixed(16), dict.fromkeys(FAULTS, 0)
    expected = outcome(Simulation(data).run(nodes=FOUR_GPUS))
    for seed in range(50):
        simulation, dice = Simulation(data), random.Random(seed)
        conditions = {"nodes": CLUSTER, "faults": 0.15, **leases}
        for _ in range(3):
            with contextlib.suppress(Crash):
                simulation.run(seed=dice.random(), crash_after=dice.randrange(1, 90), **conditions)
        assert outcome(simulation.run(seed=seed, **conditions)) == expected, f"seed {seed}"
        faults = {kind: count + simulation.faults[kind] for kind, count in faults.items()}
    assert sum(faults.values()) >= 1000
    assert min(faults.values()) >= 10


@pytest.mark.parametrize("seed", range(20))
def test_no_step_starves_and_nothing_is_double_booked_whatever_the_sizes(seed):
    dice = random.Random(seed)
    sizes = [(dice.choice([0, 0.25, 0.5, 1, 1, 2, 4]), dice.choice([1, 1, 2, 5])) for _ in range(4)]
    steps = [train(f"s{n}", dice.choice([3, 120]), *size) for n, size in enumerate(sizes)]
    run = Simulation(pipeline(*steps)).run(nodes=CLUSTER[: dice.randint(1, 3)], seed=seed)
    assert all(map(run.is_finished, run.steps))


def test_the_earlier_step_has_first_call_and_the_later_one_fills_what_it_leaves():
    simulation = Simulation(pipeline(train("early", 30), train("late", 8)))
    simulation.run(nodes=FOUR_GPUS)
    assert starts(simulation) == ["early"] * 30 + ["late"] * 8
    simulation = Simulation(pipeline(train("early", 30, concurrency=3), train("late", 4)))
    simulation.run(nodes=FOUR_GPUS)
    assert starts(simulation)[-1] == "early"


@pytest.mark.parametrize("gpus", [1, 4])
def test_a_step_that_gets_ready_takes_the_room_of_later_steps_as_their_trials_end(gpus):
    steps = train("first", 1), train("second", 8, gpus, after="first"), train("third", 60)
    simulation = Simulation(pipeline(*steps))
    run = simulation.run(nodes=FOUR_GPUS)
    opened, order = run.steps["second"].start_time, run.steps["third"].trials.values()
    last = max(trial.attempts[0].start for trial in run.steps["second"].trials.values())
    meanwhile = [trial for trial in order if opened < trial.attempts[0].start < last]
    assert len(meanwhile) <= 1, "only a slot that was just opening gets a trial"
    assert starts(simulation)[-1] == "third"
    assert all(len(trial.attempts) == 1 for trial in order), "no trial is cut short"


def test_a_large_trial_gets_its_turn_among_the_small_ones_of_an_earlier_step(monkeypatch):
    data = pipeline(train("small", 200), train("large", 2, gpus=4))
    simulation = Simulation(data)
    simulation.run(nodes=FOUR_GPUS)
    assert [place for place, step in enumerate(starts(simulation)) if step == "large"] == [16, 33]
    monkeypatch.setattr(dispatcher, "ROUNDS_OF_PATIENCE", 1000)
    with pytest.raises(AssertionError, match="large starves"):
        Simulation(data).run(nodes=FOUR_GPUS)


@pytest.mark.parametrize("slow", ["small", "large"])
def test_steps_take_turns_even_if_a_slot_takes_longer_than_node_timeout_to_start(slow):
    simulation = Simulation(pipeline(train("small", 60), train("large", 2, gpus=4), node_timeout=5))
    simulation.run(nodes=FOUR_GPUS, import_seconds={slow: 20})
    assert starts(simulation)[:-10].count("large") == 2


@pytest.mark.parametrize("place", [0, 2])
def test_trials_that_are_not_in_a_steps_way_do_not_get_it_ahead_of_an_earlier_one(place):
    steps = [train("early", 12), train("late", 12)]
    steps.insert(place, train("cores", 400, gpus=0, concurrency=1))
    simulation = Simulation(pipeline(*steps))
    simulation.run(nodes=[Offer("host", 8, ("0",))])
    assert [step for step in starts(simulation) if step != "cores"] == ["early"] * 12 + [
        "late"
    ] * 12


def test_a_step_that_no_node_can_hold_holds_nobody_up():
    simulation = Simulation(pipeline(train("huge", 1, gpus=8), train("small", 30)))
    with pytest.raises(Crash):  # for each trial: planned, started, 4 reports, 2 checkpoints, ended
        simulation.run(nodes=FOUR_GPUS, crash_after=30 * 9 + 6)
    assert simulation.state().is_finished("small")


def test_a_step_spreads_over_the_nodes_and_shares_a_gpu_only_when_all_are_in_use():
    nodes = [Offer(host, 8, ("0", "1")) for host in "ab"]
    run = Simulation(pipeline(train("fit", 4, gpus=0.25))).run(nodes=nodes)
    used = {(t.attempts[0].host, *t.attempts[0].devices) for t in run.steps["fit"].trials.values()}
    assert len(used) == 4


def test_waiting_for_room_does_not_use_up_a_time_budget():
    budgeted = search(trials=None, time_budget=20, after=[], resources={"gpus": 1})
    steps = train("first", 1), train("long", 60, gpus=4, after="first"), budgeted
    run = Simulation(pipeline(*steps)).run(nodes=FOUR_GPUS)
    began = [
        trial.attempts[0].start for trial in run.steps["search"].trials.values() if trial.attempts
    ]
    assert began[0] < run.steps["long"].start_time and run.steps["long"].spent > 20
    assert sum(start > run.steps["long"].end_time for start in began) > 10


def test_a_failed_step_stops_only_the_steps_that_wait_for_it():
    def metrics(desc, epoch):
        return bowl(desc, epoch / desc["params"].get("divisor", 1))

    bad = train("bad", 1, params={"divisor": 0})
    behind = train("behind", 1, after="bad"), train("further", 1, after=["good", "behind"])
    steps = bad, train("good", 20), *behind, train("last", 1, after="good")
    run = Simulation(pipeline(*steps), metrics).run(nodes=FOUR_GPUS)
    statuses = [step.status for step in run.steps.values()]
    assert statuses == ["error", "finished", "unstarted", "unstarted", "finished"]


@pytest.mark.parametrize("seed", range(5))
def test_workers_that_offer_the_same_gpus_never_share_one_and_starve_no_step(seed):
    rotated = [Offer("gpu", 1, ids, gpu_names=ids) for ids in (("a", "b"), ("b", "a"))]
    rotated[1] = dataclasses.replace(rotated[1], host="same gpu")
    steps = train("first", 1), train("pair", 1, gpus=2, after="first"), train("ones", 60)
    simulation = Simulation(pipeline(*steps))
    run = simulation.run(nodes=rotated, seed=seed)
    assert starts(simulation).index("pair") < 15
    attempts = [a for step in run.steps.values() for t in step.trials.values() for a in t.attempts]
    for one, other in itertools.combinations(attempts, 2):
        overlap = one.start < other.end and other.start < one.end
        assert not (overlap and set(one.devices) & set(other.devices))
