"""The events, as TensorBoard's own readers see them."""

import json
import math
import shutil
import signal
import sys
import urllib.parse
import urllib.request

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

import dasktrain
from dasktrain.core.state import events
from dasktrain.views.tensorboard import TensorBoard
from tests.harness import files_of
from tests.story import SEARCH, Story


def points(folder, tag):
    """All that the files hold, with none of the purging by which a reader hides doubled points."""
    return [
        (event.step, value.simple_value)
        for path in sorted(folder.glob("*tfevents*"))
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
        if value.tag == tag
    ]


def hparams(folder):
    reader = event_accumulator.EventAccumulator(str(folder)).Reload()
    content = reader.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in values.items()}


class Watched(Story):
    def __init__(self, root):
        super().__init__(root)
        self.open()
        self.visual = self.folder.visual("search")
        self.new_master()

    def new_master(self):
        self.board = TensorBoard(self.folder, self.run)

    def refresh(self):
        self.board.write(self.board.render(["search"]))


@pytest.fixture
def story(tmp_path):
    return Watched(tmp_path)


def test_values_of_every_kind_are_read_back(story):
    hps = {"x": 0.5, "n": 3, "on": True, "none": None, "list": [1, 2], "é": "<b>" * 100}
    trial = story.start(story.propose(**hps))
    story.report(trial, 300, **{"nan": math.nan, "huge": -1e300, "é" * 100: 0.25})
    story.end(trial, loss=2.0)
    story.end(story.start(story.propose(x=1)), loss=4.0)
    story.refresh()

    expected = hps | {"none": "null", "list": "[1, 2]"}
    assert hparams(story.visual / "0") == {f"params.{k}": v for k, v in expected.items()}
    reader = event_accumulator.EventAccumulator(str(story.visual / "0")).Reload()
    last = {tag: reader.Scalars(tag)[-1] for tag in reader.Tags()["scalars"]}
    assert math.isnan(last.pop("nan").value)
    assert {tag: (point.step, point.value) for tag, point in last.items()} == {
        "huge": (300, -math.inf),
        "é" * 100: (300, 0.25),
        "final/loss": (300, 2),
    }
    assert points(story.visual / "1", "final/loss") == [(0, 4)]


def test_a_live_reader_follows_a_trial_through_a_rewind(story):
    trial = story.start(story.propose(x=0))
    story.refresh()
    reader = plugin_event_accumulator.EventAccumulator(str(story.visual / "0"))

    def seen():
        story.refresh()
        live = [(e.step, e.tensor_proto.float_val[0]) for e in reader.Reload().Tensors("loss")]
        assert live == points(story.visual / "0", "loss")
        return live

    story.report(trial, 1, loss=8.0)
    story.checkpoint(trial)
    assert seen() == [(1, 8)]
    story.report(trial, 2, loss=7.0)
    story.report(trial, 3, loss=6.0)
    assert seen() == [(1, 8), (2, 7), (3, 6)]
    assert len(files_of(story.visual)) == 1
    story.lose(trial)
    story.start(trial)
    story.report(trial, 2, loss=5.0)
    assert seen() == [(1, 8), (2, 5)]
    story.report(trial, 3, loss=4.0)
    assert seen() == [(1, 8), (2, 5), (3, 4)]


def test_an_epoch_that_is_reported_in_parts_is_written_once(story):
    trial = story.start(story.propose(x=0))
    for epoch in (1, 2, 3, 4):
        for metrics in ({"loss": 9.0}, {"loss": 1.0 * epoch}, {"val": 0.5}):
            story.report(trial, epoch, **metrics)
            story.refresh()
    story.end(trial, loss=4.0)
    story.refresh()
    assert points(story.visual / "0", "loss") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert len(points(story.visual / "0", "val")) == 4
    assert len(files_of(story.visual)) == 2


def test_a_trial_that_runs_again_has_only_its_new_result(story):
    trial = story.start(story.propose(x=0))
    story.end(trial, loss=1.0)
    story.refresh()
    story.step.apply(events.WeightsDropped(number=0))
    story.refresh()
    assert points(story.visual / "0", "final/loss") == [(0, 1)]
    story.step.apply(events.TrialReset(number=0, message="its weights are needed"))
    story.end(story.start(trial), loss=2.0)
    story.refresh()
    assert points(story.visual / "0", "final/loss") == [(0, 2)]


