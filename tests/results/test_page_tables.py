"""The report's tables, its list of failures and its dialog, in a real browser."""

import math

from dasktrain.core.state import events
from dasktrain.results.report import curves
from dasktrain.results.report.page import write_report
from tests.results.browsing import column, open_trial, sort_by, traces
from tests.story import SEARCH, Story
from tests.views.test_outdated import mixed_run

CELLS_THAT_MISS_THEIR_ROW = """holder => {
    const filter = holder.closest("section").querySelector(".filter input");
    const rows = () => [...holder.querySelectorAll("tbody tr")];
    const shown = rows().map(row => [...row.cells].map(cell => cell.innerText));
    const cells = shown.flatMap(row => row.filter(Boolean).map(text => [row[0], text]));
    const missing = cells.filter(([trial, text]) => {
        filter.value = JSON.stringify(text);
        filter.dispatchEvent(new Event("input"));
        return !rows().some(row => row.cells[0].innerText === trial);
    });
    return [cells.length, missing];
}"""


def test_every_visible_cell_finds_its_own_row(tmp_path, show):
    space = {"params.lr": {"loguniform": [1e-6, 1]}, "params.net": {"choice": ["Two  Words", [1]]}}
    child = {"name": "again", "type": "train", "repeats": 2, "units": [{"name": "North"}]}
    story = Story(tmp_path, SEARCH | {"space": space, "keep": 2}, child)
    story.open()
    for number, loss in enumerate((1 / 3, 12345.678, 2e-7, math.nan, -math.inf, 7, None)):
        trial = story.start(story.propose(lr=0.1**number / 3, net=["Two  Words", [1]][number % 2]))
        story.lose(trial)
        story.report(story.start(trial), 3, loss=9)
        story.time += 70 * number
        if loss is None:
            story.end(trial, "error", "KeyError:  'needle'")
        else:
            story.end(trial, "pruned" if loss == 7 else "finished", loss=loss)
    story.close()
    for trial in story.open("again"):
        story.end(story.start(trial), loss=trial.number / 7)
    page = show(story.write_report())

    search, again = page.locator(".trials").all()
    assert search.evaluate(CELLS_THAT_MISS_THEIR_ROW) == [58, []]
    assert again.evaluate(CELLS_THAT_MISS_THEIR_ROW) == [40, []]
    hidden_digits = "0.333333"
    for text, found in {
        " #6 ": ["#6"],
        "Failed": ["#6"],
        "3.33e-4": ["#3"],
        hidden_digits: [],
    }.items():
        page.get_by_label("Filter").first.fill(text)
        assert column(search, "trial") == found


def test_infinities_sort_as_numbers_and_nan_comes_last(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    for loss in (math.nan, math.inf, 9.0, -math.inf, 10.0, math.inf):
        story.end(story.start(story.propose(x=0)), loss=loss)
    story.end(story.start(story.propose(x=0)), "error", "KeyError")
    table = show(story.write_report()).locator(".trials")

    rising = ["-Infinity", "9", "10", "Infinity", "Infinity"]
    sort_by(table, "loss")
    assert column(table, "loss") == [*rising, "NaN", ""]
    sort_by(table, "loss")
    assert column(table, "loss") == [*reversed(rising), "NaN", ""]


def test_best_models_have_every_metric_and_the_weights_that_were_scored(tmp_path, show):
    story = Story(tmp_path, SEARCH, {"name": "test", "type": "evaluate", "function": "a:b"})
    story.open()
    ended = {"status": "finished", "performance": {"loss": 1}, "weights": ".dasktrain/model.pt"}
    story.tell(events.TrialEnded, story.start(story.propose(x=0)), **ended)
    story.close()
    names = ["loss", *(f"test_{name}" for name in ("a", "b", "c", "d", "e", "f", "accuracy"))]
    story.end(story.start(*story.open("test")), **dict.fromkeys(names, 0.5))
    story.close()
    best = show(story.write_report()).locator("#best table")

    assert [column(best, name) for name in names] == [["0.5000"]] * len(names)
    assert column(best, "parent") == ["search #0"]
    assert column(best, "weights") == ["output/search/model_0.pt"]


def test_an_attempt_is_shown_as_it_ended_although_its_trial_ran_again(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    failed, stopped, waiting, retrained = (story.propose(x=x / 4) for x in range(4))
    traceback = 'Traceback:\n  File "work.py", line 2\nOSError: the disk is full'
    story.end(story.start(failed), "error", traceback)
    story.end(story.start(stopped), "stopped")
    story.end(story.start(waiting), "error", "KeyError: 3")
    story.end(story.start(retrained), loss=1)
    story.step.apply(events.StepOpened(time=story.time, revision=1, again=[0, 1, 2]))
    story.step.apply(events.TrialReset(number=3, message="its weights are needed"))
    for trial in (failed, stopped, retrained):
        story.end(story.start(trial), loss=1)
    page = show(story.write_report())

    bars = {name: len(bars) for name, bars in traces(page.locator(".timeline")).items()}
    assert bars == {"failed, retried": 2, "stopped": 1, "finished": 4}
    retried = page.locator("#failures .retried")
    assert column(retried, "cause") == ["OSError: the disk is full", "KeyError: 3"]
    assert "lost" not in page.locator("main").text_content()
    dialog = open_trial(page, "#0")
    assert "failed, retried: OSError: the disk is full" in dialog.locator("dl").text_content()
    assert traceback in dialog.locator("pre").all_text_contents()


def test_causes_that_differ_only_in_numbers_are_one_group(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    causes = [f"ValueError: rate {number / 7} is too high at step {number}" for number in range(31)]
    for cause in ("KeyError: 'size'", *causes):
        story.end(story.start(story.propose(x=0)), "error", cause)
    page = show(story.write_report())

    assert page.locator("#failures summary").all_text_contents() == [
        f"{causes[0]} 31 trials, with differing numbers",
        "KeyError: 'size' 1 trial",
    ]
    assert column(page.locator(".trials"), "message")[1:] == causes


def test_the_dialog_explains_missing_curves_and_closes_only_from_outside(
    tmp_path, show, monkeypatch
):
    monkeypatch.setattr(curves, "POINTS_OF_A_STEP", 4)
    story = Story(tmp_path)
    story.open()
    for loss in (1, 2, 3):
        trial = story.start(story.propose(x=0))
        for epoch in (1, 2):
            story.report(trial, epoch, loss=loss)
        story.end(trial, loss=loss)
    page = show(story.write_report())
    assert "The best 2 of 3 trials" in page.locator("#step-0").text_content()
    dialog = open_trial(page, "#2")
    assert "curves are left out, as the report holds only" in dialog.text_content()

    box = dialog.bounding_box()
    padding, outside = (box["x"] + 6, box["y"] + 30), (box["x"] - 20, box["y"] + 30)
    page.mouse.click(*padding)
    page.mouse.down()
    page.mouse.move(*outside)
    page.mouse.up()
    assert dialog.is_visible()
    page.mouse.click(*outside)
    assert not dialog.is_visible()


def test_a_trial_of_older_code_is_marked(tmp_path, show):
    page = show(write_report(mixed_run(tmp_path)))
    for table in (page.locator("#best table"), page.locator(".trials")):
        assert column(table, "made by")[0] == "older code"
    assert "older code" in open_trial(page, "#0").inner_text()
