"""The report in a real browser."""

import math
import statistics

from tests.results.browsing import column, point_at, sort_by, traces
from tests.story import SEARCH, Story, large_search

MARKUP = "<b>b</b><a href='x'>a</a><img src=x onerror=alert(1)>"
SCRIPT = "</script><script>alert(1)</script><!--"


def test_a_real_run_leaves_a_report_of_all_its_steps(project, show):
    project.write(
        "work.py",
        """
        import os

        def train(trial):
            if trial.params["x"] == 3:
                raise ValueError("three is <b>too</b> many")
            for epoch in range(trial.restore() or 0, 3):
                loss = trial.params["x"] + 1 / (epoch + 1) + trial.id / 100
                trial.report({"loss": loss}, checkpoint=epoch + 1)
                if trial.params["x"] == 4 and epoch == 0:
                    os.kill(os.getpid(), 9)

        def score(trial):
            return {"loss": trial.parent.performance["loss"], "test_loss": trial.id ** 2}
        """,
    )
    space = {"params.x": {"choice": [4, 3, 2, 1]}}
    project.pipeline(
        SEARCH | {"trials": 4, "sampler": "grid", "space": space, "keep": 2},
        {"name": "again", "type": "train", "repeats": 3},
        {"name": "test", "type": "evaluate", "function": "work:score"},
    )
    project.run()
    run, page = project.open(), show(project.out / "report.html")

    assert page.locator("h2").first.text_content() == "Best models"
    assert page.locator("#best h3").all_text_contents() == ["test"]
    best = [record.performance["loss"] for record in run["test"].kept[:3]]
    assert page.locator("#best dd").first.text_content() == f"{statistics.mean(best):.4g} ± 0.010"
    assert column(page.locator("#step-0 .trials"), "trial") == ["#3", "#2", "#0", "#1"]
    assert page.locator("#step-0 .progress .xy .scatterlayer .point").count() == 3
    assert page.locator("#step-0 .parameter .xy .scatterlayer .point").count() == 3
    assert page.locator("#step-0 .curves .scatterlayer .js-line").count() == 3
    curve = traces(page.locator("#step-0 .curves"))["#3"]
    assert curve[:3] == [(1, 2.03), (2, 1.53), (3, 1.363333)]

    squares = [[0, 1, 4], [9, 16, 25]]
    assert column(page.locator("#step-2 .repeats"), "test_loss") == [
        f"{statistics.mean(each):.4g} ± {statistics.stdev(each):#.2g}" for each in squares
    ]
    assert (
        column(page.locator("#step-1 .trials"), "parent") == ["search #3"] * 3 + ["search #2"] * 3
    )
    assert page.locator(".lineage .scatterlayer .point").count() == 2 + 6 + 6
    assert page.locator(".lineage .scatterlayer .js-line").count() == 6 + 6

    assert page.locator(".timeline .barlayer .point").count() == 5 + 6 + 6
    assert len(traces(page.locator(".timeline"))["lost"]) == 1
    assert page.locator(".timeline g.ytick").count() <= 2
    traceback = page.locator("#failures pre").text_content()
    assert "work.py" in traceback and "ValueError: three is <b>too</b> many" in traceback
    assert "SIGKILL" in page.locator("#failures table").text_content()


def test_a_trainer_that_validates_by_steps_is_shown_by_steps(tmp_path, show):
    trainer = {"max_steps": 900, "validate_steps": 400}
    step = {"name": "fit", "type": "train", "model": "a:b", "data": "a:c", "trainer": trainer}
    story = Story(tmp_path, step)
    trial = story.start(*story.open("fit"))
    for epoch, steps in enumerate((400, 800, 900), 1):
        story.report(trial, epoch, step=steps, val_loss=4 - epoch)
    story.end(trial, val_loss=1)
    page = show(story.write_report())
    assert traces(page.locator(".curves"))["#0"][:3] == [(400, 3), (800, 2), (900, 1)]
    assert page.locator(".curves .xtitle").text_content() == "step"
    assert column(page.locator(".trials"), "steps") == ["900"]


