"""`track`, as the key of a real run and as a command."""

import signal
import sys

import pytest

from tests.harness import files_of

WORK = """
import os
import gates

def train(trial):
    for epoch in range((trial.restore() or 0) + 1, 6):
        # Each attempt has other scores, so a point that was sent too early would show.
        trial.report({"loss": epoch + os.getpid() / 1e8}, epoch=epoch)
        gates.hold(f"{trial.id}-{epoch}")
        trial.save_checkpoint(epoch)
"""
SEARCH = {
    "name": "search",
    "type": "search",
    "function": "work:train",
    "trials": 3,
    "objectives": {"loss": "min"},
    "space": {"params.x": {"uniform": [0, 1]}},
}
SECRET = "https://me:hunter2@127.0.0.1:1"


@pytest.fixture
def tracked(project, gates, door, name):
    project.write("work.py", WORK)
    project.pipeline(SEARCH, name=name, track={"mlflow": door.uri})
    return project


def steps_of(server, name, trial):
    run = dict(server.runs(name)).get(trial)
    return run and [step for step, _ in run.curves.get("loss", [])]


def test_a_run_that_is_killed_and_resumed_through_an_outage_arrives_once(
    tracked, gates, door, server, name
):
    tracked.env["MLFLOW_TRACKING_TOKEN"] = "hunter2"
    gates.hold("1-4")
    master = tracked.start_run(cpus=1)
    gates.reached(master, "1-4")
    master.until(lambda: steps_of(server, name, "search #1") == [1, 2], "the first points")
    assert server.by_name(name)["search #1"].status == "RUNNING"
    master.kill()
    tracked.assert_no_process_is_left()

    door.mode = "down"
    gates.release("1-4")
    gates.hold("2-4")
    master = tracked.start_run(cpus=1)
    gates.reached(master, "2-4")
    master.until_it_says("cannot be updated, and the run is unharmed")
    door.mode = "open"
    master.until_it_says("has caught up")
    assert steps_of(server, name, "search #1") == [1, 2, 3, 4, 5]
    gates.release("2-4")
    if "may lack" in master.ends():  # the machine is too busy to send the end in time
        tracked.cli("track", tracked.out)

    runs = server.by_name(name)
    assert sorted(runs) == ["run", "search #0", "search #1", "search #2"]
    assert {run.status for run in runs.values()} == {"FINISHED"}
    assert len(door.bodies("runs/create")) == 4
    for record in tracked.open()["search"].records:
        curve = [(row["epoch"], row["loss"]) for row in record.history]
        assert runs[f"search #{record.worker_id}"].curves["loss"] == curve
    door.requests.clear()
    assert "Added 0 run(s) and 0 point(s)" in tracked.cli("track", tracked.out)
    assert door.writes == []
    assert not any(b"hunter2" in content for content in files_of(tracked.out).values())


def test_a_hanging_server_holds_up_neither_ctrl_c_nor_the_end(tracked, gates, door, server, name):
    door.mode = "hanging"
    tracked.env["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "100000"
    gates.hold("0-1")
    master = tracked.start_run(cpus=1)
    master.until(lambda: door.turned_away, "a request")
    master.signal(signal.SIGINT)
    assert "`dasktrain track " in master.ends(130)
    gates.release("0-1")
    assert "`dasktrain track " in tracked.run()
    tracked.assert_no_process_is_left()
    door.mode = "down"
    assert "cannot be updated" in tracked.cli("track", tracked.out, status=1)
    door.mode = "open"
    assert "Added 4 run(s) and 18 point(s)" in tracked.cli("track", tracked.out)


def test_set_starts_the_tracking_of_a_live_run(tracked, gates, door, server, name):
    tracked.pipeline(SEARCH, name=name)
    gates.hold("1-1")
    master = tracked.start_run(cpus=1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    gates.reached(master, "1-1")
    assert "has no `track`" in tracked.cli("track", tracked.out, status=2)
    for command in (("set", f"track.mlflow={SECRET}"), ("track", "--mlflow", SECRET)):
        said = tracked.cli(command[0], tracked.out, *command[1:], status=2)
        assert "MLFLOW_TRACKING_PASSWORD" in said
        assert "hunter2" not in said
    tracked.cli("set", tracked.out, f"track.mlflow={door.uri}", "name=renamed")
    master.until(lambda: steps_of(server, name, "search #0") == [1, 2, 3, 4, 5], "the first trial")
    gates.release("1-1")
    imported = {line.split()[-1] for line in master.ends().splitlines() if "import time:" in line}
    assert "dasktrain.master.serving" in imported
    assert not {"mlflow", "torch", "dasktrain.views.tracking"} & imported
    assert not any(b"hunter2" in content for content in files_of(tracked.out).values())


def test_a_missing_extra_is_refused_before_the_run_but_not_under_smoke(tracked, door):
    code = "import sys; sys.modules['mlflow'] = None; from dasktrain.cli.main import main; main()"
    run = [sys.executable, "-P", "-c", code, "run", tracked.file, "--cpus", 1]
    assert "pip install 'dasktrain[mlflow]'" in tracked.spawn([*run, "--out", tracked.out]).ends(2)
    assert not tracked.out.exists()
    assert "MLflow" not in tracked.spawn([*run, "--smoke"]).ends()
    assert door.requests == []
