"""Fused trials in real runs, with real kills."""

import csv
import signal

import pytest
import torch

from dasktrain.core.state import events
from tests.harness import result_of
from tests.training.samples import write_table

CODE = """
    import os
    import signal
    import time
    from pathlib import Path

    import torch
    from torch import nn

    from dasktrain import stop_signal

    def data():
        inputs = torch.randn(150, 7)
        labels = (inputs[:, 0] > 0).long()
        return {"train": (inputs[:120], labels[:120]), "val": (inputs[120:], labels[120:])}

    def net(width=13):
        layers = (nn.Linear(7, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.2))
        return nn.Sequential(*layers, nn.Linear(width, 2))

    def dumps(outputs, targets):
        torch.save(outputs, "out/last.pt")
        return 0.0

    class Gate(torch.optim.lr_scheduler.LRScheduler):
        '''After epoch 3, it does as `does` says, and then waits while the file HOLD names exists.'''

        def __init__(self, optimizer, does="nothing"):
            self.does = does
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch == 3 and self.does == "die":
                os.kill(os.getpid(), signal.SIGSEGV)
            if self.last_epoch == 3 and self.does == "raise":
                print("about to raise")
                raise KeyError("its own fault")
            while self.last_epoch == 3 and Path(os.environ.get("HOLD", "none")).exists():
                Path(os.environ["HOLD"] + ".reached").touch()
                if stop_signal.has_come():
                    break
                time.sleep(0.02)
            return self.base_lrs
"""
TRAINER = {"fuse": 4, "epochs": 6, "checkpoint_seconds": 0, "scheduler": "net:Gate"}
RATES = {"trainer.optimizer.lr": {"loguniform": [0.001, 0.1]}}


@pytest.fixture
def fused(project):
    project.write("net.py", CODE)
    project.hold = project.base / "hold"
    project.env["HOLD"] = str(project.hold)
    return project


def pipeline(project, *steps):
    project.pipeline(*steps, defaults={"model": "net:net", "data": "net:data", "trainer": TRAINER})


def elsewhere(project, name):
    project.out = project.base / "runs" / name


def start_and_hold(project, **options):
    reached = project.base / "hold.reached"
    reached.unlink(missing_ok=True)
    project.hold.touch()
    run = project.start_run(**options)
    run.until(reached.exists)
    return run


def test_the_bits_are_the_same_on_one_slot_or_two_and_after_any_kill(fused):
    space = RATES | {"model.width": {"choice": [9, 13]}}
    search = {"name": "search", "type": "search", "trials": 14, "space": space, "keep": "all"}
    pipeline(fused, search | {"retries": 0}, {"name": "test", "type": "evaluate"})
    fused.run(cpus=1)
    expected = result_of(fused.out)
    assert len(set(expected.values())) >= 14

    elsewhere(fused, "broken")
    start_and_hold(fused).kill()
    fused.assert_no_process_is_left()
    run = start_and_hold(fused, cpus=1)
    run.runners()[0].kill()
    run.until_it_says("trials failed, and is retried in halves: its process was killed")
    run.kill()
    fused.assert_no_process_is_left()
    fused.hold.unlink()
    fused.run()

    assert result_of(fused.out) == expected
    records = fused.open()["search"].records
    assert records[0].attempts > 2
    assert any("from step 8 ---" in (each.folder / "log.txt").read_text() for each in records)
    assert records[0].load_model()(torch.zeros(2, 7)).shape == (2, 2)


def test_after_sigterm_each_trial_goes_on_from_the_epoch_that_it_was_in(fused):
    settings = {"trainer": {"checkpoint_seconds": 1000}}
    pipeline(fused, {"name": "train", "type": "train", "repeats": 4, **settings})
    run = start_and_hold(fused)
    run.signal(signal.SIGTERM)
    run.ends(143)
    fused.hold.unlink()
    assert [each.epoch for each in fused.events("train", events.CheckpointSaved)] == [3] * 4

    fused.run()

    assert len(fused.events("train", events.Reported)) == 4 * 6
    resumed = result_of(fused.out)
    elsewhere(fused, "whole")
    fused.run()
    assert result_of(fused.out) == resumed


def test_a_nan_an_exception_and_a_crash_cost_no_neighbour_its_result_or_its_retries(fused):
    def unit(name, **trainer):
        return {"name": name, "seed": 1, "trainer": trainer}

    sound = [unit(f"rate {rate}", optimizer={"lr": rate}) for rate in (0.001, 0.01, 0.1)]
    bad = [
        unit("nan", optimizer={"lr": 1e30}),
        *(unit(does, scheduler={"type": "net:Gate", "does": does}) for does in ("raise", "die")),
    ]
    step = {"name": "train", "type": "train", "retries": 0, "allow_failures": True}
    pipeline(fused, step | {"units": [*sound, *bad], "trainer": {"fuse": 6}})
    fused.run(cpus=1)
    *neighbours, nan, raised, died = fused.open()["train"].records

    assert [each.status for each in (nan, raised, died)] == ["error"] * 3
    assert "the training loss is not finite" in nan.message
    assert "KeyError: 'its own fault'" in raised.message
    assert "SIGSEGV" in died.message
    assert "about to raise" in (raised.folder / "log.txt").read_text()
    assert "about to raise" not in (neighbours[0].folder / "log.txt").read_text()
    assert {each.loss for each in fused.events("train", events.AttemptLost)} == {"blameless"}

    elsewhere(fused, "calm")
    pipeline(fused, step | {"units": sound, "trainer": {"fuse": 6}})
    fused.run(cpus=1)
    for one, calm in zip(neighbours, fused.open()["train"].records, strict=True):
        assert one.history == calm.history
        assert one.weights_path.read_bytes() == calm.weights_path.read_bytes()


