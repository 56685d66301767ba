"""A function that has done all its training is not pruned before it can save its model."""

import pytest

from tests.steps import grid

WORK = """
    def fit(trial):
        marks = {"last": True} if trial.params["marks"] else {}
        epochs = 3 if trial.params["marks"] and trial.id else trial.params["first"]
        for epoch in range(1, epochs + 1):
            trial.report({"loss": trial.params["x"]}, **marks if epoch == epochs else {})
        trial.save_model(__file__)
"""


@pytest.mark.parametrize(
    ("params", "rung", "status"),
    [
        ({"marks": True, "first": 4}, 3, "finished"),
        ({"marks": False, "first": 3}, 3, "finished"),
        ({"marks": False, "first": 3}, 2, "pruned"),
    ],
)
def test_a_report_that_is_marked_or_where_another_trial_finished_is_spared(project, params, rung, status):  # fmt: skip
    project.write("work.py", WORK)
    keys = {"params": params, "pruner": {"type": "asha", "first_rung": rung}, "keep": "all"}
    project.pipeline(grid("", [1, 2], **keys) | {"function": "work:fit"})
    project.run(cpus=1)
    worse = project.open()["search"].records[1]
    assert (worse.status, worse.weights_file is not None) == (status, status == "finished")
