"""Command trials in real runs: their folders, their ends, and the steps around them."""

import json
import re
import shutil

import pytest

from tests.harness import files_of
from tests.machines import start_on_a_far_node
from tests.scripts.test_resuming import ARGPARSE


def search(command, values, **keys):
    step = {"name": "s", "type": "search", "command": command, "sampler": "grid"}
    return step | {"space": {"params.x": {"choice": values}}, "objectives": {"val_loss": "min"}, **keys}  # fmt: skip


WRITER = """
    import os, pathlib, shutil, subprocess, sys
    import gates

    x = sys.argv[1].removeprefix("--x=")
    assert sys.argv[2:] == [] and not os.path.exists("many/model.txt")
    seen = [open(name).read()[:3] for name in ("small.txt", "large.bin", "many/7.txt", "../beside.txt")]
    assert seen == ["old"] * 4, seen
    for name in ("small.txt", "large.bin", "many/7.txt", "many/new.txt", "many/model.txt", "log.txt", "other/3.txt"):
        pathlib.Path(name).write_text(x)
    with open("appended.bin", "a") as file:
        file.write(x)
    os.remove("other/4.txt")
    os.rename("other/5.txt", "other/moved.txt")
    shutil.rmtree("gone")
    subprocess.run(["sh", "-c", 'printf %s "$0" > out/old.txt; printf %s "$0" > out/new.txt', x], check=True)
    (pathlib.Path("resolved").resolve() / "1.txt").write_text(x)
    os.truncate("cut.bin", 0)
    for name in ("../stray.txt", "../beside.txt", "../saved/best.txt"):
        pathlib.Path(name).write_text(x)
    os.makedirs("../data/raw", exist_ok=True)
    gates.hold(len(x))
    assert {open(name).read() for name in ("small.txt", "many/new.txt", "out/new.txt", "../saved/best.txt")} == {x}
    print("val_loss: 1")
"""


def test_trials_at_once_share_no_file_and_leave_the_project_as_it_was(project, gates):
    project.write("writer.py", WRITER)
    many = [
        f"{folder}/{n}.txt" for folder in ("many", "other", "gone", "resolved") for n in range(150)
    ]
    beside = ["../beside.txt", "../saved/best.txt", "../data/raw/rows"]
    for name in ("small.txt", "many/model.txt", "out/old.txt", *beside, *many):
        project.write(name, "old")
    for name in ("large.bin", "appended.bin", "cut.bin"):
        project.write(name, "old" * 10**6)
    texts = ["a b; $HOME", "{seed} 'q\" *"]
    project.pipeline(
        search({"run": "python writer.py", "model": "many/model.txt"}, texts, keep="all")
    )
    before = files_of(project.folder)
    gates.hold(*map(len, texts))
    master = project.start_run()
    for text in texts:
        gates.reached(master, len(text))
    gates.release(*map(len, texts))
    master.ends()
    assert files_of(project.folder) == before
    assert {(project.folder / name).read_text() for name in beside} == {"old"}
    own = ["resolved/1.txt", "large.bin", "log.trial.txt", "many/7.txt", "many/model.txt", "many/new.txt", "other/3.txt", "out/new.txt", "out/old.txt", "small.txt"]  # fmt: skip
    own += [f"dasktrain-parent/{name}.txt" for name in ("stray", "beside", "saved/best")]
    for record, text in zip(project.open()["s"].records, texts, strict=True):
        kept = {str(file.relative_to(record.folder)): file.read_text() for file in record.files}
        del kept["log.txt"]
        assert kept.pop("cut.bin") == ""
        assert kept.pop("other/moved.txt") == "old"
        assert kept.pop("appended.bin") == "old" * 10**6 + text
        assert kept == dict.fromkeys(own, text)


def test_torch_save_does_not_write_through_a_link(project):
    project.write("weights.pt", "old" * 10**6)
    project.write("t.py", "import torch; torch.save(torch.ones(1), 'weights.pt')")
    project.pipeline({"name": "fit", "type": "train", "command": "python t.py"})
    project.run()
    assert (project.folder / "weights.pt").read_text() == "old" * 10**6
    assert (project.open()["fit"].best.folder / "weights.pt").read_bytes()[:2] == b"PK"


def test_a_far_node_has_the_projects_programs_named_files_and_empty_folders(project):
    project.write("bin/go", "#!/bin/sh\nbin/cat $1 data/big.txt | head -c 30 > empty/seen; python -c 'print(\"n=1\")'")  # fmt: skip
    (project.folder / "bin/go").chmod(0o755)
    shutil.copy("/bin/cat", project.folder / "bin")
    (project.folder / "empty").mkdir()
    project.write("base.txt", "named ")
    project.write("data/big.txt", "listed" + " " * 2**21 + ".")
    project.pipeline({"name": "fit", "type": "train", "command": "bin/go base.txt"}, files=["data"])
    master, _ = start_on_a_far_node(project)
    master.ends()
    best = project.open()["fit"].best
    assert ((best.folder / "empty/seen").read_text().split(), best.performance) == (["named", "listed"], {"n": 1})  # fmt: skip


