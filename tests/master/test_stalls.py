"""`stall` in real runs: trials that hang, and trials that only seem to."""

import json
import signal
import sys
import time

import pytest

from dasktrain.core.state import events
from tests.nodes.test_gangs import WORK, step

STALL = 4
CODE = """
    import ctypes, os, signal, subprocess, sys, threading, time
    from pathlib import Path
    import gates

    def idle_thread():
        time.sleep(1000)

    def deadlock():
        '''Blocks in C with the GIL, where no signal ends the wait.'''
        threading.Thread(target=idle_thread, daemon=True).start()
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    def epochs(first, is_resumed):
        for epoch in range(first + 1, 4):
            if epoch == 3 and not is_resumed:
                deadlock()
            gates.note(epoch)
            yield epoch

    def function(trial):
        for epoch in epochs(trial.restore() or 0, trial.restore()):
            trial.report({"loss": 1 / epoch}, checkpoint=epoch)

    def always(trial):
        subprocess.Popen(["sleep", "1000", "0"])
        deadlock()

    def saves(trial):
        gates.hold("before")
        trial.report({"loss": 1.0}, checkpoint=1)
        trial.report({"loss": 0.5}, checkpoint=2)

    def prints(trial):
        for _ in range(40):
            print(".", end="")
            time.sleep(0.2)

    def held(trial):
        trial.report({"loss": 1.0}, checkpoint=1)
        gates.hold("held")

    if __name__ == "__main__":
        last = Path("last.txt")
        for epoch in epochs(int(last.read_text()) if last.exists() else 0, last.exists()):
            print(f"epoch {epoch} loss: {1 / epoch}")
            last.write_text(str(epoch))
            while epoch == 2 and not (gates.FOLDER / "saved").exists():
                print("waiting")
                time.sleep(0.1)
"""
NET = """
    import time
    import torch
    import gates

    def data():
        inputs = torch.randn(80, 2)
        return {name: (inputs, inputs[:, :1]) for name in ("train", "val")}

    class Slow(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 1)

        def forward(self, inputs):
            time.sleep(0.4)
            return super().forward(inputs)

    def net():
        return torch.nn.Linear(2, 1)

    class Gate(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            if self.last_epoch == 3:
                gates.hold("fused")
            return self.base_lrs
"""


@pytest.fixture
def hangs(project, gates):
    project.write("hangs.py", CODE)
    project.write("net.py", NET)
    return project


def fit(**keys):
    return {"name": "fit", "type": "train", "stall": STALL, **keys}


def log_of(project, number=0):
    return (project.out / "workers" / "fit" / str(number) / "log.txt").read_text()


def losses(project):
    return project.events("fit", events.AttemptLost)


@pytest.mark.parametrize("kind", ["function", "script"])
def test_a_trial_stuck_in_c_shows_its_threads_and_resumes(hangs, gates, kind):
    # The shell stands between the runner and Python, and hides what Python prints as errors.
    run = ["sh", "-c", "python hangs.py 2>/dev/null; exit $?"]
    script = {"command": {"run": run, "args": "none", "checkpoint": "last.txt"}}
    work = script if kind == "script" else {"function": "hangs:function"}
    notify = ["sh", "-c", 'cat >> "$GATES/told"']
    hangs.pipeline(fit(**work, objectives={"loss": "min"}), notify=notify)
    run = hangs.start_run()
    gates.saved(run, "fit", 0, 2)
    (gates.folder / "saved").touch()
    assert "fit #0 will resume: it stalled" in run.ends()
    assert gates.notes == ["1", "2", "3"]
    before, after = log_of(hangs).split("--- attempt 2")
    assert "in deadlock\n" in before and "in idle_thread\n" in before
    assert "fork_server.py" not in before
    assert "from epoch 2" in after
    hangs.assert_no_process_is_left()
    told = map(json.loads, (gates.folder / "told").read_text().splitlines())
    assert sorted(each["event"] for each in told) == ["finished", "stalled"]


def test_a_trial_that_always_hangs_uses_up_its_retries(hangs):
    hangs.pipeline(fit(function="hangs:always", retries=1))
    assert "it stalled" in hangs.run(status=1)
    assert log_of(hangs).count("in deadlock\n") == log_of(hangs).count(": sleep 1000 0\n") == 2
    hangs.assert_no_process_is_left()


def test_output_is_not_silence(hangs):
    hangs.pipeline(fit(function="hangs:prints", retries=0))
    hangs.run()
    assert not losses(hangs)


