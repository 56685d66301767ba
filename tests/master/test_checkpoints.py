"""A trial resumes from exactly the files of its last checkpoint, or restarts and says why."""

import json

import pytest

from dasktrain.core.state import events
from tests.harness import files_of
from tests.steps import open_gates, train

FAILS_ONCE = """
    import os

    def train(trial):
        updates = trial.folder / "updates.txt"
        for epoch in range((trial.restore() or 0) + 1, 5):
            with updates.open("a") as file:
                print(epoch, file=file)
            if epoch == 3 and os.getenv("FAIL"):
                (trial.folder / "dump.txt").write_text("what went wrong")
                raise ValueError("no")
            trial.report({"updates": len(updates.read_text().split())}, checkpoint=epoch)
"""


def texts_of(record):
    files = (path for path in record.files if path.name != "log.txt")
    return {str(path.relative_to(record.folder)): path.read_text() for path in files}


def test_a_failed_attempts_files_lie_beside_the_checkpoint_that_the_retry_goes_on_from(project):
    project.write("work.py", FAILS_ONCE)
    project.pipeline({"name": "fit", "type": "train", "function": "work:train"})
    project.run(status=1, env={"FAIL": "1"})
    assert texts_of(project.open()["fit"].records[0]) == {
        "updates.txt": "1\n2\n",
        "dasktrain-failed-attempt/updates.txt": "1\n2\n3\n",
        "dasktrain-failed-attempt/dump.txt": "what went wrong",
    }
    project.run()
    assert texts_of(project.open()["fit"].best) == {"updates.txt": "1\n2\n3\n4\n"}


def test_a_failed_trial_that_keeps_no_checkpoint_has_its_files_in_its_folder(project):
    project.write("work.py", FAILS_ONCE)
    step = {"name": "fit", "type": "train", "function": "work:train", "allow_failures": True}
    project.pipeline(step)
    project.run(status=1, env={"FAIL": "1"})
    assert texts_of(project.open()["fit"].records[0]).keys() == {"updates.txt", "dump.txt"}


@pytest.mark.parametrize("damage", ["has changed", "is gone"])
def test_a_damaged_checkpoint_is_named_and_its_trial_starts_over(functions, damage):
    functions.pipeline(train("counting", params={"gated": True}, retries=0))
    open_gates(functions, "go-1", "go-2")
    run = functions.start_run()
    run.until((functions.gates / "at-0-3").exists)
    run.kill()
    assert functions.events("fit", events.CheckpointSaved)[-1].epoch == 2
    file = functions.out / "workers" / "fit" / "0" / "epochs.txt"
    file.write_text("7\n8\n") if damage == "has changed" else file.unlink()
    open_gates(functions, "go-3", "go-4")
    assert f"restarts: its checkpoint is damaged: {file} {damage}" in functions.run()
    assert functions.open()["fit"].best.load_model().read_text().split() == list("1234")


SHAPED = """
    import json, os, signal

    def train(trial):
        folder = trial.folder
        if trial.restore() is None:
            for name, time in (("b", 1000), ("a", 2000)):
                (folder / name).mkdir()
                (folder / name / "w.txt").write_text(name)
                os.utime(folder / name / "w.txt", (time, time))
            (folder / "a" / "w.txt").chmod(0o755)
            (folder / "empty" / "too").mkdir(parents=True)
            (folder / "latest").symlink_to(folder / "b")
            trial.report({"loss": 2}, checkpoint=True)
            (folder / "latest").unlink()
            (folder / "latest").symlink_to("a")
            (folder / "best.txt").symlink_to("b/w.txt")
            (folder / "out").symlink_to(os.environ["OUTSIDE"])
            (folder / "out.txt").symlink_to(os.environ["OUTSIDE"] + "/secret.txt")
            trial.report({"loss": 1}, checkpoint=True)
            os.kill(os.getpid(), signal.SIGKILL)
        found = {
            "links": {p.name: os.readlink(p) for p in folder.iterdir() if p.is_symlink()},
            "empty": os.listdir(folder / "empty" / "too"),
            "times": [int((folder / name / "w.txt").stat().st_mtime) for name in "ab"],
            "executable": [os.access(folder / name / "w.txt", os.X_OK) for name in "ab"],
        }
        (folder / "found.json").write_text(json.dumps(found))

    def child(trial):
        return {"loss": len((trial.parent.folder / "latest" / "w.txt").read_text())}
"""


def test_links_empty_folders_times_and_modes_come_back_and_no_link_is_followed_out(project):
    outside = project.write("../outside/secret.txt", "not the trial's").parent.resolve()
    project.write("work.py", SHAPED)
    project.pipeline(*({"name": n, "type": "train", "function": f"work:{n}"} for n in ("train", "child")))  # fmt: skip
    project.run(env={"OUTSIDE": str(outside)})
    folder = project.open()["train"].best.folder
    leaving = {"out": str(outside), "out.txt": str(outside / "secret.txt")}
    assert json.loads((folder / "found.json").read_text()) == {
        "links": {"latest": "a", "best.txt": "b/w.txt", **leaving},
        "empty": [],
        "times": [2000, 1000],
        "executable": [True, False],
    }
    assert [(folder / name).read_text() for name in ("latest/w.txt", "best.txt")] == ["a", "b"]
    assert "the link out.txt leaves trial.folder" in (folder / "log.txt").read_text()
    assert b"not the trial's" not in files_of(project.out).values()
    assert not (folder / "out").exists()


def test_the_log_says_why_a_scripts_own_resume_file_is_gone(project):
    project.write("work.py", """
        import os, pathlib, signal

        def train(trial):
            (trial.folder / "resume.txt").touch()
            trial.report({"loss": 1})
            if not (died := pathlib.Path("marks/died")).exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "function": "work:train"}, writable=["marks"])
    project.run()
    log = (project.open()["fit"].best.folder / "log.txt").read_text()
    assert "trial.folder is empty again" in log
    assert "checkpoint=True" in log


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: bytes(100) + data[100:]])
def test_a_functions_damaged_state_is_named_and_its_trial_starts_over(functions, damage):
    functions.pipeline(train("counting", params={"gated": True}, retries=0))
    open_gates(functions, "go-1", "go-2")
    run = functions.start_run()
    run.until((functions.gates / "at-0-3").exists)
    run.kill()
    file = functions.out / "workers" / "fit" / "0" / ".dasktrain" / "checkpoint.pkl"
    file.write_bytes(damage(file.read_bytes()))
    open_gates(functions, "go-3", "go-4")
    assert f"its checkpoint is damaged: {file}" in functions.run()
    assert functions.open()["fit"].best.load_model().read_text().split() == list("1234")


def test_a_trial_that_diverges_before_its_first_checkpoint_takes_a_lower_rate(project):
    project.write("m.py", """
        import torch

        def data():
            inputs = torch.randn(40, 2)
            return {"train": (inputs, inputs.sum(1))}
    """)  # fmt: skip
    trainer = {"epochs": 20, "optimizer": {"type": "sgd", "lr": 1000}}
    step = {"name": "fit", "type": "train", "data": "m:data", "trainer": trainer}
    project.pipeline(step | {"model": {"type": "mlp", "depth": 0}})
    assert "lower the learning rate" in project.run(status=1)
    assert project.open()["fit"].records[0].history
    assert "Starting" in project.run("--set", "steps.fit.trainer.optimizer.lr=0.01")
