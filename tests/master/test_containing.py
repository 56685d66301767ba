"""Whatever one trial does, only that trial fails. A machine's limits are named."""

import pytest

from tests.machines import small_disk
from tests.steps import grid, train

WORK = """
    import os, pathlib, shutil

    def deep(folder):
        (folder / "/".join(["x" * 200] * 15)).mkdir(parents=True)

    DEEDS = {
        "10**39": lambda trial: trial.report({"loss": 10**39}),
        "10**400": lambda trial: {"loss": 10**400},
        "epoch": lambda trial: trial.report({"loss": 1}, epoch=10**30),
        "self link": lambda trial: (trial.folder / "loop").symlink_to("loop"),
        "self link saved": lambda trial: [(trial.folder / "a").symlink_to("a"), trial.report({"loss": 1}, checkpoint=1)][1],
        "log folder": lambda trial: [(trial.folder / "log.txt").mkdir(), (trial.folder / "log.txt/a").touch()][1],
        "two logs": lambda trial: [(trial.folder / n).touch() for n in ("log.txt", "log.trial.txt")][1],
        "empty model": lambda trial: [(trial.folder / "m").mkdir(), trial.save_model(trial.folder / "m")][1],
        "deep": lambda trial: deep(trial.folder),
        "own folder": lambda trial: [(trial.folder / ".dasktrain").touch(), (trial.folder / "e").mkdir()][1],
        "float": lambda trial: {"loss": 1e300},
        "fork": lambda trial: (pid := os.fork()) and os.waitpid(pid, 0) and None or None,
        "pipe": lambda trial: os.mkfifo(trial.folder / "pipe"),
        "odd name": lambda trial: open(os.fsencode(trial.folder) + b"/\\xff\\n", "w").close(),
        "no folder": lambda trial: shutil.rmtree(trial.folder),
    }

    def do(trial):
        return DEEDS[trial.params["x"]](trial) or {"loss": 0}

    def chatter(trial):
        for _ in range(30_000):
            print("x" * 999)
"""
CAUSES = {
    "float": None,
    "10**39": "report its logarithm",
    "10**400": "report its logarithm",
    "epoch": "an epoch beyond",
    "self link": "loop cannot be read: it is a link that leads to itself",
    "self link saved": "a link that leads to itself",
    "log folder": "log.txt may only be a file",
    "two logs": "log.trial.txt, which is there too",
    "empty model": "holds no file",
    "deep": "bytes in its path",
    "own folder": ".dasktrain cannot be read",
    **dict.fromkeys(("fork", "pipe", "odd name", "no folder")),
}


def test_only_the_trial_fails_and_with_its_cause(project):
    project.write("work.py", WORK)
    project.pipeline(grid("", list(CAUSES)) | {"function": "work:do"})
    project.run()
    project.run()
    for record in project.open()["search"].records:
        cause = CAUSES[record.hps["params.x"]]
        assert (record.status, record.attempts) == ("error" if cause else "finished", 1), record
        assert cause is None or cause in record.message


def test_a_log_may_be_larger_than_the_scratch_space(project):
    project.write("work.py", WORK)
    project.pipeline(train("") | {"function": "work:chatter"})
    project.run(prefix=small_disk(project.base / "tmp", "16m"))
    assert (project.open()["fit"].best.folder / "log.txt").stat().st_size == 30_000_000


@pytest.mark.parametrize("limit", [24, 36])
def test_too_few_file_descriptors_give_one_message(functions, limit):
    functions.pipeline(train("quick", repeats=4))
    run = functions.start_run(cpus=4, prefix=["sh", "-c", f'ulimit -n {limit}; exec "$@"', "-"])
    run.process.wait(60)
    assert run.process.returncode in (1, 2)
    assert "Too many open files" in run.output
    assert "Traceback" not in run.output
    functions.run(prefix=["sh", "-c", f'ulimit -Sn {limit}; exec "$@"', "-"])
