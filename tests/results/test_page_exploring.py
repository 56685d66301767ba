"""Filters, overlaid curves and brushing, and a page that says why, in a real browser."""

import itertools
import math

from playwright.sync_api import expect

from dasktrain.core.state import events
from tests.results.browsing import NARROW, column, open_trial, ticks, traces
from tests.story import SEARCH, Story
from tests.views.test_repeats import merged

SPACE = {
    "params.lr": {"loguniform": [1e-4, 1e-1]},
    "params.opt": {"choice": ["adam", "sgd", "a, b and c"]},
}


def grid(root, **keys):
    """Trial n has the loss n, after a first epoch with the loss n + 10."""
    story = Story(root, SEARCH | {"space": SPACE} | keys)
    story.open()
    for n, (lr, opt) in enumerate(
        itertools.product((1e-4, 1e-3, 1e-2, 1e-1), SPACE["params.opt"]["choice"])
    ):
        trial = story.start(story.propose(lr=lr, opt=opt), host=f"gpu{n % 2}")
        story.report(trial, 1, loss=n + 10)
        story.report(trial, 2, loss=n)
        story.end(trial, loss=n)
    return story


def numbers(page):
    return [int(each[1:]) for each in column(page.locator(".trials"), "trial")]


def drawn(page, selector, condition):
    page.wait_for_function(f"p => {condition}", arg=page.locator(selector).first.element_handle())
    return traces(page.locator(selector).first)


def test_a_filter_drives_the_table_and_the_plots(tmp_path, show):
    page = show(grid(tmp_path).write_report())
    # Plots are drawn later than the table, so they are read before any other filter is typed.
    page.get_by_label("Filter").fill("lr < 1e-2 and opt = sgd")
    assert numbers(page) == [1, 4]
    assert "2 of 12 trials" in page.locator(".filter").text_content()
    only_two = "p.data.at(-1).x.length == 2"
    assert drawn(page, ".progress", only_two)["finished"] == [(1, 1), (4, 4)]
    assert drawn(page, ".parameter", only_two) == {"finished": [(1e-4, 1), (1e-3, 4)]}
    assert len(drawn(page, ".curves", "p.data.length == 1")["finished"]) == 6
    assert list(drawn(page, ".two-parameters", "p.data.length == 2")) == ["4", "1"]
    for text, found in {
        "loss >= 10 or opt != adam and lr = 0.0001": [1, 2, 10, 11],
        "lr<=1e-3 AND params.opt == SGD": [1, 4],
        "opt in adam, 'a, b and c' and trial < 4": [0, 2, 3],
        "host = gpu1 and sgd": [1, 7],
        "status = failed": [],
        "loss in (1, 2, 3, 5, 8) and status != error": [1, 2, 3, 5, 8],
    }.items():
        page.get_by_label("Filter").fill(text)
        assert numbers(page) == found, text
    # The plots come back after an empty filter. No earlier filter has five trials.
    curves = drawn(page, ".curves", "p.data?.flatMap(t => t.x).length == 15")
    assert {y for x, y in curves["finished"] if x == 2} == {1, 2, 3, 5, 8}
    for text, cause in {
        "lrate < 1": 'Nothing is called "lrate"',
        "lr < fast": "needs a number",
        "1 < lr < 2": "each comparison",
    }.items():
        page.get_by_label("Filter").fill(text)
        assert cause in page.locator(".problem").text_content() and len(numbers(page)) == 12


def test_ticked_curves_are_overlaid_and_smoothed_and_the_number_stays_in_view(tmp_path, show):
    page = show(grid(tmp_path).write_report(), NARROW)
    for number in (7, 3):
        page.get_by_label(f"Overlay #{number}").check()
    assert drawn(page, ".curves", "p.data.length == 2 && p.data[0].name == '#3'") == {
        "#7": [(1, 17), (2, 7), (None, None)],
        "#3": [(1, 13), (2, 3), (None, None)],
    }
    page.get_by_label("Smoothing").fill("0.25")
    assert drawn(page, ".curves", "p.data.length == 4")["#3"][3:5] == [(1, 13), (2, 5)]
    table = page.locator(".trials")
    table.evaluate("table => table.scrollTo(1000, 0)")
    assert table.evaluate("table => table.scrollLeft") > 100
    assert table.locator("td").first.bounding_box()["x"] == table.bounding_box()["x"]
    page.get_by_role("button", name="Untick 2").click()
    assert "finished" in drawn(page, ".curves", "p.data[0].name == '#0'")