def test_the_next_master_writes_only_what_is_torn_or_missing(story):
    for number in range(3):
        trial = story.start(story.propose(x=0))
        story.report(trial, 1, loss=1.0 * number)
        story.end(trial, loss=1.0)
    story.refresh()
    whole = files_of(story.visual / "0")
    (torn,) = (story.visual / "1").iterdir()
    torn.write_bytes(torn.read_bytes()[:-5])
    shutil.rmtree(story.visual / "2")

    story.new_master()
    story.board.deadline = 0
    story.refresh()
    assert not (story.visual / "2").exists()
    story.new_master()
    story.refresh()
    assert files_of(story.visual / "0") == whole and torn.read_bytes() == b""
    for number in range(3):
        assert points(story.visual / str(number), "loss") == [(1, number)]


def test_deleting_the_events_of_a_running_trial_does_no_harm(story):
    trial = story.start(story.propose(x=0))
    story.report(trial, 1, loss=1.0)
    story.refresh()
    shutil.rmtree(story.visual)
    story.report(trial, 2, loss=2.0)
    story.refresh()
    story.end(trial, loss=2.0)
    story.refresh()
    story.new_master()
    story.refresh()
    assert points(story.visual / "0", "loss") == [(1, 1), (2, 2)]


def test_the_trainers_metrics_learning_rate_and_hps_are_there(undisturbed):
    step = next(iter(dasktrain.open_run(undisturbed).values()))
    assert step.records
    for record in step.records:
        folder = undisturbed / "visual" / step.name / str(record.worker_id)
        assert hparams(folder) == record.hps
        for tag in ("lr", "val_loss"):
            expected = [(row["epoch"], pytest.approx(row[tag])) for row in record.history]
            assert points(folder, tag) == expected != []


WORK = """
    import pathlib, threading

    def train(trial):
        resumed = pathlib.Path("resumed").exists()
        for epoch in range((trial.restore() or 0) + 1, 6):
            metrics = {"loss": 10 * resumed + epoch, "lr": trial.params["x"]}
            trial.report(metrics, checkpoint=epoch if epoch <= 2 else None)
            if trial.id == 1 and epoch == 4 and not resumed:
                threading.Event().wait()
"""
GRID = SEARCH | {"trials": 2, "sampler": "grid", "space": {"params.x": {"choice": [0.5, 0.25]}}}


def start_and_hang(project):
    project.write("work.py", WORK)
    project.pipeline(GRID)
    master, visual = project.start_run(cpus=1), project.out / "visual" / "search"
    master.until(lambda: len(points(visual / "1", "loss")) == 4, "the events of a running trial")
    return master, visual


def test_tensorboard_itself_shows_no_doubled_points_after_a_kill_and_resume(project):
    master, visual = start_and_hang(project)
    options = ("--host", "127.0.0.1", "--port", 0, "--reload_interval", 1)
    server = project.spawn([sys.executable, "-m", "tensorboard.main", "--logdir", visual, *options])
    server.until_it_says("Press CTRL+C")
    address = next(word for word in server.output.split() if word.startswith("http://127.0.0.1"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path):
        with opener.open(f"{address}data/plugin/{path}") as answer:
            return json.load(answer)

    def served():
        known = "loss" in ask("scalars/tags").get("1", ())
        return known and [tuple(point[1:]) for point in ask("scalars/scalars?run=1&tag=loss")]

    server.until(lambda: served() == [(1, 1), (2, 2), (3, 3), (4, 4)], "the first attempt")
    finished = files_of(visual / "0")
    master.kill()
    project.write("resumed", "")
    project.cli("resume", project.out)

    expected = [(1, 1), (2, 2), (3, 13), (4, 14), (5, 15)]
    assert points(visual / "1", "loss") == expected
    assert points(visual / "1", "lr") == [(epoch, 0.25) for epoch in range(1, 6)]
    assert files_of(visual / "0") == finished
    server.until(lambda: served() == expected, "the second attempt")

    def results():
        query = urllib.parse.quote(json.dumps({"allowedStatuses": [0, 1, 2, 3], "sliceSize": 9}))
        return {
            group["hparams"]["params.x"]: metric["value"]
            for group in ask(f"hparams/session_groups?request={query}")["sessionGroups"]
            for metric in group["metricValues"]
            if metric["name"]["tag"] == "final/loss"
        }

    server.until(lambda: results() == {0.5: 5, 0.25: 15}, "the hyper-parameters")


def test_an_interrupted_run_leaves_a_report_and_an_update_only_the_wanted_events(project):
    master, visual = start_and_hang(project)
    master.signal(signal.SIGTERM)
    master.ends(143)
    assert '"status":"stopped"' in (project.out / "report.html").read_text()

    project.pipeline(GRID | {"trials": 1, "space": {"params.x": {"choice": [2.0]}}})
    project.run("--update")
    assert [path.name for path in visual.iterdir()] == ["2"]
    assert hparams(visual / "2") == {"params.x": 2}
    assert points(visual / "2", "lr") == [(epoch, 2) for epoch in range(1, 6)]
