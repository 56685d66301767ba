import contextlib
import random

import pytest

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.store.journal import JournalReader, JournalWriter
from tests.core.simulation import Crash, Simulation, outcome, pipeline, search

LATER = (
    {"name": "train", "type": "train", "repeats": 2},
    {"name": "test", "type": "evaluate", "function": "m:g"},
)
TPE = {"type": "tpe", "startup_trials": 3}


def assert_no_finished_trial_ran_again(simulation):
    ended = set()
    for step, event in simulation.log:
        if isinstance(event, events.AttemptStarted):
            assert (step, event.number) not in ended
        elif isinstance(event, events.TrialEnded):
            ended.add((step, event.number))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"sampler": "grid", "space": {"params.x": {"choice": [0.9, 0.1, 0.4]}}, "trials": None},
        {"pruner": "asha"},
        {"sampler": TPE, "pruner": {"type": "asha", "reduction_factor": 2}},
        {"target": 0.3, "trials": 30},
    ],
    ids=["random", "grid", "asha", "tpe and asha", "target"],
)
def test_a_crash_after_any_event_changes_nothing(keys):
    data = pipeline(search(keep=2, **keys), *LATER)
    whole = Simulation(data)
    expected = outcome(whole.run())
    assert expected["test"][0] == "finished"
    if "pruner" in keys:
        assert any(trial[1] == "pruned" for trial in expected["search"][2])
    for count in range(1, len(whole.log)):
        crashed = Simulation(data)
        with pytest.raises(Crash):
            crashed.run(crash_after=count)
        assert outcome(crashed.run()) == expected, f"after event {count}"
        assert_no_finished_trial_ran_again(crashed)


@pytest.mark.parametrize("seed", range(3))
def test_reports_cut_at_any_byte_of_their_last_events_resume_to_the_same_result(tmp_path, seed):
    data = pipeline(search(keep=2, trials=4, pruner="asha"), LATER[0], seed=seed)
    whole = Simulation(data)
    expected = outcome(whole.run())
    log = whole.log[: random.Random(seed).randrange(10, len(whole.log))]
    step = log[-1][0]
    earlier = [entry for entry in log if entry[0] != step]
    path, ends = tmp_path / ".reports", []
    writer = JournalWriter(path, "step", 0)
    for _, event in log[len(earlier) :]:
        writer.append(event)
        ends.append(path.stat().st_size)
    content, kept_counts = path.read_bytes(), set()
    for size in range([0, *ends][max(0, len(ends) - 3)], len(content) + 1):
        path.write_bytes(content[:size])
        resumed = Simulation(data)
        resumed.log = earlier + [(step, event) for event in JournalReader(path, "step").read()]
        assert resumed.log == log[: len(earlier) + sum(end <= size for end in ends)]
        assert outcome(resumed.run()) == expected
        kept_counts.add(sum(end <= size for end in ends))
    assert len(kept_counts) > 1


@pytest.mark.parametrize("extra", [{}, {"target": 0.29}], ids=["to the end", "to a target"])
def test_a_reproducible_search_is_the_same_on_any_slots_with_any_timing_and_kills(extra):
    data = pipeline(
        search(trials=20, sampler=TPE, pruner="asha", reproducible=4, keep=2, retries=99, **extra),
        LATER[0] | {"retries": 99},
    )
    expected = outcome(Simulation(data).run())
    assert (len(expected["search"][2]) < 20) == bool(extra)
    for slots in (2, 4, 9):
        for seed in range(3):
            simulation = Simulation(data)
            for attempt in range(4):
                with contextlib.suppress(Crash):
                    simulation.run(slots, seed + attempt, crash_after=23 + 7 * seed, faults=0.05)
            assert outcome(simulation.run(slots, seed, faults=0.05)) == expected
            assert most_at_once(simulation, "search") <= 4


def test_without_reproducible_timing_does_change_a_tpe_search():
    data = pipeline(search(trials=20, sampler=TPE, pruner="asha"))
    assert outcome(Simulation(data).run(1)) != outcome(Simulation(data).run(4))


def test_a_random_search_is_the_same_on_any_number_of_slots():
    data = pipeline(*(step | {"retries": 99} for step in (search(keep=3), *LATER)))
    assert outcome(Simulation(data).run(1)) == outcome(Simulation(data).run(5, faults=0.1))


def most_at_once(simulation, step):
    most, replay = 0, RunState.beginning(simulation.log[0][1])
    for name, event in simulation.log[1:]:
        replay.steps[name].apply(event)
        most = max(most, len(replay.steps[step].running))
    return most


def test_concurrency_bounds_the_running_trials():
    simulation = Simulation(pipeline(search(trials=12, concurrency=3)))
    simulation.run(slots=8)
    assert most_at_once(simulation, "search") == 3
