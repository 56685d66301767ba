"""Importances, parallel coordinates, parts, pauses, ensembles and nodes, in a real browser."""

import json
import statistics

from dasktrain.core.state import events
from dasktrain.results.report.page import write_report
from dasktrain.results.report.trials import candidates_of
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import Describer
from tests.core.simulation import Simulation, pipeline, search
from tests.results.browsing import column, open_trial, point_at, ticks, traces
from tests.results.test_importance import LOSSES, SPACE, random_search
from tests.story import SEARCH, Story


def test_the_page_says_what_mattered_and_draws_a_line_for_each_trial(tmp_path, show):
    def ending(point, _):
        loss = LOSSES["lr"](point["lr"])
        return ("finished", 9, {"loss": loss}) if loss < 0.1 else ("pruned", 1, {"loss": loss + 1})

    story = random_search(tmp_path, ending, trials=40)
    story.end(story.start(story.propose(x=0, lr=1, depth=8)), "error", "KeyError")
    story.close()
    finished = sum(trial.status == "finished" for trial in story.step.trials.values())
    page = show(story.write_report())

    card = page.locator(".card", has_text="Which parameters mattered")
    names = card.locator("dt").all_text_contents()
    assert names[0] == "params.lr" and set(names) == set(SPACE)
    assert "chance" not in card.locator("dd").first.text_content()
    assert f"{finished} finished, by loss; then {40 - finished} pruned" in card.text_content()
    assert "then 1 failed" in card.text_content()

    plot = page.locator(".parallel")
    assert ticks(plot) == ["loss", *SPACE]
    assert plot.locator(".scatterlayer .js-line").count() == 41
    heights = {name: [y for _, y in points[:5]] for name, points in traces(plot).items()}
    assert list(heights.values())[-1][0] == 1, "the lowest loss is at the top"
    assert heights["failed"][1:4] == [0, 1, 1] and max(heights["failed"][::4]) < 0
    assert {"0.001", "null", "none"} < set(plot.locator(".annotation").all_text_contents())


def test_folds_show_their_spread_and_each_part(tmp_path, show):
    run = Simulation(pipeline(search(trials=3, folds=3))).run(slots=2)
    (best,) = run.kept("search")
    losses = [part.performance["loss"] for part in best.parts]
    page = show(write_report(Describer(RunFolder(tmp_path), run, alive=False)))

    shown = f"{statistics.mean(losses):#.4g} ± {statistics.stdev(losses):#.2g}"
    assert column(page.locator(".trials"), "loss")[0] == shown
    assert page.locator("#best dd").nth(1).text_content() == shown
    assert "loss_std" not in page.locator("main").text_content()
    assert "standard deviation over 3 folds" in page.locator("#step-0").text_content()
    assert page.locator(".progress .yerror").count() == 3
    assert page.locator(".timeline .barlayer .point").count() == 9
    parts = open_trial(page, f"#{best.number}").locator(".parts")
    assert column(parts, "part") == ["fold_0", "fold_1", "fold_2"]
    assert column(parts, "loss") == [f"{loss:#.4g}" for loss in losses]


def test_a_paused_trial_is_neither_lost_nor_stopped(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    going_on, pruned, waiting = trials = [story.propose(x=x / 4) for x in range(3)]
    for trial in trials:
        story.report(story.start(trial), 1, loss=trial.number + 1)
        story.tell(events.TrialPaused, trial)
    story.step.apply(events.TurnGiven(number=going_on.number, until=None))
    story.report(story.start(going_on), 2, loss=0.5)
    story.end(going_on, loss=0.5)
    story.end(pruned, "pruned", loss=2)
    page = show(story.write_report())

    assert column(page.locator(".trials"), "status") == ["finished", "pruned", "paused"]
    assert traces(page.locator(".progress"))["paused"] == [(waiting.number, 3)]
    bars = {name: len(bars) for name, bars in traces(page.locator(".timeline")).items()}
    assert bars == {"paused": 2, "pruned": 1, "finished": 1}
    assert page.locator("#failures").count() == 0


def test_an_ensemble_shows_its_shares_and_descends_from_its_members(tmp_path, show):
    trained = {"function": None, "model": "a:b", "data": "a:c", "objectives": {"val_loss": "min"}}
    step = {key: value for key, value in (SEARCH | trained).items() if value is not None}
    step |= {"keep": "all", "space": {"model.width": {"int": [1, 99]}}}
    story = Story(tmp_path, step, {"name": "blend", "type": "ensemble"})
    story.open()
    for number in range(11):
        story.end(story.start(story.propose(x=number)), val_loss=number + 1)
    story.close()
    (blend,) = story.open("blend")
    story.end(story.start(blend), val_loss=0.5)
    stats = story.folder.trial("blend", blend) / "stats.json"
    stats.parent.mkdir(parents=True)
    members = {"search-1-fold_0": 0.1, "search-1-fold_1": 0.1, "search-10": 0.8}
    stats.write_text(json.dumps({"members": members}))
    page = show(story.write_report())

    table = page.locator(".candidates")
    assert column(table, "candidate")[:3] == ["search #10", "search #1", "search #0"]
    assert column(table, "share") == ["80%", "20%", *["0%"] * 9]
    assert column(table, "val_loss alone")[:3] == ["11", "2", "1"]
    assert page.locator(".lineage .scatterlayer .js-line").count() == 2

    stats.write_text('{"members": ')
    assert candidates_of(blend, stats.parent)[0] == ("search", 0, None)


def test_a_trial_over_several_nodes_has_a_bar_on_each_and_counts_once(tmp_path, show):
    story = Story(tmp_path, SEARCH, SEARCH | {"name": "beside", "after": []})
    story.open()
    trial = story.propose(x=0)
    place = {"host": "one", "devices": ["0", "1"], "slot": "a", "snapshot": "", "fingerprint": ""}
    story.tell(events.AttemptStarted, trial, **place, other_slots=[("two", ["2", "3"], "b")])
    story.end(trial, loss=1)
    story.open("beside")
    story.end(story.start(story.propose(x=0), host="two"), loss=1)
    page = show(story.write_report())
    plot, table = page.locator(".timeline"), page.locator(".trials").first

    rows = [row.partition(" (")[0] for row in ticks(plot, "y")]
    assert rows == ["one, GPU 0,1", "two", "two, GPU 2,3"]
    assert (column(table, "nodes"), column(table, "time")) == (["2"], ["1.0 s"])
    point_at(page, plot.locator(".barlayer .point").last)
    assert "one, GPU 0,1 + two, GPU 2,3" in page.locator("#tooltip").text_content()

    page.get_by_label("Colour").select_option("by step")
    plot.locator(".legendtext", has_text="beside").wait_for()
    assert traces(plot) == {"search": [(1, 0), (1, 2)], "beside": [(1, 1)]}