def test_parallel_coordinates_are_coloured_by_score_and_a_brush_filters(tmp_path, show):
    page = show(grid(tmp_path).write_report())
    plot = page.locator(".parallel")
    assert list(traces(plot)) == ["10 to 11", "8 to 9", "5 to 7", "3 to 4", "0 to 2"]
    assert len(set(plot.evaluate("p => p.data.map(t => t.line.color)"))) == 5

    def brush(axis, *heights):
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        area = plot.locator(".nsewdrag").bounding_box()
        for height, action in zip(heights, (page.mouse.down, page.mouse.up), strict=True):
            y = area["y"] + area["height"] * (1.05 - height) / 1.25
            page.mouse.move(area["x"] + area["width"] * (axis + 0.5) / 3, y, steps=3)
            action()

    brush(1, 0.2, 0.8)
    assert numbers(page) == [3, 4, 5, 6, 7, 8]
    brush(2, 0.6, 0.4)
    assert numbers(page) == [4, 7]
    brush(1, 0.9, 1.04)
    assert numbers(page) == [10]
    assert page.get_by_label("Filter").input_value().startswith("opt in sgd and lr >= 0.0")
    assert "filtered out" in drawn(
        page, ".parallel", "p.data.length == 2 && p.layout.shapes.length == 2"
    )
    assert page.locator("dialog").count() == 0


def test_each_ending_says_why(tmp_path, show):
    story = Story(tmp_path, SEARCH | {"pruner": "asha"})
    story.open()
    trials = [story.start(story.propose(x=0), str(n)) for n in range(6)]
    for trial, loss in zip(trials, (0.99997, 2.5, 3, 4, 5, 6), strict=True):
        story.tell(events.Reported, trial, epoch=1, metrics={"loss": loss}, value=loss)
    for _ in range(20):
        story.tell(events.AttemptLost, trials[0], loss="blameless", message="the run stopped")
        story.start(trials[0], "0")
    story.report(trials[0], 1, loss=0.99997)
    story.report(trials[0], 2, loss=7)
    story.tell(
        events.TrialEnded,
        trials[0],
        status="finished",
        performance={"loss": 0.99997},
        scored_epoch=1,
    )
    story.end(trials[1], message="loss is nan, so it cannot be kept", loss=math.nan)
    story.end(trials[2], "pruned", loss=3)
    for trial, line in zip(trials[3:], (7, 9, 9), strict=True):
        story.end(
            trial,
            "error",
            f'Traceback:\n  File "/p/net.py", line {line}, in f\n    assert x\nAssertionError',
        )
    page = show(story.write_report())

    assert column(page.locator(".trials"), "loss")[0] == "0.99997"
    assert (
        dict(zip(numbers(page), column(page.locator(".trials"), "status"), strict=True))[1]
        == "diverged"
    )
    assert page.locator("#failures summary").all_text_contents() == [
        "AssertionError at net.py:9 2 trials",
        "loss is nan, so it cannot be kept 1 trial",
        "AssertionError at net.py:7 1 trial",
    ]
    assert set(column(page.locator(".interrupted"), "cause")) == {"the run stopped"}
    assert page.locator(".lost").count() == 0
    expect(open_trial(page, "#2")).to_contain_text(
        "by asha at epoch 1, with loss 3. By now 6 have got there, and the best 2 had 2.500 or less"
    )
    page.keyboard.press("Escape")
    dialog = open_trial(page, "#0")
    expect(dialog).to_contain_text("scored atepoch 1 of 2")
    assert drawn(page, "dialog .curves", "p.data")["score"] == [(1, 0.99997)]
    expect(dialog.locator(".curves")).to_be_in_viewport(ratio=1)


def test_small_numbers_read_as_what_they_are(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    for x, loss in ((0.00100001, 2e-5), (0.1 + 1e-9, 8e-5)):
        story.end(story.start(story.propose(x=x)), loss=loss)
    page = show(story.write_report())
    assert column(page.locator(".trials"), "params.x") == ["0.00100001", "0.1000"]
    assert {"0.00002", "0.00008"} <= set(ticks(page.locator(".progress"), "y"))


def test_slots_that_follow_one_another_share_a_row(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    first, second = (story.start(story.propose(x=0), slot) for slot in ("z", "y"))
    story.end(first, loss=1)
    third = story.start(story.propose(x=0), "x")
    story.end(second, loss=1)
    story.lose(third)
    story.start(third, "w", devices=["0"])
    story.start(story.propose(x=0), "y")
    story.report(third, 1, loss=1)
    bars = traces(show(story.write_report()).locator(".timeline"))
    rows = {name: sorted(bars[name]) for name in ("finished", "lost", "stopped")}
    assert rows == {"finished": [(1, 0), (2, 1)], "lost": [(1, 0)], "stopped": [(1, 1), (1, 2)]}


def test_settings_are_named_and_ranked_as_in_the_summary(tmp_path, show):
    table = show(merged(tmp_path).write_report()).locator("#best .settings")
    assert column(table, "from") == ["baseline", "risky"]
    assert column(table, "n") == ["3", "2, 1 diverged earlier"]
