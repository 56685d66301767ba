"""The served pages follow their runs, in a real browser."""

import math

import pytest
from playwright.sync_api import expect

from tests.results.browsing import column, open_trial, traces
from tests.results.serving import Server
from tests.results.test_page import MARKUP, SCRIPT
from tests.story import SEARCH, StoredStory, large_search

WORK = """
    import gates

    def train(trial):
        for epoch in range(trial.restore() or 0, 4):
            gates.hold(f"before-{epoch + 1}")
            print("line", epoch + 1)
            trial.report({"loss": 1 / (epoch + 1)}, checkpoint=epoch + 1)
"""


@pytest.fixture
def visit(browser):
    context, problems = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(120_000)

    def opened(address):
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.goto(address)
        page.evaluate("window.isFirstLoad = true")
        return page

    yield opened
    context.close()
    assert not problems


def test_a_page_follows_a_run_through_a_kill_a_resume_and_a_new_server(project, gates, visit):
    project.write("work.py", WORK)
    project.pipeline(
        {"name": "fit", "type": "train", "function": "work:train", "objectives": {"loss": "min"}}
    )
    gates.hold(*(f"before-{epoch}" for epoch in (2, 3, 4)))
    server = Server(project, project.base)
    page = visit(server.address("/"))
    master = project.start_run()
    page.get_by_role("link", name="runs/run").click()
    page.evaluate("window.isFirstLoad = true")
    status, loss = page.locator("h1 .status"), page.locator(".trials td.objective")
    expect(loss).to_have_text("1")
    expect(page.locator(".nodes")).to_contain_text("fit #0")
    expect(page.locator("#log pre")).to_contain_text("fit: trains 1 model")

    log = open_trial(page, "#0").locator(".log")
    gates.release("before-2")
    expect(loss).to_have_text("0.5000")
    expect(log).to_have_text("line 1\nline 2")
    gates.saved(master, "fit", 0, 2)
    master.kill()
    expect(status).to_have_text("crashed")
    assert column(page.locator(".trials"), "status") == ["stopped"]

    master = project.start("resume", project.out)
    gates.release("before-3")
    expect(loss).to_have_text("0.3333")
    expect(status).to_have_text("running")
    server.command.kill()
    expect(page.get_by_role("alert", include_hidden=True)).to_contain_text("does not answer")
    gates.release("before-4")
    master.ends()
    Server(project, project.base, server.port)
    expect(status).to_have_text("finished")
    expect(loss).to_have_text("0.2500")
    expect(log).to_contain_text("line 4")
    assert column(page.locator(".lost"), "cause") == ["the master was lost"]
    assert page.locator(".banner").count() == 0 and page.evaluate("window.isFirstLoad")


def test_choices_and_the_focus_outlast_an_update_and_a_reload(project, visit):
    story = large_search(project.out, 300, StoredStory)
    page = visit(Server(project, project.out).address("/run?name=."))
    table, progress, curves = (
        page.locator(f".{kind}") for kind in ("trials", "progress", "curves")
    )
    page.get_by_label("Filter").fill("depth > 2")
    table.get_by_role("button", name="speed", exact=True).click()
    ticked = table.get_by_role("checkbox").nth(1).get_attribute("aria-label").split()[1]
    table.get_by_role("checkbox").nth(1).check()
    page.get_by_label("Smoothing").fill("0.5")
    progress.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    page.wait_for_function(
        "p => p.data?.flatMap(t => t.mode == 'markers' ? t.x : []).length < 300",
        arg=progress.element_handle(),
    )
    progress.evaluate("plot => Plotly.relayout(plot, {'xaxis.range': [100, 400]})")
    table.evaluate("table => table.scrollTo(0, 1500)")
    page.get_by_label("Filter").focus()

    def choices():
        page.wait_for_function(
            "[...document.querySelectorAll('.progress, .curves')].every(p => p.data)"
        )
        return {
            "filter": page.get_by_label("Filter").input_value(),
            "sorted": table.locator("th[aria-sort]").text_content(),
            "scrolled": (table.evaluate("table => table.scrollTop"), page.evaluate("scrollY")),
            "zoom": progress.evaluate("plot => plot.layout.xaxis.range"),
            "curve": traces(curves)[ticked],
        }

    page.wait_for_function(
        "p => p.data?.length == 2 && p.data[1].name.startsWith('#')", arg=curves.element_handle()
    )
    before = choices()
    assert (
        before["zoom"] == [100, 400] and before["scrolled"][0] == 1500 and before["scrolled"][1] > 0
    )
    story.end(story.start(story.propose(lr=0.1, depth=3, optimizer="adam")), loss=math.pi, speed=0)
    page.wait_for_function(
        "p => p.data.some(t => t.y.includes(Math.PI))", arg=progress.element_handle()
    )
    assert choices() == before
    expect(page.get_by_label("Filter")).to_be_focused()
    page.reload()
    assert choices() == before
    progress.locator(".nsewdrag").first.dblclick(position={"x": 3, "y": 3}, force=True)
    page.wait_for_function("p => p.layout.xaxis.range[0] < 10", arg=progress.element_handle())


def test_a_ticked_trial_gets_a_curve_that_the_page_came_without(project, visit):
    story = StoredStory(project.out)
    story.open()
    for loss in range(8):
        trial = story.start(story.propose(x=0))
        for epoch in range(1, 251):
            story.report(trial, epoch, loss=loss, **{f"m{n}": n for n in range(99)})
        story.end(trial, loss=loss)
    page = visit(Server(project, project.out).address("/run?name=."))
    expect(page.locator("#step-0")).to_contain_text("The best 6 of 8 trials")
    page.get_by_label("Overlay #7").check()
    expect(page.locator(".curves .legendtext")).to_have_text(["#7"])


def test_runs_are_listed_and_compared_and_their_markup_stays_text(project, visit):
    names = ["<img src=x onerror=alert(1)> & #1?", "plain"]
    for name in names:
        step = SEARCH | {
            "space": {f"params.{MARKUP}": {"choice": [SCRIPT]}},
            "objectives": {MARKUP: "min"},
        }
        story = StoredStory(project.base / "runs" / name, step)
        story.open()
        for status in ("finished", "error"):
            trial = story.start(story.propose(**{MARKUP: SCRIPT}), host=MARKUP)
            story.report(trial, 1, **{MARKUP: 1})
            story.end(trial, status, SCRIPT + MARKUP, **{MARKUP: 1})
        (folder := story.folder.trial("search", trial)).mkdir(parents=True)
        (folder / "log.txt").write_text(SCRIPT + MARKUP)
    (damaged := project.base / "runs" / "<b>damaged").mkdir()
    (damaged / ".reports").write_text(MARKUP)
    server = Server(project, project.base / "runs")
    page = visit(server.address("/"))

    def has_markup():
        return page.locator("body img, body b:text-is('b'), a[href=x]").count()

    assert column(page.locator(".runs"), "run") == [*names, "<b>damaged"]
    assert column(page.locator(".runs"), "status") == ["crashed", "crashed", "unreadable"]
    for box in page.get_by_role("checkbox").all():
        box.check()
    assert not has_markup()
    page.get_by_role("link", name="Compare 2 runs").click()
    expect(page.locator("h1")).to_have_text(", ".join(names))
    assert not has_markup()
    page.go_back()
    page.get_by_role("link", name=names[0]).click()
    expect(open_trial(page, "#1").locator(".log")).to_have_text(SCRIPT + MARKUP)
    assert not has_markup()
