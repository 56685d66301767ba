"""Asked to stop, a function or a command saves first, and later does no step twice."""

import os
import signal

import pytest

from dasktrain.core.state.events import AttemptLost

STEPS = """
    import os, time
    import gates

    def count(trial):
        '''It waits at step 3 for as long as the test holds it, unless it is asked to stop.'''
        step = trial.restore() or 0
        while step < 6:
            if step == 3 and (gates.FOLDER / "hold-3").exists():
                assert not trial.stopping or trial.rank
                gates.note("rank", trial.rank, "waits")
                while not trial.stopping:
                    time.sleep(0.02)
                gates.hold("saving")
                return trial.save_checkpoint(step, step)
            step += 1
            gates.note("rank", trial.rank, "step", step)
        return {"steps": step}

    def deaf(trial):
        gates.hold("3")
"""
SCRIPT = """
    import argparse, multiprocessing, os, pathlib, signal, sys, time
    import gates

    parser = argparse.ArgumentParser()
    parser.add_argument("--resume")
    resume = parser.parse_args().resume
    step = int(pathlib.Path(resume, "step").read_text()) if resume else 0
    loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
    loader.start()

    def save(*_):
        time.sleep(0.3)
        assert loader.is_alive()
        os.makedirs("saved", exist_ok=True)
        for name in ("weights", "step"):
            pathlib.Path("saved", name).write_text(str(step))
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    while step < 6:
        gates.hold(step)
        step += 1
        gates.note("step", step)
    print("steps:", step)
"""


def counting(project, gates, grace=120, function="count", **keys):
    project.write("steps.py", STEPS)
    step = {"name": "fit", "type": "train", "function": f"steps:{function}", "retries": 0}
    project.pipeline(step | keys, grace=grace)
    gates.hold("3")


def until_it_waits(command, gates, ranks=1):
    command.until(lambda: sum("waits" in note for note in gates.notes) == ranks, "step 3")


def assert_each_step_once(project, gates, ranks=1):
    done = sorted(note for note in gates.notes if "step" in note)
    assert done == [f"rank {rank} step {step}" for rank in range(ranks) for step in range(1, 7)]
    best = project.open()["fit"].best
    assert (best.performance, best.attempts) == ({"steps": 6}, 2)


@pytest.mark.parametrize(("how", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("stop", 143)])
def test_a_function_saves_when_the_run_is_stopped(project, gates, how, status):
    counting(project, gates)
    run = project.start_run()
    until_it_waits(run, gates)
    if how == "stop":
        project.cli("stop", project.out)
    else:
        run.signal(signal.Signals[how])
    assert "had not saved" not in run.ends(status)
    project.assert_no_process_is_left()
    gates.release("3")
    project.run()
    assert_each_step_once(project, gates)
    assert [event.loss for event in project.events("fit", AttemptLost)] == ["blameless"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_save_when_a_worker_is_told_twice_to_leave(project, gates, nodes):
    counting(project, gates, processes=2 // nodes, resources={"nodes": nodes})
    gates.hold("saving")
    master = project.start_master()
    workers = [project.start_worker() for _ in range(nodes)]
    until_it_waits(master, gates, ranks=2)
    workers[-1].signal(signal.SIGTERM)
    gates.reached(master, "saving")
    workers[-1].signal(signal.SIGTERM)
    gates.release("3", "saving")
    workers[-1].ends(143)
    project.start_worker()
    master.ends()
    assert_each_step_once(project, gates, ranks=2)


def test_a_function_that_never_looks_is_ended_at_once(project, gates):
    counting(project, gates, grace=3600, function="deaf")
    run = project.start_run()
    gates.reached(run, "3")
    run.signal(signal.SIGTERM)
    run.ends(143)
    project.assert_no_process_is_left()


@pytest.mark.parametrize("grace", [1, 3600])
def test_a_save_is_waited_for_until_the_grace_is_over_or_a_second_ctrl_c(project, gates, grace):
    counting(project, gates, grace)
    gates.hold("saving")
    run = project.start_run()
    until_it_waits(run, gates)
    run.signal(signal.SIGINT)
    if grace > 1:
        run.until_it_says("a second Ctrl-C")
        run.signal(signal.SIGINT)
    assert ("1 trial(s) had not saved after 1 s" in run.ends(130)) == (grace == 1)
    project.assert_no_process_is_left()


@pytest.mark.parametrize("launcher", ["python", "sh -c 'python \"$@\"; exit' -"])
def test_what_a_script_saves_on_sigterm_is_its_checkpoint(project, gates, launcher):
    project.write("train.py", SCRIPT)
    command = {"run": f"{launcher} train.py", "checkpoint": "saved", "resume": "--resume {checkpoint}"}  # fmt: skip
    step = {"name": "fit", "type": "train", "command": command, "objectives": {"steps": "max"}}
    project.pipeline(step, grace=120)
    gates.hold("3")
    run = project.start_run()
    gates.reached(run, "3")
    os.kill(run.pid, signal.SIGTERM)
    run.ends(143)
    gates.release("3")
    project.run()
    assert gates.notes == [f"step {step}" for step in range(1, 7)]
