"""What goes into a report, and how the file is written."""

import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from dasktrain.results.report.contents import contents
from dasktrain.results.report.curves import POINTS_OF_A_CURVE
from dasktrain.results.report.page import fill_template
from dasktrain.results.report.values import WHOLE_MESSAGES
from tests.harness import ROOT
from tests.story import SEARCH, Story, large_search


def trials_of(story, step=0):
    return rows_in(contents(story.describer()), step)


def rows_in(found, step=0):
    batch = found["steps"][step]["trials"]
    return [dict(zip(batch["fields"], row, strict=True)) for row in batch["rows"]] if batch else []


def test_an_update_has_only_the_trials_that_have_changed(tmp_path):
    story = large_search(tmp_path, 9)
    story.open()
    running = story.start(story.propose(lr=0.1, depth=1, optimizer="adam"))
    alive = dataclasses.replace(story.describer(), alive=True)
    whole = contents(alive)
    assert len(rows_in(whole)) == 10
    (unchanged,) = contents(alive, whole["cursor"])["steps"]
    assert not (unchanged["trials"] or unchanged["about"] or unchanged["isWhole"])

    story.report(running, 1, loss=5)
    update = contents(alive, whole["cursor"])
    assert [(row["number"], row["epoch"]) for row in rows_in(update)] == [(9, 1)]
    assert not (update["steps"][0]["about"] or update["steps"][0]["isWhole"])
    killed = contents(story.describer(), update["cursor"], wanted=[("search", 2), ("gone", 1)])
    assert [(row["number"], row["status"]) for row in rows_in(killed)] == [
        (2, "pruned"),
        (9, "stopped"),
    ]
    of_another_run = update["cursor"]._replace(run="other")
    assert len(rows_in(contents(alive, of_another_run))) == 10


def test_long_histories_are_thinned_and_the_best_are_those_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("dasktrain.results.report.curves.POINTS_OF_A_STEP", 2000)
    story = Story(tmp_path)
    story.open()
    for loss in range(30, 0, -1):
        trial = story.start(story.propose(x=0))
        for epoch in range(1, 501):
            story.report(trial, epoch, loss=1 / epoch, **({"rare": 7} if epoch == 1 else {}))
        story.end(trial, loss=loss)

    curves = {trial["number"]: trial["curves"] for trial in trials_of(story) if trial["curves"]}
    loss, rare = curves[29]
    assert (len(loss.places), loss.places[-1], loss.values[-1]) == (POINTS_OF_A_CURVE, 500, 0.002)
    assert (rare.places, rare.values) == ([1], [7])
    assert list(curves) == list(range(29, 21, -1))


def test_very_many_different_tracebacks_keep_their_ends(tmp_path):
    story = Story(tmp_path)
    story.open()
    for number in range(WHOLE_MESSAGES + 1):
        story.end(story.start(story.propose(x=0)), "error", f"{'frame ' * 500}\nError: {number}")
    *whole, cut = (message.text for message in contents(story.describer())["messages"])
    assert whole == [trial.message for trial in story.step.trials.values()][:-1]
    assert len(cut) < 400 and "cut short" in cut and cut.endswith(f"Error: {WHOLE_MESSAGES}")


def test_repeats_are_grouped_by_parent_and_unit(tmp_path):
    units = [{"name": "a"}, {"name": "b"}]
    again = {"name": "again", "type": "train", "repeats": 2, "units": units}
    story = Story(tmp_path, SEARCH | {"keep": 2}, again)
    story.open()
    for x in (0, 1):
        story.end(story.start(story.propose(x=x)), loss=x)
    story.close()
    story.open("again")
    assert [trial["setting"] for trial in trials_of(story, 0)] == [None, None]
    settings = [trial["setting"] for trial in trials_of(story, 1)]
    assert list(map(settings.index, settings)) == [0, 0, 2, 2, 4, 4, 6, 6]


def test_writers_at_the_same_time_leave_one_whole_file(tmp_path):
    story = Story(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: story.write_report(), range(8)))
    assert paths == set(tmp_path.iterdir()) == {tmp_path / "report.html"}
    assert paths.pop().read_bytes().endswith(b"</html>\n")


def test_the_events_and_a_report_without_importances_import_nothing_heavy(tmp_path):
    script = """if True:
        import pathlib, sys
        from dasktrain.views.tensorboard import TensorBoard
        from tests.story import large_search
        story = large_search(pathlib.Path(sys.argv[1]), trials=11)
        story.write_report()
        board = TensorBoard(story.folder, story.run)
        board.write(board.render(["search"]))
        print(*sys.modules)
    """
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True)
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "visual"}
    assert not {"torch", "pandas", "plotly", "distributed", "optuna", "sklearn"} & set(
        modules.split()
    )


def test_a_placeholder_in_the_users_text_is_not_filled():
    page = fill_template("comparison.html", title="{{ sections }}", sections="the tables")
    assert b"<h1>{{ sections }}</h1>" in page
    assert page.count(b"the tables") == 1
    assert b"{{ style }}" not in page
    assert b"{{ plotly }}" not in page
