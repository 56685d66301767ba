"""The sender and a real MLflow server, on runs that are written event by event."""

import json
import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dasktrain.core.state import events
from dasktrain.store.journal import JournalReader, JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.views.tracking.sender import NotSent, Sender
from tests.story import Story


def append(path, kind, event):
    path.parent.mkdir(parents=True, exist_ok=True)
    reader = JournalReader(path, kind)
    reader.read()
    writer = JournalWriter(path, kind, reader.offset)
    writer.append(event)
    writer.close()


class WrittenStory(Story):
    def __init__(self, root, name):
        super().__init__(root, name=name)
        for event in (self.run.inputs.stored, self.run.master):
            append(self.folder.reports, "run", event)
        step = self.run.steps["search"]
        apply = step.apply

        def write_and_apply(event):
            append(self.folder.step_reports("search"), "step", event)
            apply(event)

        step.apply = write_and_apply
        self.open()

    def train(self, trial, *losses, status="finished"):
        self.start(trial)
        for epoch, loss in enumerate(losses, 1):
            self.report(trial, epoch, loss=loss)
        self.end(trial, status, **({"loss": losses[-1]} if status != "error" else {}))
        return trial


@pytest.fixture
def story(tmp_path, name):
    return WrittenStory(tmp_path / "run", name)


def send(folder, door):
    sender = Sender(folder, door.uri)
    sender.finish()
    return sender


def test_each_trial_is_a_child_with_its_hps_curves_and_status(story, door, server, name):
    story.train(story.propose(x=0.5), 3, math.nan, 1)
    story.train(story.propose(x=0.6), 4, status="pruned")
    story.train(story.propose(x=0.7), 5, status="error")
    story.close()
    send(story.folder, door)
    runs = server.by_name(name)
    parent = runs.pop("run")
    assert {run.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.id}
    assert {
        key: (run.params, run.status, run.tags["dasktrain.status"], run.tags["dasktrain.kept"])
        for key, run in runs.items()
    } == {
        "search #0": ({"params.x": "0.5"}, "FINISHED", "finished", "true"),
        "search #1": ({"params.x": "0.6"}, "KILLED", "pruned", "false"),
        "search #2": ({"params.x": "0.7"}, "FAILED", "error", "false"),
    }
    assert runs["search #0"].curves == {
        "loss": [(1, 3), (2, "NaN"), (3, 1)],
        "final/loss": [(3, 1)],
    }
    door.requests.clear()
    send(story.folder, door)
    assert door.writes == []


def test_a_trial_that_has_other_hps_in_a_restored_folder_is_sent_anew(story, door, server, name):
    story.start(story.propose(x=0.5))
    send(story.folder, door)
    shutil.rmtree(story.folder.output)
    story.folder.reports.write_bytes(b"")
    restored = WrittenStory(story.folder.root, name)
    restored.train(restored.propose(x=0.9), 7)
    send(restored.folder, door)
    assert server.by_name(name)["search #0"].params == {"params.x": "0.9"}


def test_without_permission_to_delete_a_run_is_tagged_as_superseded(story, door, server, name):
    door.forbidden.add("runs/delete")
    trial = story.train(story.propose(x=0.5), 3, 2)
    send(story.folder, door)
    story.step.apply(events.TrialReset(number=trial.number, message="again"))
    story.train(trial, 5, 4)
    story.train(story.propose(x=0.6), 1)
    send(story.folder, door)
    runs = server.by_name(name)
    assert {key: (run.curves.get("loss"), run.tags.get("dasktrain.superseded")) for key, run in runs.items()} == {
        "run": (None, None),
        "search #0 (superseded)": ([(1, 3), (2, 2)], "true"),
        "search #0": ([(1, 5), (2, 4)], None),
        "search #1": ([(1, 1)], None),
    }  # fmt: skip
    door.requests.clear()
    send(story.folder, door)
    assert door.writes == []


def test_a_deleted_experiment_is_named_with_the_ways_on(story, door, server, name):
    server.post("experiments/delete", **server.post("experiments/create", name=name))
    with pytest.raises(NotSent, match="is deleted; restore it, or name another"):
        send(story.folder, door)


def test_odd_names_and_large_trials_arrive_in_batches_within_the_limits(story, door, server, name):
    hps = {f"p{number}": number for number in range(130)} | {"a(b)": None, "list": [1, "é"]}
    trial = story.start(story.propose(**hps, **{f"long{n}": "é" * 4000 for n in range(99)}))
    odd = ["acc@1", "acc#1", "acc_1", "/a", "a//b", "../a", ".", "", "é" * 300, "é" * 301, "\udc80"]
    story.report(trial, 1, **{each: value for value, each in enumerate(odd)}, inf=math.inf)
    for epoch in range(2, 60):
        story.report(trial, epoch, **{f"m{number}": epoch for number in range(20)})
    story.end(trial, loss=1)
    send(story.folder, door)
    run = server.by_name(name)["search #0"]
    assert len(run.params) == 231
    assert run.params["params.list"] == '[1, "é"]'
    assert run.params["params.long0"].endswith("é...")
    firsts = sorted(curve[0][1] for curve in run.curves.values() if curve[0][0] == 1)
    assert firsts[:-1] == list(range(len(odd)))
    assert firsts[-1] > 1e308
    assert run.curves["m19"] == [(epoch, epoch) for epoch in range(2, 60)]
    for body in door.bodies("runs/log-batch"):
        metrics, params, tags = (json.loads(body).get(k, []) for k in ("metrics", "params", "tags"))
        assert len(body) <= 10**6
        assert len(metrics + params + tags) <= 1000
        assert max(len(params), len(tags)) <= 100
        assert all(len(each["key"].encode()) <= 250 for each in metrics + params + tags)
        assert all(len(each["value"].encode()) <= 5000 for each in params + tags)


