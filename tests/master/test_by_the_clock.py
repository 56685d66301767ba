"""Real runs that go on at a rung, measure their costs, keep a time budget and learn from others."""

import shutil

import pytest

from dasktrain.core.state import events
from tests.harness import wait_until

WORK = """
    import os, time

    def train(trial):
        time.sleep(trial.params.get("loading", 0))
        for epoch in range((trial.restore() or 0) + 1, 11):
            time.sleep(trial.params.get("epoch", 0))
            loss = abs(trial.params["x"] - 0.3) + 1 / epoch
            trial.report({"loss": loss, "pid": os.getpid()}, checkpoint=epoch, last=epoch == 10)
"""
SCRIPT = """
    import argparse, os, pathlib

    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    x, saved = parser.parse_args().x, pathlib.Path("last")
    for epoch in range(int(saved.read_text()) + 1 if saved.exists() else 1, 11):
        print(f"epoch {epoch}/10 loss: {abs(x - 0.3) + 1 / epoch} pid: {os.getpid()}")
        saved.write_text(str(epoch))
"""
FUNCTION = {"function": "work:train"}
COMMAND = {"command": {"run": "python script.py", "checkpoint": "last"}}


@pytest.fixture
def work(project):
    project.write("work.py", WORK)
    project.write("script.py", SCRIPT)
    return project


def search(**keys):
    step = {"name": "s", "type": "search", "objectives": {"loss": "min"}}
    return step | {"space": {"params.x": {"uniform": [0, 1]}}} | keys


def grid(*values, **keys):
    return search(sampler="grid", space={"params.x": {"choice": list(values)}}, **keys)


@pytest.mark.parametrize("kind", [FUNCTION, COMMAND], ids=["function", "command"])
def test_a_trial_that_is_promoted_at_once_stays_in_its_process(work, kind):
    work.pipeline(grid(0.9, 0.8, 0.3, pruner={"type": "asha", "pause": True}, **kind))
    work.run(cpus=1)
    best = work.open()["s"].best
    assert (best.hps, best.attempts, len(best.history)) == ({"params.x": 0.3}, 1, 10)
    assert len({row["pid"] for row in best.history}) == 1


def test_a_trainer_of_several_processes_pauses_and_finishes(project):
    project.write(
        "net.py",
        """
        import torch

        def net():
            return torch.nn.Linear(2, 1)

        def data():
            rows = torch.utils.data.TensorDataset(torch.eye(2).repeat(8, 1), torch.ones(16, 1))
            return {"train": rows, "val": rows}
        """,
    )
    trainer = {"epochs": 2, "batch_size": 4, "processes": 2, "loss": "mse"}
    step = {"name": "s", "type": "search", "model": "net:net", "data": "net:data", "trials": 1}
    step |= {"space": {"trainer.optimizer.lr": {"choice": [0.1]}}, "trainer": trainer}
    project.pipeline(step | {"pruner": "auto"})
    project.run()
    best = project.open()["s"].best
    assert (best.attempts, len(best.history)) == (2, 2)


def test_slow_starts_end_the_pausing_also_after_a_kill(work):
    params = {"loading": 1.5, "epoch": 0.01}
    work.pipeline(grid(0.5, 0.4, 0.9, 0.8, 0.3, 0.7, pruner="auto", params=params, **FUNCTION))
    run = work.start_run(cpus=1)
    wait_until(lambda: work.events("s", events.PrunedAtRung))
    run.kill()
    assert "trials no longer pause" in work.run(cpus=1)
    records = work.open()["s"].records
    finished = [record.hps["params.x"] for record in records if record.status == "finished"]
    assert finished == [0.5, 0.4, 0.3]
    assert not work.events("s", events.TrialPaused)
    assert work.events("s", events.CostsMeasured)[-1].start > 1


def test_a_time_budget_ends_with_a_finished_trial_that_has_led(work):
    work.pipeline(search(pruner="auto", time_budget=8, params={"epoch": 0.1}, **FUNCTION))
    work.run()
    step = work.open()["s"]
    assert len(step.best.history) == 10
    assert step.best.history[0]["loss"] <= step.records[0].history[0]["loss"]
    assert work.events("s", events.CostsMeasured)[-1].epoch >= 0.07


def test_a_search_learns_from_a_run_that_may_then_be_deleted(work):
    work.pipeline(search(trials=8, **FUNCTION))
    work.run()
    best = work.open()["s"].best.hps
    earlier = work.folder / "runs" / "old run"
    shutil.move(work.out, earlier)
    work.pipeline(search(name="t", trials=1, learn_from="runs/old run", **FUNCTION), seed=1)
    assert "t: learns from 8 trials of runs/old run" in work.run()
    assert [record.hps for record in work.open()["t"].records] == [best]
    shutil.rmtree(earlier)
    work.cli("set", work.out, "steps.t.trials=2")
    work.cli("resume", work.out)
    assert len(work.open()["t"].records) == 2
    assert "cannot learn_from runs/old run" in work.run("--redo", "t", status=2)
    assert len(work.open()["t"].records) == 2


def test_a_run_that_cannot_guide_is_refused_before_anything_is_stored(work):
    work.pipeline(grid(0.5, name="a", **FUNCTION), grid(0.6, name="b", **FUNCTION))
    work.run()
    shutil.move(work.out, work.folder / "runs" / "old")
    for name, space, cause in (
        ("runs/none", {}, "does not exist"),
        ("runs/old", {}, "write RUN:STEP"),
        ("runs/old:a", {"params.x": {"uniform": [0.55, 1]}}, "none of its trials lies in"),
        ("runs/old:b", {"params.y": {"uniform": [0, 1]}}, "none of this step's keys"),
    ):
        step = search(trials=1, learn_from=name, **FUNCTION)
        work.pipeline(step | {"space": space or step["space"]})
        assert cause in work.cli("check", work.file, status=2)
    assert "none of this step's keys" in work.run(status=2)
    assert not work.out.exists()
