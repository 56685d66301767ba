"""A paused search with folds keeps each best model, and a run that reuses it says the same."""

from tests.steps import grid

WORK = """
    from pathlib import Path

    def fit(trial):
        best = 9  # forgotten at each pause
        for epoch in range((trial.restore() or 0) + 1, 6):
            loss = trial.params["x"] + trial.fold + [0.125, 0.5, 0.625, 0.75, 0.875][epoch - 1]
            trial.report({"loss": loss}, checkpoint=epoch)
            if loss < best:
                best = loss
                Path("best.txt").write_text(str(loss))
                trial.save_model("best.txt")

    def counts(trial):
        for seen, loss in [(50, 3), (100, 1), (150, 2)]:
            if loss != 2:
                Path("best.txt").write_text(str(loss))
                trial.save_model("best.txt")
            trial.report({"loss": loss, "seen": seen})
"""


def test_the_record_and_the_summary_name_the_scored_report(project):
    project.write("trials.py", WORK)
    counts = grid("counts", [0], name="counts", progress="seen")
    project.pipeline(grid("fit", [0, 1], pruner="auto", folds=2), counts, reuse=True)
    for name in ("first", "second"):
        project.out = project.out.with_name(name)
        assert "(model of seen 100 of 150)" in project.run()
        best, counted = project.open()["search"].best, project.open()["counts"].best
        assert [path.read_text() for path in best.load_model()] == ["0.125", "1.125"]
        assert (best.performance["loss"], [p.scored_epoch for p in best.parts]) == (0.625, [1, 1])
        assert (counted.scored_epoch, counted.load_model().read_text()) == (100, "1")
    assert counted.reused_from
