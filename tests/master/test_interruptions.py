"""A master that is busy, slow, suspended or on a jumping clock loses no work."""

import json
import signal

import pytest

from tests.harness import files_of, wait_until
from tests.machines import patched
from tests.steps import open_gates, search, train

NODE_TIMEOUT = 2
BUSY = f"""
import os, pathlib, time

def be_busy():
    gates = pathlib.Path(os.environ["GATES"])
    if (gates / "be busy").exists():
        (gates / "be busy").unlink()
        (gates / "is busy").touch()
        end = time.monotonic() + float(os.environ.get("BUSY", {3 * NODE_TIMEOUT}))
        while time.monotonic() < end:
            pass
        (gates / "was busy").touch()

def slowed(function):
    return lambda *arguments: be_busy() or function(*arguments)

class Sampler:
    def propose(self, search):
        be_busy()
        return {{"params.x": search.number}}
"""
SLOWED = {
    "sampler": "",
    "view": "from dasktrain.views.result_files import Views\nViews.render = slowed(Views.render)",
    "hash": "import hashlib\nhashlib.file_digest = slowed(hashlib.file_digest)",
}
WAITING = """
    from trials import note, wait_for

    def work(trial):
        if trial.id == 0:
            note("first")
            wait_for("was busy")
        elif trial.id == 1:
            wait_for("first")
            note("be busy")
        (trial.folder / "file").touch()
        return {"loss": 0}
"""
LOCAL_LOCKS = """
import fcntl, socket
fcntl.lockf = lambda *_: None
socket.gethostname = lambda: "{host}"
"""


def busy_pipeline(functions, **keys):
    functions.write("busy.py", BUSY)
    functions.write("waiting.py", WAITING)
    space = {"params.x": {"int": [0, 9]}}
    step = search("", trials=3, sampler="busy:Sampler", space=space) | {"function": "waiting:work"}
    functions.pipeline(step | keys, node_timeout=NODE_TIMEOUT)


@pytest.mark.parametrize("part", SLOWED)
def test_heartbeats_are_answered_while_the_master_is_busy(functions, part):
    busy_pipeline(functions, **({} if part == "sampler" else {"sampler": "random"}))
    if part == "hash":  # the master hashes a parent's files for its child
        first = {"name": "first", "type": "train", "function": "trials:counting", "repeats": 3}
        second = {"name": "search", "type": "train", "function": "waiting:work"}
        functions.pipeline(first, second, node_timeout=NODE_TIMEOUT)
    master = functions.start_master(env=patched(functions, BUSY + SLOWED[part]))
    worker = functions.start_worker(cpus=2)
    assert "lost" not in master.ends() + worker.ends()
    assert (functions.gates / "was busy").exists()
    assert [record.attempts for record in functions.open()["search"].records] == [1, 1, 1]


def test_a_sampler_that_never_returns_does_not_keep_the_master_from_stopping(functions):
    busy_pipeline(functions)
    run = functions.start_run(env={"BUSY": "1000"})
    run.until((functions.gates / "is busy").exists)
    run.signal(signal.SIGTERM)
    assert "the same command continues" in run.ends(143)
    functions.assert_no_process_is_left()


def test_a_master_that_starts_slowly_is_not_taken_over_where_locks_are_local(functions):
    functions.pipeline(train("quick"))
    functions.run()
    functions.write("slow.py", "from trials import *\nnote('importing')\nwait_for('go')")
    functions.pipeline(train("quick"), train("", "more") | {"function": "slow:quick"})
    flags = ("--update", "--keep-results")
    first = functions.start_run(*flags, env=patched(functions, LOCAL_LOCKS.format(host="one")))
    first.until((functions.gates / "importing").exists)
    second = functions.start_run(*flags, env=patched(functions, LOCAL_LOCKS.format(host="two")))
    wait_until(lambda: not second.running, "the second master to give up", seconds=30)
    assert "is held by another master" in second.ends(2)
    open_gates(functions, "go")
    first.ends()


def test_a_master_that_was_taken_over_while_it_stood_still_writes_nothing(functions):
    functions.pipeline(train("counting", params={"gated": True}))
    first = functions.start_run(env=patched(functions, LOCAL_LOCKS.format(host="one")))
    first.until((functions.gates / "at-0-1").exists)
    first.signal(signal.SIGSTOP)
    open_gates(functions, "go-1", "go-2", "go-3", "go-4")
    functions.run(env=patched(functions, LOCAL_LOCKS.format(host="two")))
    before = {
        path: data for path, data in files_of(functions.out).items() if path.name == ".reports"
    }
    first.signal(signal.SIGCONT)
    assert "another master" in first.ends(1)
    assert {path: path.read_bytes() for path in before} == before


def test_a_jump_of_the_wall_clock_spends_no_time_budget(functions):
    functions.pipeline(search("counting", trials=2, time_budget=600, params={"gated": True}))
    jumping = """
        import os, time
        real = time.time
        time.time = lambda: real() + 3600 * os.path.exists(os.environ["GATES"] + "/jump")
    """
    open_gates(functions, "go-1")
    run = functions.start_run(cpus=1, env=patched(functions, jumping))
    run.until((functions.gates / "at-0-2").exists)
    open_gates(functions, "jump", "go-2")
    run.until((functions.gates / "at-0-3").exists)
    run.kill()
    open_gates(functions, "go-3", "go-4")
    functions.run()
    assert [record.status for record in functions.open()["search"].records] == ["finished"] * 2


def test_the_same_redo_goes_on_after_a_kill_and_starts_over_once_it_has_ended(functions):
    functions.write("work.py", """
        import os
        from trials import GATES, note, wait_for

        def count(trial):
            with (GATES / "starts").open("a") as file:
                print(trial.id, file=file)
            if trial.id == 1 and os.getenv("HANG"):
                note("hanging")
                wait_for("never")
    """)  # fmt: skip
    functions.pipeline(train("", repeats=2) | {"function": "work:count"})
    functions.run(cpus=1)
    run = functions.start_run("--redo", "fit", cpus=1, env={"HANG": "1"})
    run.until((functions.gates / "hanging").exists)
    run.kill()
    assert "with the redo that it had begun" in functions.run("--redo", "fit", cpus=1)
    assert len(json.loads((functions.out / "output/fit/set_aside.json").read_text())) == 2
    functions.run("--redo", "fit", cpus=1)
    assert "".join((functions.gates / "starts").read_text().split()) == "01" + "011" + "01"


def test_a_trial_does_not_time_out_while_it_waits_for_a_busy_master(functions):
    busy_pipeline(functions, timeout=4)
    functions.write("waiting.py", WAITING.replace('wait_for("was busy")', 'wait_for("is busy"); trial.report({"loss": 0}, checkpoint=1)'))  # fmt: skip
    functions.run()
    assert [record.status for record in functions.open()["search"].records] == ["finished"] * 3