def test_an_error_of_the_whole_step_is_traced_to_its_trial(fused):
    """This loss raises on a NaN, in the one call that serves all places."""
    fused.write("net.py", CODE + """
    def yes_or_no():
        return {name: (x, y.float()) for name, (x, y) in data().items()}

    def probability():
        return nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 5), nn.Linear(5, 1), nn.Sigmoid())
    """)  # fmt: skip
    units = [{"name": str(lr), "trainer": {"optimizer": {"lr": lr}}} for lr in (0.1, 1e30, 0.01)]
    keys = {"model": "net:probability", "data": "net:yes_or_no", "trainer": {"loss": "bce"}}
    pipeline(fused, {"name": "a", "type": "train", "units": units, "allow_failures": True, **keys})

    assert "is retried in halves" in fused.run(cpus=1)

    records = fused.open()["a"].records
    assert [each.status for each in records] == ["finished", "error", "finished"]
    assert "between 0 and 1" in records[1].message


@pytest.mark.parametrize("pause", [False, True])
def test_a_pruned_trial_gives_its_place_to_the_next_at_once(fused, pause):
    pruner = {"type": "asha", "pause": pause}
    search = {"name": "search", "type": "search", "trials": 30, "space": RATES, "pruner": pruner}
    pipeline(fused, search | {"trainer": {"epochs": 9}})
    fused.run(cpus=1)

    records = fused.open()["search"].records
    assert {each.status for each in records} == {"finished", "pruned"}
    for record in records:
        assert [row["epoch"] for row in record.history] == [*range(1, len(record.history) + 1)]
        with (record.folder / "history.csv").open() as file:
            assert len(list(csv.DictReader(file))) == len(record.history)
    found = fused.events("search", (events.AttemptStarted, events.Reported))
    last_start = [each.number for each in found].index(29)
    is_report = "".join("r" if isinstance(e, events.Reported) else " " for e in found[:last_start])
    assert {len(reports) % 4 for reports in is_report.split()} == {0}, "an epoch had an empty place"


def test_the_folds_of_a_table_share_one_stack_though_their_targets_are_scaled_apart(project):
    rows = [[n % 7, n % 5, 1000 + 30 * (n % 7) - 10 * (n % 5) + n / 100] for n in range(61)]
    write_table(project.folder / "table.csv", [["a", "b", "y"], *rows])
    table = {"type": "csv", "path": "table.csv", "target": "y"}
    keys = {"model": {"type": "mlp", "width": 9}, "data": table}

    def step(name, fuse):
        trainer = {"fuse": fuse, "epochs": 3, "batch_size": 8, "scale_targets": True}
        alone = {"from": None, "seed": 1, "folds": 4, "trainer": trainer}
        return {"name": name, "type": "train", **keys, **alone}

    project.pipeline(step("fused", 4), step("plain", 1))
    project.run()

    run = project.open()
    assert run["fused"].best.performance == pytest.approx(run["plain"].best.performance, rel=1e-3)
    assert len({each.slot for each in project.events("fused", events.AttemptStarted)}) == 1
    logs = [path.read_text() for path in (project.out / "workers/fused").rglob("log.txt")]
    assert len(logs) >= 4 and not any("trains apart" in log for log in logs)


def test_one_trial_of_a_group_can_be_stopped(fused):
    pipeline(fused, {"name": "train", "type": "train", "repeats": 5})
    run = start_and_hold(fused, cpus=1)
    fused.cli("stop", fused.out, "train", "1")
    fused.hold.unlink()
    run.ends()

    records = fused.open()["train"].records
    assert [each.status for each in records] == ["finished", "stopped", *["finished"] * 3]
    assert {each.attempts for each in records} == {1}


def test_an_optimizer_that_cannot_be_fused_is_refused_before_the_run(fused):
    pipeline(fused, {"name": "train", "type": "train", "trainer": {"optimizer": "rmsprop"}})

    assert '"rmsprop" cannot be fused; use adam' in fused.run(status=2)


def test_a_file_that_a_groups_trials_would_share_is_refused_unless_it_is_writable(fused):
    fused.write("out/notes.txt", "")
    trainer = TRAINER | {"metrics": ["net:dumps"]}
    step = {"name": "fit", "type": "train", "model": "net:net", "data": "net:data", "repeats": 2}
    fused.pipeline(step | {"trainer": trainer})
    fused.run(status=1)
    assert "trials write out/last.pt" in fused.open()["fit"].message
    elsewhere(fused, "shared")
    fused.pipeline(step | {"trainer": trainer}, writable=["out"])
    fused.run()
    assert [record.status for record in fused.open()["fit"].records] == ["finished"] * 2
