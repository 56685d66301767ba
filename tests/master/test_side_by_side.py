"""Steps that run at the same time, with real processes."""

import json

import pytest

from tests.harness import files_of, result_of
from tests.nodes.test_gpus import unique_ids
from tests.steps import open_gates, search, train

# `fit` notes each epoch that it begins, and waits in the second for the test.
WORK = """
    import json, os
    from trials import GATES, wait_for

    def fit(trial):
        state = trial.restore() or {"epoch": 0, "sum": trial.params["x"]}
        for epoch in range(state["epoch"] + 1, 4):
            note = [trial.params["step"], trial.id, epoch, os.environ["CUDA_VISIBLE_DEVICES"]]
            with (GATES / "epochs").open("a") as file:
                file.write(json.dumps(note) + "\\n")
            if epoch == 2:
                wait_for("go")
            state = {"epoch": epoch, "sum": 0.5 * state["sum"] + trial.seed % 7}
            trial.report({"loss": state["sum"]}, checkpoint=state)
        (trial.folder / "model.txt").write_text(f"{trial.params['step']} {trial.id}")
        trial.save_model(trial.folder / "model.txt")

    def look(trial):
        parent = trial.parent
        assert parent.load_model().read_text() == f"{parent.step_name} {parent.worker_id}"
        return parent.performance
"""


def two_searches_and_a_third_step(project):
    def searching(name, **keys):
        return search("", name, params={"step": name}, after=[], **keys) | {"function": "work:fit"}

    project.write("work.py", WORK)
    both = {"name": "both", "type": "evaluate", "function": "work:look", "from": ["pair", "halves"]}
    project.pipeline(
        searching("pair", trials=2, concurrency=1, resources={"gpus": 2}),
        searching("halves", trials=6, keep=2, resources={"gpus": 0.5}),
        both | {"export": "models"},
    )


def test_two_steps_share_four_gpus_through_a_kill_and_a_third_takes_the_best_of_both(functions):
    def begun(epoch):
        notes = map(json.loads, (functions.gates / "epochs").read_text().splitlines())
        return [(step, number, mask) for step, number, at, mask in notes if at == epoch]

    def assert_they_overlap(held):
        assert sorted(step for step, _, _ in held) == ["halves"] * 4 + ["pair"]
        pair = next(mask for step, _, mask in held if step == "pair").split(",")
        halves = sorted(mask for step, _, mask in held if step == "halves")
        assert halves == sorted(2 * list(set(gpu_ids) - set(pair)))

    two_searches_and_a_third_step(functions)
    (functions.gates / "epochs").touch()
    gpu_ids = unique_ids(4)
    flags = ("--gpu-ids", ",".join(gpu_ids))
    run = functions.start_run(*flags, cpus=8)
    run.until(lambda: len(begun(2)) == 5, "five trials in their second epoch")
    assert_they_overlap(begun(2))
    status = functions.cli("status", functions.out)
    assert "pair: running" in status and "halves: running" in status
    assert status.count("epoch 1") == 5
    assert "both: unstarted; waits for halves and pair" in status
    run.kill()
    functions.assert_no_process_is_left()

    run = functions.start_run(*flags, cpus=8)
    run.until(lambda: len(begun(2)) == 10, "the same five again")
    assert_they_overlap(begun(2)[5:])
    open_gates(functions, "go")
    assert "from halves #" in run.ends()
    assert len(begun(1)) == len(begun(3)) == 8, "only the epoch that was cut off ran twice"
    steps = functions.open()
    kept = [*steps["pair"].kept, *steps["halves"].kept]
    assert [(child.parent, child.performance) for child in steps["both"].records] == [
        ({"step_name": each.step_name, "worker_id": each.worker_id}, each.performance)
        for each in kept
    ]
    exported = sorted((functions.folder / "models").glob("*.txt"))
    assert [path.read_text() for path in exported] == [f"{r.step_name} {r.worker_id}" for r in kept]

    killed, functions.out = functions.out, functions.base / "undisturbed"
    functions.run("--gpu-ids", ",".join(gpu_ids[:2]), cpus=1)
    assert result_of(functions.out) == result_of(killed)


def test_a_smoke_test_tries_a_child_of_each_parent_step(functions):
    two_searches_and_a_third_step(functions)
    open_gates(functions, "go")
    gpu_ids = ",".join(unique_ids(2))
    said = functions.run("--smoke", "--set", "steps.pair.keep=2", "--gpu-ids", gpu_ids)
    assert "from pair #" in said and "from halves #" in said


FAILURES = {
    "its trial": (train("misbehaves", "bad", params={"x": "says text"}), "the metric 'loss' is"),
    "its sampler": (search("quick", "bad", trials=1, sampler="bad:Sampler"), "the sampler failed"),
    "its pruner": (search("counting", "bad", trials=1, pruner="bad:Pruner"), "the pruner failed"),
    "its export": (train("quick", "bad", export="models"), "its export failed"),
}


@pytest.mark.parametrize("what", FAILURES)
def test_a_failed_step_stops_only_those_that_wait_for_it_and_then_the_run_fails(functions, what):
    bad, cause = FAILURES[what]
    raises = "class {}:\n    def {}(self, *_):\n        raise KeyError\n"
    functions.write(
        "bad.py", raises.format("Sampler", "propose") + raises.format("Pruner", "prune")
    )
    alone = {"from": None, "after": []}
    good = train("counting", "good", params={"gated": True, "epochs": 1}, **alone)
    functions.pipeline(bad, train("quick", "behind"), good, train("quick", "last"))
    run = functions.start_run()
    run.until_it_says("bad: failed, and the steps that do not wait for it continue")
    open_gates(functions, "go-1")
    summary, _, error = run.ends(1).partition("Output: ")
    assert cause in error
    assert what != "its trial" or "behind: unstarted; waits for bad (failed)" in summary
    statuses = {name: step.status for name, step in functions.open().items() if name != "bad"}
    assert statuses == {"behind": "unstarted", "good": "finished", "last": "finished"}
    assert functions.open().status == "error"


def test_the_summary_says_which_branch_a_result_descends_from(functions):
    functions.pipeline(
        train("quick", "a"),
        train("quick", "b", **{"from": None, "after": []}),
        train("quick", "both", **{"from": ["a", "b"]}),
        train("quick", "next"),
        train("quick", "last"),
    )
    last = functions.run().rpartition("last: finished")[2]
    assert "#0 from #0 (via a)" in last and "#1 from #1 (via b)" in last
    said = functions.run("--redo", "a,b", status=2)
    assert "give --redo once for each step" in said


def test_a_circle_exits_2_with_its_line_and_makes_nothing(functions):
    functions.pipeline(train("quick", "a", after=["b"]), train("quick", "b"))
    before = files_of(functions.folder)
    line = functions.file.read_text().splitlines().index("  after:") + 1
    said = functions.run(status=2)
    assert f"pipeline.yaml:{line}: steps.a.after:" in said and "a -> b -> a" in said
    assert files_of(functions.folder) == before and not functions.out.exists()
