"""The report's plots hide nothing and can be read, in a real browser."""

import math

import pytest

from tests.results.browsing import NARROW, boxes, column, overlapping, point_at, ticks, traces
from tests.story import SEARCH, Story

GAP = (None, None)


def test_a_curve_shows_its_gaps_its_spikes_and_its_true_epochs(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    short, long = story.start(story.propose(x=0)), story.start(story.propose(x=1), "b")
    for epoch, loss in enumerate((5, 4, 3, math.nan, math.nan, math.inf, 2, 0), 1):
        story.report(short, epoch, loss=loss)
    for epoch in range(1, 601):
        rare = {"rare": epoch} if epoch in (1, 101, 301) else {}
        story.report(long, epoch, loss={200: 99, 302: 0.5, 404: math.nan}.get(epoch, 1), **rare)
    story.end(short, loss=0)
    story.end(long, loss=1)
    page = show(story.write_report())
    plot, card = page.locator(".curves"), page.locator(".card", has_text="Learning curves")

    drawn = traces(plot)
    assert drawn["#0"] == [(1, 5), (2, 4), (3, 3), GAP, (7, 2), (8, 0), GAP]
    assert sorted(epoch for epoch, _ in drawn["NaN or ∞"]) == [4, 5, 6, 404]
    assert {(1, 1), (200, 99), (302, 0.5), (600, 1)} < set(drawn["finished"])
    assert len(drawn["finished"]) < 260
    assert plot.locator(".scatterlayer .js-line").count() == 4
    assert "thinned to the lowest and highest" in card.text_content()

    card.get_by_label("Scale").select_option("log")
    plot.locator(".legendtext", has_text="0 or less").wait_for()
    assert traces(plot)["0 or less"] == [(8, 0)]
    card.get_by_label("Metric").select_option("rare")
    plot.locator(".ytitle", has_text="rare").wait_for()
    assert traces(plot) == {"finished": [(1, 1), (101, 101), (301, 301), GAP]}


def test_ticks_are_round_apart_and_whole_for_whole_numbers_also_after_a_zoom(tmp_path, show):
    ranges = {
        "lr": ("loguniform", 1e-3, 1e-1),
        "width": ("logint", 16, 512),
        "depth": ("int", 1, 4),
        "decay": ("loguniform", 1e-12, 1),
        "beta": ("loguniform", 0.9, 0.999),
        "heads": ("logint", 1, 2),
    }
    space = {f"params.{key}": {kind: ends} for key, (kind, *ends) in ranges.items()}
    story = Story(tmp_path, SEARCH | {"space": space})
    story.open()
    for end in (1, 2):
        story.end(story.start(story.propose(**{k: v[end] for k, v in ranges.items()})), loss=end)
    page = show(story.write_report(), NARROW)

    plots = page.locator(".parameter").all()
    assert [ticks(plot) for plot in plots] == [
        ["0.001", "0.003", "0.01", "0.03", "0.1"],
        ["20", "50", "100", "200", "500"],
        ["1", "2", "3", "4"],
        ["1e-12", "1e-9", "1e-6", "0.001", "1"],
        ["0.9", "0.92", "0.94", "0.96", "0.98", "1"],
        ["1", "2"],
    ]
    assert ticks(page.locator(".progress")) == ["0", "1"]
    assert [pair for plot in plots for pair in overlapping(plot.locator(".xtick text"))] == []

    plots[0].evaluate("plot => Plotly.relayout(plot, {'xaxis.range': [-1.9, -1.6]})")
    plots[0].locator(".xtick", has_text="0.02").first.wait_for()
    assert ticks(plots[0]) == ["0.015", "0.02", "0.025"]


@pytest.mark.parametrize("way", ["min", "max"])
def test_trials_that_diverged_or_failed_are_marked_along_the_worse_edge(tmp_path, show, way):
    space = {"params.lr": {"loguniform": [1e-3, 1]}, "params.kind": {"choice": ["good", "bad"]}}
    story = Story(tmp_path, SEARCH | {"space": space, "objectives": {"score": way}})
    story.open()
    for lr, score in ((0.001, 1), (0.01, 2), (0.05, math.nan), (0.5, math.inf)):
        story.end(story.start(story.propose(lr=lr, kind="good")), score=score)
    story.end(story.start(story.propose(lr=0.002, kind="bad")), "error", "KeyError: 'bad'")
    story.start(story.propose(lr=0.003, kind="good"))
    page = show(story.write_report())

    rate, kind = page.locator(".parameter").all()
    assert [x for x, _ in traces(rate)["NaN or ∞"]] == [0.05, 0.5]
    assert [round(x) for x, _ in traces(kind)["failed"]] == [ticks(kind).index("bad")]
    assert [x for x, _ in traces(page.locator(".progress"))["failed"]] == [4]
    marks, scores = (boxes(rate.locator(f".subplot.{part} .point")) for part in ("xy2", "xy"))
    assert (len(marks), len(scores)) == (3, 2)
    assert {mark["y"] < score["y"] for mark in marks for score in scores} == {way == "min"}
    point_at(page, kind.locator(".subplot.xy2 .point").last)
    assert "KeyError: 'bad'" in page.locator("#tooltip").text_content()


def test_long_choices_are_told_apart(tmp_path, show):
    stem = "sentence-transformers/paraphrase-multilingual-"
    choices = [f"{stem}MiniLM-L6-v2", f"{stem}MiniLM-L12-v2", f"{stem}mpnet-{'x' * 40}-a"]
    choices += [f"{stem}mpnet-{'x' * 40}-b", 1, "1"]
    story = Story(tmp_path, SEARCH | {"space": {"params.name": {"choice": choices}}})
    story.open()
    for loss, name in enumerate(choices):
        story.end(story.start(story.propose(name=name)), loss=loss)
    page = show(story.write_report())

    labels = ticks(page.locator(".parameter"))
    assert len(set(labels)) == len(choices) and max(map(len, labels)) <= 20
    telling = ["L6", "L12", "-a", "-b", "1", "1"]
    assert all(part in label for part, label in zip(telling, labels, strict=True)), labels
    table = page.locator(".trials")
    assert column(table, "params.name") == list(map(str, choices))
    assert table.evaluate(
        "t => [...t.querySelectorAll('td')].every(cell => cell.scrollWidth <= cell.clientWidth)"
    ), "no cell is cut short"


def test_a_narrow_timeline_leaves_most_of_the_width_to_its_bars(tmp_path, show):
    names = ["search", "fully_train", "calibrate", "test"]
    story = Story(tmp_path, *(SEARCH | {"name": name} for name in names))
    hosts = [f"gpu-cluster-frankfurt-node{number}.example.org" for number in (10, 2)]
    for name in names:
        story.open(name)
        places = [(host, gpu) for host in hosts for gpu in "01"]
        trials = [story.start(story.propose(x=0), f"{name}{h}{g}", h, [g]) for h, g in places]
        story.time += 100 if name == "search" else 0
        for trial in trials:
            story.end(trial, loss=1)
        story.close()
    page = show(story.write_report(), NARROW)
    plot = page.locator(".timeline")

    rows = ticks(plot, "y")
    assert len(set(rows)) == 4 and "node2" in rows[0] and "GPU 1" in rows[1] and "node10" in rows[2]
    assert plot.locator(".nsewdrag").bounding_box()["width"] > 0.6 * NARROW["width"]
    assert plot.locator(".annotation").count() >= 8
    assert overlapping(plot.locator(".annotation-text, .ytick text, .xtick text")) == []
    assert page.evaluate("document.documentElement.scrollWidth") == NARROW["width"]
