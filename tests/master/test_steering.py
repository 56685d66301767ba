"""`stop RUN STEP ID`, `set`, and the nodes in `status`."""

import json
import shutil
import socket

import psutil

from tests.harness import ROOT, files_of, wait_until
from tests.nodes.test_gpus import unique_ids
from tests.steps import open_gates, search, train

GATED = {"gated": True, "epochs": 1}


def statuses(project, step="search"):
    return [record.status for record in project.open()[step].records]


def started(project, run, number):
    run.until((project.gates / f"at-{number}-1").exists, f"trial {number}")
    return json.loads((project.gates / f"at-{number}-1").read_text())


def test_a_stopped_trial_stays_so_through_a_kill_and_an_update_and_the_run_goes_on(functions):
    functions.pipeline(search("counting", trials=4, params=GATED), train("reads_parent"))
    run = functions.start_run()
    runner = psutil.Process(started(functions, run, 1))
    assert "search #1 is stopped" in functions.cli("stop", functions.out, "search", 1)
    assert psutil.wait_procs([runner], timeout=30)[1] == []
    started(functions, run, 2)
    run.kill()
    assert "is not running" in functions.cli("stop", functions.out, "search", 2)
    open_gates(functions, "go-1")
    assert "2 of 4 trials were stopped by `dasktrain stop`" in functions.run()
    functions.run("--update", "--set", "steps.search.trials=5", "--retry-failed")
    assert statuses(functions) == ["finished", "stopped", "stopped", "finished", "finished"]
    assert [record.attempts for record in functions.open()["search"].records][1:3] == [1, 1]


def test_a_step_whose_only_trial_was_stopped_fails_and_continuing_it_runs_the_trial(functions):
    functions.pipeline(train("counting", params=GATED))
    run = functions.start_run()
    started(functions, run, 0)
    assert "fit has nothing to keep, and fails" in functions.cli("stop", functions.out, "fit", 0)
    assert "it has nothing to keep (1 stopped)" in run.ends(1)
    assert "1 stopped for good\n  it has nothing to keep" in functions.cli("status", functions.out)
    open_gates(functions, "go-1")
    functions.run()
    assert statuses(functions, "fit") == ["finished"]


def test_set_takes_effect_at_once_and_the_same_command_keeps_it_until_the_key_is_edited(functions):
    step = search("counting", trials=2, concurrency=1, params=GATED)
    functions.pipeline(step)
    run = functions.start_run(cpus=3)
    started(functions, run, 0)
    keys = ("steps.search.trials=5", "steps.search.concurrency=3", "tags.by=hand")
    assert "set steps.search.trials: 2 -> 5" in functions.cli("set", functions.out, *keys)
    started(functions, run, 2)
    # reports.json follows the journal with a delay, so it may list no trial yet.
    run.until(lambda: {"by": "hand"} in [each["tags"] for each in functions.reports()["search"]])
    said = functions.cli("set", functions.out, "steps.search.resources.cpus=4", status=2)
    assert "this machine offers 3 cores" in said
    run.kill()
    open_gates(functions, "go-1")
    assert "As changed by `dasktrain set`: " in functions.run()
    assert statuses(functions) == ["finished"] * 5
    functions.pipeline(step | {"trials": 6})
    assert "steps.search.trials: 5 -> 6" in functions.run(status=2)
    functions.run("--update")
    assert statuses(functions) == ["finished"] * 6
    assert "concurrency: 3" in (functions.out / "pipeline.yaml").read_text()


def test_fewer_trials_end_a_search_and_new_resources_count_from_the_next_trial(functions):
    functions.write("cores.py", """
        import os, trials

        def count(trial):
            trials.note(f"at-{trial.id}-1")
            trials.wait_for(f"go-{trial.id}")
            return {"loss": int(os.environ["OMP_NUM_THREADS"])}
    """)  # fmt: skip
    functions.pipeline(search("", trials=100) | {"function": "cores:count"})
    run = functions.start_run(env={"OMP_NUM_THREADS": None})
    started(functions, run, 1)
    functions.cli("set", functions.out, "steps.search.resources.cpus=2")
    open_gates(functions, "go-0", "go-1")
    started(functions, run, 2)
    said = functions.cli("set", functions.out, "steps.search.trials=1", "node_timeout=50")
    assert "search has begun 3 trials, which all stay" in said
    assert "50, from the master's next start" in said
    open_gates(functions, "go-2")
    run.ends()
    assert [r.performance["loss"] for r in functions.open()["search"].records] == [1, 1, 2]


