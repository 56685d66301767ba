"""Scripts that know nothing of dasktrain go on from their own checkpoints."""

import json
import os
import signal
import time

import pytest

from dasktrain.core.state.events import CheckpointSaved
from tests.harness import files_of
from tests.machines import Lan

ARGPARSE = {"run": "python train.py", "checkpoint": "last.json", "resume": "--resume {checkpoint}", "model": "model.json"}  # fmt: skip
HYDRA = {"run": "python app.py", "args": "hydra", "checkpoint": "outputs/*/*/last.json", "resume": "resume={checkpoint}", "model": "outputs/*/*/model.json"}  # fmt: skip


@pytest.mark.parametrize("is_far", [False, True], ids=["here", "on a far node"])
@pytest.mark.parametrize("command", [ARGPARSE, HYDRA], ids=["argparse", "hydra"])
def test_a_search_is_pruned_and_survives_kills_and_edits(scripts, gates, command, is_far):
    space = {"params.x": {"choice": [0.5, 0.75, 0.25]}}
    search = {"sampler": "grid", "pruner": "asha", "objectives": {"val_loss": "min"}}
    scripts.pipeline({"name": "s", "type": "search", "command": command, "space": space, **search})
    gates.hold("0.5-3", "0.75-2", "0.25-4")
    if is_far:
        lan = Lan(scripts, 1)
        master, worker = lan.start_master(), lan.start_worker(1)
    else:
        master = scripts.start_run(cpus=1)

    script = gates.reached(master, "0.5-3")
    gates.saved(master, "s", 0, 2)
    for name in ("loop.py", "train.py", "app.py", "settings.json", "conf/optim/plain.yaml"):
        scripts.write(name, "broken {")
    before = files_of(scripts.folder)
    os.kill(script, signal.SIGKILL)
    gates.reached(master, "0.5-3")
    gates.release("0.5-3")

    script = gates.reached(master, "0.25-4")
    gates.saved(master, "s", 2, 3)
    master.kill()
    master = scripts.start("resume", scripts.out, prefix=lan.inside(0) if is_far else ())
    assert gates.reached(master, "0.25-4") != script
    gates.release("0.25-4")
    master.ends()
    if is_far:
        worker.ends()

    step = scripts.open()["s"]
    assert [(r.status, r.attempts) for r in step.records] == [("finished", 2), ("pruned", 1), ("finished", 2)]  # fmt: skip
    assert gates.notes == [f"{x} {e}" for x, n in ((0.5, 4), (0.75, 1), (0.25, 4)) for e in range(1, n + 1)]  # fmt: skip
    assert step.best.history == [{"epoch": e, "val_loss": 10.25 - e} for e in (1, 2, 3, 4)]
    assert step.best.performance == {"val_loss": 6.25, "test_loss": 0.25}
    assert json.loads(step.best.load_model().read_text()) == {"x": 0.25, "epoch": 4, "progress": 4}
    assert not [file for r in step.records[:2] for file in r.files if file.suffix == ".json"]
    assert files_of(scripts.folder) == before


SAVER = """
    import glob, os, sys, time
    import gates

    form, order = sys.argv[1:3]
    TEXT = 100_000

    def names(epoch):
        folder = f"out/step-{epoch}" if form == "folders" else "out/last"
        parts = {"file": "a", "numbered": "01"}.get(form, "ab")
        return [f"{folder}/{part}.bin" for part in parts]

    def save(epoch):
        os.makedirs(os.path.dirname(names(epoch)[0]), exist_ok=True)
        for name in names(epoch):
            if name != names(epoch)[0]:
                time.sleep(0.4)
                gates.hold(f"{form}-{epoch}")  # between two files, with none open
            with open(name, "w") as file:
                file.write(str(epoch) * (TEXT - 10))
                file.flush()
                if form == "file":
                    gates.hold(f"{form}-{epoch}")
                file.write(str(epoch) * 10)

    done = 0
    if sys.argv[3:]:
        found = glob.glob(f"{sys.argv[3]}/*.bin") or sys.argv[3:]
        texts = [open(name).read() for name in found]
        done = int(texts[0][0])
        assert texts == [str(done) * TEXT] * len(names(0)), "the checkpoint is not whole"
    else:
        print("size: 7")
    gates.note(form, "from", done)
    os.makedirs("out/last", exist_ok=True)
    log = open("out/last/train.log", "a")
    for epoch in range(done + 1, 5):
        time.sleep(1)
        if order == "print-first":
            print(f"loss: {epoch}")
        save(epoch)
        if order == "save-first":
            print(f"loss: {epoch}")
"""


