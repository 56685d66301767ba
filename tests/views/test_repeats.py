"""Means over seeds, in the summary, the list of runs and a comparison."""

import math

import pytest

from dasktrain.cli.step_progress import ProgressMeter
from dasktrain.cli.summary import summary
from dasktrain.core.cause import cause
from dasktrain.results.comparing import Comparison
from dasktrain.results.finding import overview
from dasktrain.results.run import Run
from dasktrain.views.figures import figure
from tests.story import SEARCH, Story

STUDY = {"name": "study", "type": "train", "function": "work:train", "objectives": {"loss": "min"}, "repeats": 3}  # fmt: skip


def study(root, **losses):
    """A step with a unit for each name. A loss of `None` stands for a failure."""
    story = Story(root, STUDY | {"units": [{"name": name} for name in losses]})
    for trial in story.open("study"):
        loss = losses[trial.plan.unit][trial.plan.repeat]
        story.end(story.start(trial), *(["error", "no"] if loss is None else []), loss=loss or 0)
    story.close()
    return story


def test_the_steady_setting_beats_the_one_with_the_luckiest_seed(tmp_path):
    story = study(
        tmp_path, lucky=[1, 9, 8], steady=[3, 4, 5], wild=[0.5, 0.5, math.nan], few=[5, None, 7]
    )
    assert list(summary(story.describer()))[1:6] == [
        "study: finished, 12.0 s; trials: 11 finished, 1 failed (1 diverged)",
        "  #3 #4 #5 steady  loss=4 ± 1  (n=3)",
        "  #0 #1 #2 lucky  loss=6 ± 4.4  (n=3)",
        "  #9 #10 #11 few  loss=6 ± 1.4  (n=2 of 3)",
        "  #6 #7 #8 wild  loss=nan  (n=3)",
    ]
    assert "</p><div>steady #3 #4 #5: loss=4 ± 1" in Run(story.describer(), {})._repr_html_()
    assert overview(story.describer()).best == "study: loss=4 ± 1  (n=3)"
    assert ProgressMeter("study").read(story.run, story.time).best.trials[0].plan.unit == "steady"


def test_compare_marks_the_best_mean(tmp_path):
    runs = [
        study(tmp_path / "a", one=[1, 9, 8]),
        study(tmp_path / "b", one=[3, 4, 5], two=[7, 7, 7]),
    ]
    _, section, *_ = Comparison([each.describer() for each in runs]).sections()
    rows = {row.name: row for row in section.rows}
    assert rows["loss"][1:] == (["6 ± 4.4", "4 ± 1"], {1})
    assert rows["mean of"].cells == ["n=3", "n=3"]
    assert rows["setting 2"].cells == ["-", "two #3 #4 #5: loss=7 ± 0  (n=3)"]


@pytest.mark.parametrize(("hashes", "differs"), [("ab", True), ("aa", False)])
def test_compare_says_when_a_functions_files_differ(tmp_path, hashes, differs):
    runs = [study(tmp_path / name, one=[1, 2, 3]) for name in "xy"]
    for story, content in zip(runs, hashes, strict=True):
        story.run.inputs.stored.files["rows.csv"] = (1, 1, content)
    _, section, *_ = Comparison([each.describer() for each in runs]).sections()
    assert ("data or split" in [row.name for row in section.rows]) == differs


def test_a_search_gives_the_later_test_score_first_and_says_what_it_picked_from(tmp_path):
    again = {"name": "again", "type": "train", "take": 2, "repeats": 2}
    story = Story(tmp_path, SEARCH, again, {"name": "test", "type": "evaluate"})
    story.open()
    for x in (0.5, 0.25, 0.75):
        story.end(story.start(story.propose(x=x)), loss=x)
    story.close()
    for name in ("again", "test"):
        for trial in story.open(name):
            scores = (
                {"test_loss": 8 * trial.plan.hps["params.x"] + trial.plan.repeat}
                if name == "test"
                else {}
            )
            story.end(story.start(trial), loss=1 - trial.plan.hps["params.x"], **scores)
        story.close()
    assert list(summary(story.describer()))[2:6] == [
        "  #1 went on to score, in test:  test_loss=2.5 ± 0.71  (n=2)",
        "  #1  loss=0.25",
        "      params.x=0.25",
        "  The best loss was picked from 3 trials, so it is optimistic.",
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.99997, "0.99997"), (0.00100001, "0.00100001"), (0.123456, "0.1235"), (0.10000000149, "0.1"), (1.0, "1"), (math.inf, "inf"), (math.nan, "nan")],
)  # fmt: skip
def test_no_number_passes_for_a_round_one(value, text):
    assert figure(value) == text


def test_a_bare_assert_has_its_place_as_its_cause():
    assert (
        cause('Traceback:\n  File "/a/b/net.py", line 7, in f\n    assert x\nAssertionError')
        == "AssertionError at net.py:7"
    )


def merged(root):
    """Two steps of three seeds that a third scores. One seed of the better step has diverged."""
    steps = [STUDY | {"name": name, "from": None} for name in ("risky", "baseline")]
    story = Story(root, *steps, {"name": "test", "type": "evaluate", "from": ["risky", "baseline"]})
    for name, losses in (
        ("risky", [1, 1, math.nan]),
        ("baseline", [2, 3, 4]),
        ("test", [1, 1, 2, 3, 4]),
    ):
        for trial, loss in zip(story.open(name), losses, strict=True):
            story.end(story.start(trial), loss=loss)
        story.close()
    return story


def test_a_seed_that_has_diverged_counts_against_its_setting_in_later_steps(tmp_path):
    assert list(summary(merged(tmp_path).describer()))[-4:-2] == [
        "  #2 #3 #4 from baseline  loss=3 ± 1  (n=3)",
        "  #0 #1 from risky  loss=1 ± 0  (n=2, 1 diverged earlier)",
    ]
