"""What a tracker is to show, after each event of simulated runs."""

import pytest

from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.views.tracking.entries import changed_entries
from tests.core.simulation import Crash, Simulation, pipeline, search
from tests.story import Story


def entries(run, is_alive=True):
    return {entry.key: entry for entry in changed_entries(run, {}, is_alive=is_alive)}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"pruner": "asha"},
        {"pruner": {"type": "asha", "pause": True}},
        {"folds": 2, "pruner": "asha"},
    ],
    ids=["plain", "pruned", "paused", "folds"],
)
def test_no_crash_takes_a_point_back(keys):
    simulation = Simulation(pipeline(search(**keys)))
    for seed in range(3):
        with pytest.raises(Crash):
            simulation.run(slots=2, seed=seed, crash_after=17 + seed)
    simulation.run(slots=2)
    run, sent, early = RunState.beginning(simulation.log[0][1]), {}, 0
    for step, event in simulation.log[1:]:
        (run if step is None else run.steps[step]).apply(event)
        for key, entry in entries(run).items():
            before = sent.get(key, [])
            assert entry.points[: len(before)] == before, event
            sent[key] = entry.points
            early += bool(entry.points) and not entry.has_all_points
    assert early
    for trial in run.steps["search"].trials.values():
        curve = [(p.step, p.value) for p in sent[f"search/{trial.number}/1"] if p.metric == "loss"]
        assert curve == [(row["epoch"], row["loss"]) for row in trial.history]
    assert len(sent) == 8


@pytest.fixture
def story(tmp_path):
    story = Story(tmp_path)
    story.open()
    return story


def test_a_failed_trial_keeps_back_what_a_retry_would_repeat_until_its_step_has_finished(story):
    trial = story.start(story.propose(x=0.5))
    for epoch in (1, 2):
        story.report(trial, epoch, loss=epoch)
    story.checkpoint(trial)
    story.report(trial, 3, loss=3)
    story.end(trial, "error", "Traceback:\n  train()\nMemoryError: too deep\n")
    (entry,) = entries(story.run).values()
    assert [point.step for point in entry.points] == [1]
    assert (entry.status, entry.tags["message"]) == ("error", "MemoryError: too deep")
    story.close()
    (entry,) = entries(story.run).values()
    assert [point.step for point in entry.points] == [1, 2, 3]


def test_a_trial_that_retrains_for_its_weights_shows_its_result(story):
    trial = story.start(story.propose(x=0.5))
    story.report(trial, 1, loss=1)
    story.end(trial, loss=1)
    before = entries(story.run)
    story.step.apply(events.TrialReset(number=0, message="its weights are needed"))
    story.report(story.start(trial), 1, loss=2)
    assert entries(story.run) == before


def test_only_a_master_makes_a_trial_run_and_one_that_has_not_begun_is_left_out(story):
    story.start(story.propose(x=0.5))
    story.propose(x=0.6)
    for is_alive, status in ((True, "running"), (False, "stopped")):
        assert [entry.status for entry in entries(story.run, is_alive).values()] == [status]


def test_an_entry_is_left_out_until_it_changes(story):
    trial, seen = story.start(story.propose(x=0.5)), {}
    counts = [len(list(changed_entries(story.run, seen, is_alive=True))) for _ in range(2)]
    assert counts == [1, 0]
    story.report(trial, 1, loss=1)
    assert list(changed_entries(story.run, seen, is_alive=True))
    assert list(changed_entries(story.run, seen, is_alive=False))


def test_a_reused_trial_has_its_curve_and_says_where_it_is_from(story):
    result = {
        "status": "finished",
        "performance": {"loss": 2},
        "history": [{"epoch": 1, "loss": 2}],
    }
    nothing = dict.fromkeys(("pruned_by", "weights", "delivery"))
    rest = {"trained": 1, "curve": {}, "weights_dropped": False, "snapshot": "", "fingerprint": ""}
    story.tell(
        events.TrialReused, story.propose(x=0.5), run="../other", **result, **nothing, **rest
    )
    (entry,) = entries(story.run).values()
    assert entry.points == [("loss", 1, 2), ("final/loss", 1, 2)]
    assert (entry.tags["reused_from"], entry.start_time) == ("../other", story.time)