def test_each_way_of_ending_is_recorded_with_its_cause(project):
    project.write("t.py", """
        import os, signal, subprocess, sys

        print("Validation loss 0.5, acc=0.9")
        if "raise" in sys.argv:
            raise ValueError("the user's mistake")
        if "die" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        if "daemon" in sys.argv:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("loss: 1")
    """)  # fmt: skip
    commands = {
        "daemon": "python t.py daemon",
        "raise": "python t.py raise",
        "die": "python t.py die",
        "shell": ["env", "A=1", "sh", "-c", "python t.py die; exit $?"],
        "silent": "python t.py",
        "twice": "echo Train: loss=1 Val: loss=2",
        "pattern": {"run": "python t.py", "patterns": {"loss": r"valid loss (\S+)"}},
        "file": {"run": "python t.py", "metrics_file": "m.jsonl"},
        "model": {"run": ["sh", "-c", "echo loss=1 | tee other.pt"], "model": "best.pt"},
        "chosen": {"run": "{params.program}"},
    }
    units = [{"name": name, "command": command} for name, command in commands.items()]
    units[-1]["params"] = {"program": "no-such-program"}
    project.pipeline({"name": "fit", "type": "train", "units": units, "allow_failures": True, "objectives": {"loss": "min"}})  # fmt: skip
    said = project.run()
    project.assert_no_process_is_left()
    messages = {record.unit: record.message for record in project.open()["fit"].records}
    assert messages.pop("daemon") is None
    expected = {
        "raise": r"exit status 1\..*Validation loss 0\.5.*ValueError: the user's mistake",
        "die": r"killed by SIGKILL.*tried 2 times",
        "shell": r"killed by SIGKILL.*tried 2 times",
        "silent": r'\| Validation loss 0\.5.*lacks "loss: NUMBER".*metrics seen are: acc',
        "twice": r'lacks a line that gives "loss" only once',
        "pattern": r"\| Validation loss 0\.5.*pattern 'valid loss \(\\S\+\)'",
        "file": r"m\.jsonl is empty or missing",
        "model": r'no model at "best\.pt"; it made other\.pt',
        "chosen": r'no program "no-such-program" in any of /',
    }
    for name, pattern in expected.items():
        assert re.search(pattern, messages[name], re.DOTALL), messages[name]
    assert "#1 failed: ValueError: the user's mistake" in said


@pytest.mark.parametrize(
    ("command", "said"),
    [("pyhton train.py", 'no program "pyhton" in any of /'), ("train.py", 'write "python train.py"'), ("python trian.py", 'did you mean "train.py"')],
)  # fmt: skip
def test_a_missing_program_is_refused_before_anything_runs(scripts, command, said):
    scripts.pipeline(search(command, [1]))
    assert said in scripts.cli("check", scripts.file, status=2)


def test_pruning_sends_sigterm_and_then_sigkill(project, gates):
    project.write("t.py", """
        import signal, sys, gates

        x = float(sys.argv[1].removeprefix("--x="))
        signal.signal(signal.SIGTERM, lambda *_: (gates.note("asked"), print("val_loss: 0")))
        print(f"val_loss: {x}")
        gates.hold(x)
        print("val_loss: 0.5")
    """)  # fmt: skip
    project.pipeline(search(["sh", "-c", 'python t.py "$0"; true'], [1, 2], pruner="asha"), grace=1)
    gates.hold(2.0)
    project.run(cpus=1)
    project.assert_no_process_is_left()
    pruned = project.open()["s"].records[1]
    assert (pruned.status, pruned.performance, gates.notes) == (
        "pruned",
        {"val_loss": 2},
        ["asked"],
    )


def test_later_steps_smoke_update_reuse_and_export(scripts, gates):
    scripts.write("score.py", "import json, sys; print(json.load(open(sys.argv[1])))")
    longer = {"name": "longer", "type": "train", "params": {"epochs": 5}, "export": "models"}
    test = {"name": "test", "type": "evaluate", "objectives": {"progress": "max"}}
    test["command"] = {"run": "python score.py {parent_model}", "args": "none"}
    scripts.pipeline(search(ARGPARSE, [0.5, 0.25]), longer, test, reuse=True)
    assert "for example: python train.py --x=0.5\n" in scripts.cli("check", scripts.file)
    said = scripts.run("--smoke")
    assert "s #1 reported epochs 1, 2, 3; the last values read are val_loss=" in said

    def runs_after(*arguments):
        before = len(gates.notes)
        scripts.run(*arguments)
        return sorted(note for note in gates.notes[before:] if note.endswith(" 1"))

    assert runs_after() == ["0.25 1", "0.25 1", "0.5 1"]
    assert scripts.open()["test"].best.performance == {"x": 0.25, "progress": 5}
    assert json.loads((scripts.folder / "models/longer_0.json").read_text())["epoch"] == 5
    scripts.pipeline(search(ARGPARSE, [0.5, 0.25, 0.75]), longer, test, reuse=True)
    assert runs_after("--update") == ["0.75 1"]
    assert runs_after("--out", scripts.out.with_name("second")) == []
    scripts.write("settings.json", '{"step": 2}')
    assert "settings.json has changed" in scripts.run(status=2)


def test_the_model_that_a_script_saves_as_sigterm_cuts_its_loop_short_is_not_its_last(
    project, gates
):
    project.write("t.py", """
        import json, signal, sys, time, gates

        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
        done = json.load(open(sys.argv[1])) if sys.argv[1:] else 0
        for epoch in range(done + 1, 6):
            gates.note(epoch)
            while epoch == 3 and not asked:
                time.sleep(0.01)
            print(f"epoch {epoch} val_loss: {1 / epoch}")
            with open("last.json", "w") as file:
                json.dump(epoch, file)
            if asked:
                break
        with open("model.json", "w") as file:
            json.dump(epoch, file)
    """)  # fmt: skip
    command = {"run": "python t.py", "checkpoint": "last.json", "resume": "{checkpoint}", "model": "model.json"}  # fmt: skip
    project.pipeline({"name": "s", "type": "train", "command": command, "objectives": {"val_loss": "min"}}, grace=60)  # fmt: skip
    run = project.start_run()
    run.until(lambda: "3" in gates.notes)
    project.cli("stop", project.out)
    project.run()
    assert gates.notes == list("12345")
    assert project.open()["s"].best.weights_path.read_text() == "5"