def test_waiting_for_a_suspended_master_is_not_silence(hangs, gates):
    gates.hold("before")
    hangs.pipeline(fit(function="hangs:saves", retries=0))
    master = hangs.start_master()
    hangs.start_worker()
    gates.reached(master, "before")
    master.signal(signal.SIGSTOP)
    gates.release("before")
    time.sleep(2 * STALL)  # the passing of time is what is tested
    master.signal(signal.SIGCONT)
    master.ends()
    assert not losses(hangs)


def test_status_tells_of_a_silence_and_set_then_restarts_the_trial(hangs, gates):
    gates.hold("held")
    hangs.pipeline(fit(function="hangs:held", stall=None))
    code = (
        "import sys; from dasktrain.master import silences; from dasktrain.worker import watchdog;"
        "silences._LEAST_UNUSUAL_SECONDS = 1; watchdog._LONGEST_TICK_SECONDS = 0.25;"
        "import dasktrain.__main__"
    )
    run = hangs.spawn([sys.executable, "-c", code, "run", hangs.file, "--out", hangs.out])
    gates.reached(run, "held")
    run.until(lambda: hangs.events("fit", events.SilenceSeen), "the silence")
    status = hangs.cli("status", hangs.out)
    assert "epoch 1, silent for " in status and " left" not in status
    assert not losses(hangs)
    hangs.cli("set", hangs.out, f"steps.fit.stall={STALL}")
    run.until(lambda: losses(hangs), "the stall")
    gates.release("held")
    run.ends()
    assert "in hold\n" in log_of(hangs)


def test_the_trainer_is_not_stalled_within_a_long_epoch_or_validation(hangs):
    trainer = {"epochs": 1, "batch_size": 4, "loss": "mse"}
    hangs.pipeline(fit(model="net:Slow", data="net:data", trainer=trainer, stall=5, retries=0))
    hangs.run()
    assert not losses(hangs)


def test_a_fused_group_that_hangs_is_retried_from_its_checkpoints(hangs, gates):
    gates.hold("fused")
    trainer = {"epochs": 4, "loss": "mse", "fuse": 2, "scheduler": "net:Gate"}
    trainer |= {"checkpoint_seconds": 0}
    hangs.pipeline(
        fit(model="net:net", data="net:data", trainer=trainer, repeats=2, stall=None, retries=9)
    )
    run = hangs.start_run(cpus=1)
    gates.reached(run, "fused")
    hangs.cli("set", hangs.out, f"steps.fit.stall={STALL}")
    run.until(lambda: losses(hangs), "the stall")
    gates.release("fused")
    hangs.cli("set", hangs.out, "steps.fit.stall=null")
    assert "is retried in halves: it stalled" in run.ends()
    for number in (0, 1):
        assert "in get_lr\n" in log_of(hangs, number)
        assert "from step " in log_of(hangs, number)


@pytest.mark.parametrize(("kind", "nodes"), [("trainer", 1), ("trainer", 2), ("script", 2)])
def test_a_hung_rank_shows_its_stack_and_the_trial_resumes(project, gates, kind, nodes):
    project.copy("tests/sample_projects/ranks")
    held = f"{kind}-3-{nodes - 1}"
    gates.hold(held)
    project.pipeline(step("fit", **WORK[kind], resources={"nodes": nodes}, retries=9))
    master = project.start_master()
    for _ in range(nodes):
        project.start_worker()
    gates.reached(master, held)
    gates.saved(master, "fit", 0, 2)
    project.cli("set", project.out, f"steps.fit.stall={STALL}")
    master.until(lambda: losses(project), "the stall")
    project.cli("set", project.out, "steps.fit.stall=null")
    gates.release(held)
    master.ends()
    assert "it stalled" in losses(project)[0].message
    before, after = log_of(project).split("--- attempt 2")
    assert "in hold\n" in before
    assert before.count("dasktrain: it stalled") == nodes
    assert "from the start" not in after


LIGHTNING = """
    import time
    import lightning, torch
    from dasktrain.lightning import TrialCallback

    class Slow(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            time.sleep(0.4)
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.optim.SGD(Slow().parameters())  # it imports for seconds

    def train(trial):
        rows = torch.utils.data.DataLoader(torch.ones(20, 1))
        quiet = {"logger": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=1, callbacks=[TrialCallback(trial)], **quiet).fit(Slow(), rows, rows)
"""


def test_lightning_is_not_stalled_within_a_long_epoch_or_validation(hangs):
    pytest.importorskip("lightning")
    hangs.write("slow.py", LIGHTNING)
    hangs.pipeline(fit(function="slow:train", stall=5, retries=0))
    hangs.run()
    assert not losses(hangs)