def test_fresh_process_can_be_set_for_a_slot_that_is_open(functions):
    functions.pipeline(train("counting", repeats=3, params=GATED))
    run = functions.start_run(cpus=1)
    started(functions, run, 0)
    functions.cli("set", functions.out, "steps.fit.resources.fresh_process=true")
    open_gates(functions, "go-1")
    assert len({started(functions, run, number) for number in range(3)}) == 3


def test_a_refusal_leaves_a_run_of_an_older_format_as_it_is(project):
    shutil.copytree(ROOT / "tests/fixtures/format-1-half-done", project.out)
    before = (project.out / ".reports").read_bytes()
    project.cli("set", project.out, "seed=12345", status=2)
    assert (project.out / ".reports").read_bytes() == before
    project.cli("set", project.out, "tags.by=hand")
    assert project.open()["fit"].records[0].tags["by"] == "hand"


def test_a_finished_search_keeps_its_results_until_it_goes_on_with_more_trials(functions):
    functions.pipeline(search("counting", trials=1, keep="all"), train("reads_parent"))
    functions.run()
    assert "has already ended" in functions.cli("set", functions.out, "steps.search.trials=3")
    assert len(functions.open()["fit"].kept) == 1
    assert "that `set` has added: dasktrain resume" in functions.cli("status", functions.out)
    functions.cli("resume", functions.out)
    assert [record.attempts for record in functions.open()["fit"].records] == [1, 1, 1]

    before = files_of(functions.out / "output"), (functions.out / ".reports").read_bytes()
    for arguments, cause in (
        (("set", "steps.search.params.x=3"), "would change results, so `set` refuses it"),
        (("set", "steps.search.trials=9", "seed=1"), "seed: 0 -> 1 would change results"),
        (("set", "steps.search.retries=-1"), "set steps.search.retries=-1: steps.search.retries"),
        (("set", "steps.serch.trials=4"), 'did you mean "search"'),
        (("set", "steps.search.concurency=4"), 'did you mean "concurrency"'),
        (("set", "steps.fit.trials=4"), "is a key of search steps"),
        (("set", "defaults.retries=4"), "as in steps.search.retries"),
        (("set", "trials=4"), "as in steps.search.trials"),
        (("set", "files=[a.csv]"), "edit the file"),
        (("set", f"backup={functions.out}/copy"), "lies in the run folder itself"),
        (("set", "backup=~nobody-by-that-name/copy"), "backup: cannot be used"),
        (("set", "grace"), "write it as dotted.key=value"),
        (("stop", "search"), "give the number of the trial too"),
        (("stop", "serch", 0), 'did you mean "search"'),
        (("stop", "search", 7), "search has no trial 7; it has 0 to 2"),
        (("stop", "search", 0), "has already ended, as finished"),
    ):
        assert cause in functions.cli(arguments[0], functions.out, *arguments[1:], status=2)
    assert (files_of(functions.out / "output"), (functions.out / ".reports").read_bytes()) == before


def test_a_request_that_was_left_for_an_earlier_master_does_nothing(functions):
    functions.pipeline(train("counting", params=GATED))
    run = functions.start_run()
    started(functions, run, 0)
    psutil.Process(run.pid).suspend()
    asking = functions.start("stop", functions.out)
    asking.until(lambda: list(functions.out.glob(".requests/*.request")), "the request")
    asking.kill()
    run.kill()
    run = functions.start_run()
    run.until(lambda: not list(functions.out.glob(".requests/*")), "its removal")
    open_gates(functions, "go-1")
    run.ends()


def test_status_lists_each_node_with_its_trials_or_why_it_has_none(functions):
    gpu_ids = unique_ids(2)
    functions.pipeline(train("counting", params=GATED, resources={"gpus": 1}))
    master = functions.start_master()
    functions.start_worker(cpus=2)
    functions.start_worker("--gpu-ids", ",".join(gpu_ids))
    started(functions, master, 0)
    host = socket.gethostname()
    expected = (
        f"  {host}: 1 core, GPUs {','.join(gpu_ids)}\n    runs fit #0 (GPU {gpu_ids[0]})\n",
        f"  {host}: 2 cores, no GPU\n    idle: fit needs cpus: 1 and gpus: 1\n",
    )
    wait_until(lambda: all(map(functions.cli("status", functions.out).__contains__, expected)))
    master.kill()
    assert "Nodes" not in functions.cli("status", functions.out)