@pytest.mark.parametrize("order", ["print-first", "save-first"])
def test_a_kill_in_the_middle_of_a_save_resumes_from_the_checkpoint_before(project, gates, order):
    project.write("saver.py", SAVER)
    paths = {
        "file": "out/last/a.bin",
        "folder": "out/last",
        "folders": "out/step-*",
        "numbered": "out/last",
    }
    units = [
        {"name": form, "command": {"run": f"python saver.py {form} {order}", "checkpoint": path}}
        for form, path in paths.items()
    ]
    step = {"name": "fit", "type": "train", "units": units, "objectives": {"loss": "min"}}
    project.pipeline(step, defaults={"command": {"resume": "{checkpoint}"}})
    gates.hold(*(f"{form}-3" for form in paths))
    master = project.start_run(cpus=len(paths))
    scripts = [gates.reached(master, f"{form}-3") for form in paths]
    for number in range(len(paths)):
        gates.saved(master, "fit", number, 2)
    time.sleep(1)  # time enough to take the half-written save, if anything would
    for script in scripts:
        os.kill(script, signal.SIGKILL)
    for form in paths:
        gates.reached(master, f"{form}-3")
    assert max(event.epoch for event in project.events("fit", CheckpointSaved)) == 2
    gates.release(*(f"{form}-3" for form in paths))
    master.ends()
    assert sorted(gates.notes) == sorted(f"{form} from {e}" for form in paths for e in (0, 2))
    for record in project.open()["fit"].records:
        assert record.history == [{"epoch": n, "size": 7, "loss": n} for n in (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("paths", "whole", "half"),
    [
        ({"checkpoint": "*.pt"}, [], ["net.pt"]),
        ({"checkpoint": "out"}, [], ["out/net_0.pt", "out/net_1.pt"]),
        ({"checkpoint": "last", "model": "out"}, ["last"], ["out/config"]),
        ({"checkpoint": "last", "model": "out"}, ["last", "out/config", "out/weights"], ["out/config", "last"]),
    ],
    ids=["a first save by a glob", "numbered parts", "a first model", "a later model"],
)  # fmt: skip
def test_files_that_may_be_a_part_of_a_save_wait_for_a_report(project, gates, paths, whole, half):
    project.write("t.py", f"""
        import os, pathlib, time, gates

        os.makedirs("out", exist_ok=True)
        time.sleep(3)  # so that the first save is nearer to its report than to the start
        for epoch, names in enumerate([{whole}, {half}], 1):
            for name in names:
                pathlib.Path(name).write_text(str(epoch))
                time.sleep(0.5)
            gates.hold(epoch)
            print("loss: 1")
            gates.hold(f"reported-{{epoch}}")
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "command": {"run": "python t.py", **paths}, "objectives": {"loss": "min"}})  # fmt: skip
    gates.hold("reported-1", 2, "reported-2")
    master = project.start_run()
    gates.reached(master, "reported-1")
    if whole:
        gates.saved(master, "fit", 0, 1)
    before = project.events("fit", CheckpointSaved)
    gates.release("reported-1")
    gates.reached(master, 2)
    time.sleep(1)  # time enough to take it, if anything would
    assert project.events("fit", CheckpointSaved) == before
    gates.release(2)
    master.until(lambda: project.events("fit", CheckpointSaved) != before, "a checkpoint")
    gates.release("reported-2")
    master.ends()


@pytest.mark.parametrize("work", ["save(n); report(n)", "report(n); save(n)"])
def test_a_folder_that_gains_files_with_each_report_is_a_checkpoint(project, work):
    project.write("t.py", f"""
        import os, pathlib, time

        def save(n):
            for part in ("model", "optimizer"):
                pathlib.Path(f"out/{{part}}_{{n}}.pt").write_text("weights")

        def report(n):
            print(f"loss: {{n}}")

        os.mkdir("out")
        for n in range(1, 7):
            time.sleep(1)
            {work}
        time.sleep(1)
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "command": {"run": "python t.py", "checkpoint": "out"}, "objectives": {"loss": "min"}})  # fmt: skip
    project.run()
    assert {event.epoch for event in project.events("fit", CheckpointSaved)} >= {4, 5}


def test_the_log_names_what_holds_a_checkpoint_back_and_a_score_that_was_not_read(project, gates):
    project.write("t.py", """
        import os, pathlib, gates

        os.mkdir("out")
        notes = open("out/notes.txt", "w")
        pathlib.Path("out/last.pt").write_text("weights")
        print("loss: 7, before that loss: 8")
        for n in range(6):
            print(f"loss: {n}")
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "command": {"run": "python t.py", "checkpoint": "out"}, "objectives": {"loss": "min"}})  # fmt: skip
    project.run()
    log = project.out / "workers/fit/0/log.txt"
    assert "no checkpoint is taken while the script has out/notes.txt open" in log.read_text()
    assert "lines that gave loss with several values were not read" in log.read_text()


def test_a_metrics_file_and_the_best_model_come_back_with_the_checkpoint(project, gates):
    project.write("t.py", """
        import os, pathlib, gates

        last, losses = pathlib.Path("last"), [3, 1, 2, 4]
        for epoch in range(int(last.read_text()) + 1 if last.exists() else 1, 5):
            gates.hold(epoch)
            with open("logs/m.csv", "a") as file:
                file.write(("loss,acc\\n" if epoch == 1 else "") + f"{losses[epoch - 1]},{epoch}\\n")
            if losses[epoch - 1] == min(losses[:epoch]):
                pathlib.Path("best").write_text(str(epoch))
            last.write_text(str(epoch))
            print("loss: 99")
    """)  # fmt: skip
    for name in ("last", "best", "logs/m.csv"):
        project.write(name, "77")
    command = {"run": "python t.py", "checkpoint": "last", "model": "best", "metrics_file": "{folder}/logs/m.csv"}  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "command": command, "score": "best", "objectives": {"loss": "min"}})  # fmt: skip
    gates.hold(4)
    master = project.start_run()
    gates.reached(master, 4)
    gates.saved(master, "fit", 0, 3)
    master.kill()
    project.assert_no_process_is_left()
    gates.release(4)
    project.run()
    best = project.open()["fit"].best
    assert [tuple(row.values()) for row in best.history] == [(1, 3, 1), (2, 1, 2), (3, 2, 3), (4, 4, 4)]  # fmt: skip
    assert (best.performance, best.load_model().read_text()) == ({"loss": 1, "acc": 2}, "2")
