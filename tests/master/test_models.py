"""What a step publishes is what its trials trained, and nothing that they trained is lost."""

from dasktrain.core.state import events

WORK = """
    import os, pathlib, time

    def saves(trial):
        home = pathlib.Path(os.environ["RUN"], "workers", trial.params["step"], "0")
        if (trial.fold or trial.id) == 1:
            (first,) = home.rglob("model.txt")
            first.unlink() if trial.params["step"] == "deleted" else first.write_text("junk")
        (trial.folder / "m.txt").write_text(f"model {trial.fold or trial.id}")
        trial.save_model(trial.folder / "m.txt")

    def ignores_its_fold(trial):
        for epoch in range((trial.restore() or 0) + 1, 3):
            trial.report({"loss": 1}, checkpoint=epoch, last=epoch == 2)

    def reads_it_before_its_pause(trial):
        trial.restore() or trial.fold
        ignores_its_fold(trial)

    def is_slow_once(trial):
        if not trial.restore():
            trial.report({"loss": 2}, checkpoint=True)
            time.sleep(600)
        return {"loss": 1}
"""
SEARCH = {"type": "search", "sampler": "grid", "space": {"params.x": {"choice": [1]}}}


def step(name, function, **keys):
    alone = {"from": None, "after": [], "concurrency": 1}
    return {"name": name, "type": "train", "function": f"work:{function}", **alone, **keys}


def test_lost_models_are_trained_again_and_unused_folds_are_an_error(project):
    project.write("work.py", WORK)
    project.env["RUN"] = str(project.out)
    folds = SEARCH | {"folds": 2, "pruner": "auto", "objectives": {"loss": "min"}}
    project.pipeline(
        step("damaged", "saves", folds=2, params={"step": "damaged"}),
        step("deleted", "saves", folds=2, params={"step": "deleted"}),
        step("plain", "saves", repeats=2, params={"step": "plain"}),
        step("unused", "ignores_its_fold", **folds),
        step("used", "reads_it_before_its_pause", **folds),
    )
    project.run(status=1)
    for name in ("damaged", "deleted", "plain"):
        models = sorted((project.out / "output" / name).rglob("model*.txt"))
        assert [model.read_text() for model in models] == ["model 0", "model 1"]
        assert len(project.events(name, events.AttemptStarted)) == 3
    run = project.open()
    assert (run["unused"].status, run["used"].status) == ("error", "finished")
    assert "never read trial.fold" in run["unused"].message


def test_a_misspelt_objective_a_timeout_and_a_lost_journal_lose_no_training(project):
    project.write("work.py", WORK)
    project.write("train.py", 'open("best.pt", "w").write("hours"); print("val_accuracy: 0.93")')
    script = SEARCH | {"name": "script", "command": {"run": "python train.py", "model": "best.pt"}}
    slow = step("slow", "is_slow_once", **SEARCH, objectives={"loss": "min"}, timeout=5)
    project.pipeline(script | {"objectives": {"val_acc": "max"}}, slow)
    project.run(status=1)
    project.pipeline(script | {"objectives": {"val_accuracy": "max"}}, slow)
    project.run("--update", "--retry-failed")
    script, slow = (each.best for each in project.open().values())
    assert (script.attempts, script.performance) == (1, {"val_accuracy": 0.93})
    assert script.weights_path.read_text() == "hours"
    assert (slow.attempts, slow.performance) == (2, {"loss": 1})
    (project.out / "output" / "script" / ".reports").unlink()
    project.run()
    assert [each.read_text() for each in project.out.glob("set_aside/**/model.pt")] == ["hours"]