def test_scores_that_are_no_numbers_are_never_the_best(tmp_path, show):
    story = Story(tmp_path, SEARCH | {"keep": 2})
    story.open()
    for loss in (math.nan, 9.0, -math.inf, 10.0, 0.5):
        story.end(story.start(story.propose(x=story.step.next_number / 8)), loss=loss)
    story.end(story.start(story.propose(x=0.25)), "error", "KeyError: 'needle'")
    page = show(story.write_report())

    assert column(page.locator("#best table"), "trial") == ["#4", "#1"]
    assert page.locator(".progress .xy .scatterlayer .point").count() == 3
    assert [y for _, y in traces(page.locator(".progress"))["best so far"]] == [9, 9, 9, 0.5, 0.5]


def test_the_users_words_stay_text_everywhere(tmp_path, show):
    step, metric, key = "<b>s<br><a href=x>", f"{MARKUP}%{{x}}&amp;", "<i>key</i>"
    choices = [MARKUP, SCRIPT, "{{ plotly }}"]
    search = SEARCH | {
        "name": step,
        "objectives": {metric: "min", "__proto__": "max"},
        "space": {f"params.{key}": {"choice": choices}, "params.x": {"uniform": [0, 1]}},
    }
    child = {"name": "<i>child", "type": "train", "repeats": 2, "units": [{"name": "<b>unit"}]}
    story = Story(tmp_path, search, child, name="<script>&amp;")
    story.open(step)
    for number, choice in enumerate(choices):
        trial = story.start(story.propose(**{key: choice}), host="<b>host</b>")
        story.lose(trial, MARKUP)
        story.start(trial, host="<b>host</b>")
        for epoch in (1, 2):
            story.report(trial, epoch, **{metric: 1 / epoch})
        story.end(trial, **{metric: number, "__proto__": -number})
    story.end(story.start(story.propose(**{key: MARKUP})), "error", f"{SCRIPT}\n{MARKUP}")
    story.close()
    for trial in story.open("<i>child"):
        story.end(story.start(trial), **{metric: trial.number, "__proto__": 1})
    page = show(story.write_report())

    assert page.title().startswith("<script>&amp;")
    assert column(page.locator("#step-0 .trials"), f"params.{key}") == [*choices, MARKUP]
    assert column(page.locator("#step-0 .trials"), "__proto__") == ["0", "-1", "-2", ""]
    assert page.locator("#failures pre").text_content() == f"{SCRIPT}\n{MARKUP}"
    for plot, texts in {
        ".parameter": [MARKUP[:19], SCRIPT[:19], f"params.{key}"],
        ".pareto": [MARKUP],
        ".parallel": [MARKUP[:13], SCRIPT[:13], f"params.{key}"],
        ".curves": [MARKUP],
        ".progress": [MARKUP],
        ".lineage": [step, "<i>child", "<b>unit"],
        ".timeline": [step, "<b>host</b>"],
    }.items():
        labels = " ".join(page.locator(f"{plot} svg text").all_text_contents())
        assert [text for text in texts if text not in labels] == [], plot

    middle = point_at(page, page.locator(".parameter .xy .scatterlayer .point").last)
    hint = page.locator("#tooltip")
    assert MARKUP in hint.locator("dd").all_text_contents()
    assert metric in hint.locator("dt").all_text_contents()
    assert hint.locator("b, a, img").count() == 0
    page.mouse.click(*middle)
    assert page.locator("dialog h3").first.text_content() == f"{step} #0"
    assert MARKUP in page.locator("dialog dd").all_text_contents()
    page.locator("dialog .curves .js-line").first.wait_for(state="attached")
    assert page.locator("main, nav, dialog").locator("b, i, img, script, svg a").count() == 0


def test_failures_that_end_in_the_same_advice_are_told_apart(tmp_path, show):
    story = Story(tmp_path)
    story.open()
    causes = ["RuntimeError: illegal access", "RuntimeError: out of memory"]
    for cause in causes:
        message = f'Traceback:\n  File "work.py", line 2\n{cause}\nTry a debugger.'
        story.end(story.start(story.propose(x=0)), "error", message)
    page = show(story.write_report())
    assert page.locator("#failures summary code").all_text_contents() == causes
    assert column(page.locator(".trials"), "message") == causes


def test_a_run_with_no_trials_yet(tmp_path, show):
    page = show(Story(tmp_path).write_report())
    assert "No trial has been kept yet" in page.locator("#best").text_content()
    assert "no trials yet" in page.locator("#step-0").text_content()


