import shutil
import signal

import pytest

from dasktrain.core.state import events
from tests.harness import result_of
from tests.steps import open_gates, search, train


def assert_no_finished_trial_ran_again(project, steps):
    for step in steps:
        ended = set()
        for event in project.events(step):
            if isinstance(event, events.AttemptStarted):
                assert event.number not in ended
            elif isinstance(event, events.TrialEnded):
                ended.add(event.number)


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_run_killed_in_every_step_ends_as_one_never_killed(fixed, undisturbed, cpus):
    points = [
        ("search", events.CheckpointSaved, 2),
        ("search", events.TrialEnded, 3),
        ("train", events.CheckpointSaved, 2),
        ("train", events.TrialEnded, 2),
        ("test", events.AttemptStarted, 1),
        ("test", events.TrialEnded, 1),
    ]
    for step, kind, count in points:
        run = fixed.start_run(cpus=cpus, env={"FIXED_PAUSE": "0.15"})
        run.until(lambda: len(fixed.events(step, kind)) >= count, f"{kind} in {step}")  # noqa: B023
        run.kill()
        fixed.assert_no_process_is_left()
        assert fixed.open()[step].status == "stopped"
    fixed.cli("resume", fixed.out / "output" / "train" / ".reports", cwd="/")
    assert result_of(fixed.out) == result_of(undisturbed)
    assert_no_finished_trial_ran_again(fixed, ("search", "train", "test"))
    records = [record for step in fixed.open().values() for record in step.records]
    assert {record.status for record in records} == {"finished"}
    assert "from step" in "".join((record.folder / "log.txt").read_text() for record in records)
    fixed.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("how", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9), ("stop", 143)],
)
def test_however_a_run_is_ended_nothing_outlives_it_and_it_resumes(functions, how, status):
    functions.pipeline(
        train("misbehaves", units=[
            {"name": "stubborn", "params": {"x": "hangs"}},
            {"name": "counts", "function": "trials:counting", "params": {"gated": True}},
        ])
    )  # fmt: skip
    open_gates(functions, "go-1", "go-2")
    run = functions.start_run()
    run.until(lambda: all((functions.gates / name).exists() for name in ("at-1-3", "children")))
    if how == "stop":
        assert "Stopped" in functions.cli("stop", functions.out)
    else:
        run.signal(how)
    assert "Traceback" not in run.ends(status)
    functions.assert_no_process_is_left()
    assert [record.status for record in functions.open()["fit"].records] == ["stopped"] * 2

    open_gates(functions, "go-3", "go-4", "stop hanging")
    functions.run("--set", "steps.fit.retries=0")
    record = functions.open()["fit"].records[1]
    assert (record.status, record.attempts) == ("finished", 2)
    assert [row["epoch"] for row in record.history] == [1, 2, 3, 4]
    assert record.load_model().read_text().split() == ["1", "2", "3", "4"]


def test_a_reproducible_tpe_and_asha_search_is_the_same_on_any_slots_despite_kills(functions):
    sampler = {"type": "tpe", "startup_trials": 3}
    functions.pipeline(
        search("counting", trials=16, sampler=sampler, pruner="asha", reproducible=4, keep=2)
    )
    results = []
    for cpus, kill_after in ((1, ()), (2, (5,)), (4, (2, 9))):
        for count in kill_after:
            run = functions.start_run(cpus=cpus, env={"JITTER": "0.1"})
            run.until(lambda: len(functions.events("search", events.TrialEnded)) >= count)  # noqa: B023
            run.kill()
        functions.run(cpus=cpus, env={"JITTER": "0.02"})
        trials = [(r.hps, r.status, r.history) for r in functions.open()["search"].records]
        results.append((result_of(functions.out), trials))
        assert_no_finished_trial_ran_again(functions, ["search"])
        shutil.rmtree(functions.out)
    assert {status for _, status, _ in results[0][1]} == {"finished", "pruned"}
    assert results[0] == results[1] == results[2]
