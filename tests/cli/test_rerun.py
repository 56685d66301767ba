"""`dasktrain rerun`, of a trainer, a function and a command."""

import contextlib
import os
import pty
import select
import shutil
import subprocess

import pytest

from tests.harness import DASKTRAIN, PATIENCE, Project, files_of

NET = """
    import os
    import random

    import torch

    def data():
        inputs = torch.randn(40, 3)
        return {"train": (inputs, (inputs[:, 0] > 0).long())}

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(3, 2)

        def forward(self, x):
            clue = "trainer's local"
            assert "BREAK" not in os.environ  # as stored
            return super().forward(x) * 1.0

    def train(trial):
        clue = "function's local"
        for epoch in range(trial.restore() or 0, 3):
            assert "BREAK" not in os.environ  # as stored
            if epoch == 2 and trial.params.get("fails") and "MENDED" not in os.environ:
                raise RuntimeError("late")
            open("written.txt", "w").close()
            trial.report({"val_loss": random.random() * 1.0}, checkpoint=epoch + 1)
"""
SCRIPT = """
    import os, random, sys
    random.seed(sys.argv[1])
    clue = "command's local"
    assert "BREAK" not in os.environ  # as stored
    print("val_loss:", random.random() * 1.0)
"""
KINDS = ("trainer", "function", "command")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A finished run, after which each `* 1.0` of the project's code has become `* 2.0`."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("r"))) as project:
        files = [project.write("net.py", NET), project.write("script.py", SCRIPT)]
        trainer = {"model": "net:Net", "data": "net:data", "trainer": {"epochs": 2}}
        works = {
            "trainer": trainer,
            "function": {"function": "net:train"},
            "command": {"command": "python script.py {seed}"},
            "folds": trainer | {"folds": 2},
            "fused": trainer | {"trainer": {"epochs": 2, "fuse": 2}, "repeats": 2},
            "failing": {"function": "net:train", "params": {"fails": True}, "allow_failures": True},
        }
        common = {"type": "train", "from": None, "objectives": {"val_loss": "min"}}
        steps = [{"name": name, **common, **work} for name, work in works.items()]
        steps.insert(1, {"name": "test", "type": "evaluate"})
        del steps[-1]["allow_failures"]
        project.pipeline(*steps)
        project.said = project.run(status=1)
        for file in files:
            file.write_text(
                "\n\n" + file.read_text().replace("* 1.0", "* 2.0").replace("as stored", "edited")
            )
        before = files_of(project.out), files_of(project.folder)
        yield project
        assert (files_of(project.out), files_of(project.folder)) == before


def scores_in(said):
    return next(line.split()[1:] for line in said.splitlines() if line.startswith("val_loss  "))


@pytest.mark.parametrize("step", [*KINDS, "test", "folds", "fused"])
def test_it_gives_the_recorded_score_after_an_edit(done, step):
    said = done.cli("rerun", done.out, step, 0)
    assert scores_in(said) == [f"{done.open()[step].records[0].performance['val_loss']:.8g}"] * 2
    assert "The objectives equal the record" in said


@pytest.mark.parametrize("step", KINDS)
def test_current_code_gives_another_score(done, step):
    said = done.cli("rerun", done.out, step, 0, "--current-code")
    assert len(set(scores_in(said))) == 2 and "differ from the record" in said


def test_a_failed_trial_fails_again_or_goes_on_from_its_checkpoint(done):
    assert f"To debug: dasktrain rerun {done.out} failing 0 --pdb" in done.said
    said = done.cli("rerun", done.out, "failing", 0, status=1)
    assert "epoch 1:" in said and "RuntimeError: late" in said
    said = done.cli("rerun", done.out, "failing", 0, "--from-checkpoint", env={"MENDED": "1"})
    assert "epoch 2:" not in said and "epoch 3:" in said and "equal" not in said
    said = done.cli("rerun", done.out, "failing", 0, env={"MENDED": "1"})
    assert "is failed, so at epoch 2" in said and "equal the record" in said


class Terminal:
    def __init__(self, project, *arguments, **variables):
        self._own, theirs = pty.openpty()
        argv = ["setsid", "--ctty", "--wait", *DASKTRAIN, *map(str, arguments)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(argv, env=project.env | variables, **streams)
        os.close(theirs)

    def until(self, end):
        text = b""
        while end.encode() not in text:
            assert select.select([self._own], [], [], PATIENCE)[0], text
            text += os.read(self._own, 4096)
        return text.decode()

    def type(self, keys, until="(Pdb) "):
        os.write(self._own, keys.encode())
        return self.until(until)


@pytest.mark.parametrize("step", KINDS)
def test_pdb_stops_at_the_exception_in_a_terminal(done, step):
    terminal = Terminal(done, "rerun", done.out, step, 0, "--pdb", BREAK="1")
    assert '-> assert "BREAK" not in os.environ  # as stored' in terminal.until("(Pdb) ")
    assert f"{step}'s local" in terminal.type("p clue\n")
    assert "KeyboardInterrupt" in terminal.type("typo\x03", until="--\r\n(Pdb) ")
    assert f"{step}'s local" in terminal.type("\x1b[A\n", until='local"\r\n(Pdb) ')
    terminal.type("q\n", until=f"{step} #0 failed")
    assert terminal.process.wait(PATIENCE) == 1
    done.assert_no_process_is_left()


def test_a_breakpoint_stops_and_ctrl_c_leaves_no_process(project):
    project.write(
        "work.py",
        "def train(trial):\n    clue = 6 * 7\n    breakpoint()\n    print('on')\n    input()\n",
    )
    project.pipeline({"name": "fit", "type": "train", "function": "work:train"})
    assert "To debug" in project.run(status=1)
    shutil.rmtree(project.folder)
    terminal = Terminal(project, "rerun", project.out, "fit", 0)
    terminal.until("(Pdb) ")
    assert "42" in terminal.type("p clue\n")
    terminal.type("c\n", until="on\r\n")
    terminal.type("\x03", until="^C")
    assert terminal.process.wait(PATIENCE) == 130
    project.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["trainr", 0], 'did you mean "trainer"'), (["trainer", 5], "has no trial 5"), (["command", 0, "--from-checkpoint"], "has no checkpoint")],
)  # fmt: skip
def test_what_cannot_be_rerun_is_refused(done, arguments, cause):
    assert cause in done.cli("rerun", done.out, *arguments, status=2)
