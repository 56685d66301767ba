"""A trial goes on from exactly the files of its last checkpoint, or starts over and says why."""

import pytest

from dasktrain.core import events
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
    assert f"starts over: its checkpoint is damaged: {file} {damage}" in functions.run()
    assert functions.open()["fit"].best.load_model().read_text().split() == list("1234")