def test_nothing_is_doubled_when_the_answer_to_every_write_is_lost(story, door, server, name):
    story.train(story.propose(x=0.5), 3, 2)
    door.loses_answer = lambda path, body: path in door.writes
    for _ in range(6):  # the experiment, the parent and its status, the child, its hps, its points
        with pytest.raises(NotSent):
            send(story.folder, door)
    door.loses_answer = lambda path, body: False
    send(story.folder, door)
    assert len(door.bodies("runs/create")) == 2
    assert sum(b'"metrics"' in body for body in door.bodies("runs/log-batch")) == 1
    run = server.by_name(name)["search #0"]
    assert (run.status, run.curves["loss"]) == ("FINISHED", [(1, 3), (2, 2)])


def test_requests_that_are_served_late_double_nothing(story, door, server, name):
    story.train(story.propose(x=0.5), 3, 2)
    send(story.folder, door)
    before = server.by_name(name)
    for path in ("runs/create", "runs/log-batch"):
        for body in door.bodies(path):
            server.post(path, **json.loads(body))
    assert len(server.runs(name)) == 4
    send(story.folder, door)
    after = server.by_name(name)
    assert after["search #0"].curves == before["search #0"].curves
    assert after["search #0"].tags["mlflow.parentRunId"] == after["run"].id


def test_two_senders_take_turns(story, door, server, name):
    senders = [Sender(story.folder, door.uri) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for x in (0.1, 0.2, 0.3):
            story.train(story.propose(x=x), 3, 2)
            list(pool.map(Sender.send, senders))
    assert len(door.bodies("runs/create")) == len(server.by_name(name)) == 4
    assert sum(sender.added.points for sender in senders) == 9


def test_a_retry_with_other_scores_replaces_its_run(story, door, server, name):
    trial = story.train(story.propose(x=0.5), 9, 9, status="error")
    story.close()
    sender = send(story.folder, door)
    assert server.by_name(name)["search #0"].curves == {"loss": [(1, 9), (2, 9)]}
    story.step.apply(events.StepOpened(time=story.time, revision=1, again=[0]))
    story.train(trial, 3, 2, 1)
    sender.send()
    assert server.by_name(name)["search #0"].curves["loss"] == [(1, 3), (2, 2), (3, 1)]


def test_trials_that_are_set_aside_or_redone_stay_and_say_so(story, door, server, name):
    story.train(story.propose(x=0.5), 3)
    sender = send(story.folder, door)
    first = server.by_name(name)["search #0"].id
    for aside, shown in (([0], "search #0 (set aside)"), ([], "search #0")):
        story.step.apply(events.StepOpened(time=story.time, revision=1, set_aside=aside))
        sender.send()
        assert server.by_name(name)[shown].id == first
    story.step.apply(events.StepOpened(time=story.time, revision=2, afresh=True))
    story.train(story.propose(x=0.6), 4)
    sender.send()
    runs = server.by_name(name)
    assert runs["search #0 (set aside)"].id == first
    assert runs["search #0"].curves["loss"] == [(1, 4)]


def test_a_copy_is_the_same_run_until_a_master_continues_it(story, door, server, name, tmp_path):
    story.train(story.propose(x=0.5), 3)
    copy = RunFolder(shutil.copytree(story.folder.root, tmp_path / "copy"))
    story.train(story.propose(x=0.6), 4)
    send(story.folder, door)
    before = server.by_name(name)
    assert send(copy, door).is_outdated
    assert server.by_name(name) == before
    append(copy.reports, "run", events.MasterStarted(time=story.time, host="b", home=1, options={}))
    send(copy, door)
    names = sorted(each for each, _ in server.runs(name))
    assert names == ["copy", "run", "search #0", "search #0", "search #1"]


def test_a_token_reaches_the_server_and_no_message(story, door, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2")
    send(story.folder, door)
    assert {header for _, _, header in door.requests} == {"Bearer hunter2"}
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2\n")  # as read from a file
    with pytest.raises(NotSent, match=r"Bearer \*\*\*") as caught:
        send(story.folder, door)
    assert "hunter2" not in str(caught.value)


def test_importing_the_client_switches_its_telemetry_off(project):
    names = ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    code = f"import os, dasktrain.views.tracking.sender; print(*map(os.getenv, {names}))"
    said = project.spawn([sys.executable, "-c", code], env=dict.fromkeys(names)).ends()
    assert said.split()[-2:] == ["true", "true"]


def test_a_folder_that_is_restored_in_place_and_continued_is_sent(story, door, server, name):
    journal = story.folder.step_reports("search")
    story.start(story.propose(x=0.5))
    backup = journal.read_bytes()
    story.train(story.step.trials[0], 3, 2, 1)
    send(story.folder, door)
    journal.write_bytes(backup)
    master = events.MasterStarted(time=story.time, host="head", home=0, options={})
    append(story.folder.reports, "run", master)
    story.end(story.step.trials[0], loss=7)
    send(story.folder, door)
    assert server.by_name(name)["search #0"].curves == {"final/loss": [(0, 7)]}