def test_units_with_no_objectives_some_still_to_run(tmp_path, show):
    units = [{"name": name} for name in ("north", "south", "west")]
    story = Story(tmp_path, {"name": "zoo", "type": "train", "function": "a:b", "units": units})
    north, south, _ = story.open("zoo")
    story.end(story.start(north))
    story.start(south)
    for epoch in (1, 2):
        story.report(south, epoch, size=epoch * 2.0)
    page = show(story.write_report())

    assert column(page.locator("#best table"), "unit") == ["north"]
    assert column(page.locator(".trials"), "status") == ["finished", "stopped", "unstarted"]
    assert traces(page.locator(".curves"))["#1"][:2] == [(1, 2), (2, 4)]


def test_five_thousand_trials_with_no_webgl(tmp_path, show):
    story = large_search(tmp_path)
    trials = story.step.trials.values()
    scored = [trial for trial in trials if trial.performance]
    page = show(story.write_report())

    assert page.evaluate("document.createElement('canvas').getContext('webgl')") is None
    with_momentum = sum("params.momentum" in trial.plan.hps for trial in scored)
    drawn = [
        plot.locator(".xy .scatterlayer .point").count()
        for plot in page.locator(".parameter").all()
    ]
    assert drawn == [len(scored)] * 3 + [with_momentum]
    ticks = page.locator(".parameter").nth(2).locator(".xtick").all_text_contents()
    assert ticks == ["adam", "sgd", "null"]
    assert page.locator(".curves .scatterlayer .js-line").count() == 5000
    assert page.locator(".timeline .barlayer .point").count() == 5000
    assert page.locator(".parallel .scatterlayer .js-line").count() == 400
    assert page.locator(".importance dt").first.text_content() == "params.lr"

    done = [
        (t.performance["loss"], t.performance["speed"]) for t in scored if t.status == "finished"
    ]
    front = [a for a in done if not any(b[0] < a[0] and b[1] > a[1] for b in done)]
    assert traces(page.locator(".pareto"))["Pareto front"] == sorted(front)

    table = page.locator(".trials")
    assert table.locator("tbody tr").count() == 100
    sort_by(table, "params.lr")
    slowest = sorted(trials, key=lambda trial: trial.plan.hps["params.lr"])
    table.evaluate("holder => holder.scrollTop = holder.scrollHeight")
    table.locator("tbody tr").nth(199).wait_for(state="attached")
    assert column(table, "trial")[:200] == [f"#{trial.number}" for trial in slowest[:200]]
    assert page.locator("#failures details").count() == 1

    page.locator("#step-0 select[aria-label=Metric]").last.select_option("speed")
    page.locator(".parameter").first.evaluate("plot => plot.scrollIntoView()")
    page.locator(".parameter .ytitle", has_text="speed").first.wait_for()


def test_steps_side_by_side_are_told_apart_and_children_lead_to_the_right_parent(tmp_path, show):
    left, right = SEARCH | {"name": "left"}, SEARCH | {"name": "right", "after": []}
    both = {"name": "both", "type": "train", "from": ["left", "right"], "repeats": 2}
    story = Story(tmp_path, left, right, both)
    began = story.time
    for name, loss in (("left", 1.0), ("right", 5.0)):
        story.time = began
        story.open(name)
        trial = story.start(story.propose(x=0.5), slot=name)
        story.time += 39
        story.end(trial, loss=loss)
        story.close()
    for trial in story.open("both"):
        story.end(story.start(trial, slot="both"), loss=10.0 * trial.number)
    story.close()
    page = show(story.write_report())

    assert " 44" in page.locator("h1").text_content().partition("began")[0], (
        "40 s for both searches, and then 4 s"
    )
    assert page.locator("#best h3").all_text_contents() == ["both"]
    assert column(page.locator("#step-2 .repeats"), "parent") == ["left #0", "right #0"]
    assert page.locator(".lineage .scatterlayer .point").count() == 2 + 4
    labels = page.locator(".timeline .annotation")
    assert sorted(labels.all_text_contents()) == ["both", "left", "right"]
    assert len({tuple(label.bounding_box().values())[:2] for label in labels.all()}) == 3
