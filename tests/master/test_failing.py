import pytest

from tests.harness import files_of, require, result_of
from tests.steps import grid, search, train


def test_each_way_for_a_trial_to_fail_is_named_and_the_search_goes_on(functions):
    ways = ["fine", "raises", "after raising", "segfaults", "exits", "hangs", "after hanging"]
    ways += ["is pruned", "after pruning", "dies once", "says text"]
    pruner = {"type": "pruners:Above", "limit": 50}
    functions.write("pruners.py", """
        class Above:
            def __init__(self, limit):
                self.limit = limit

            def prune(self, trial, search):
                return max(trial.curve.values()) > self.limit
    """)  # fmt: skip
    functions.pipeline(grid("misbehaves", ways, timeout=3, pruner=pruner))
    said = functions.run(cpus=1)
    step = functions.open()["search"]
    records = {record.hps["params.x"]: record for record in step.records}

    raised = records["raises"].message
    assert raised.endswith("ValueError: no such luck")
    assert f'File "{functions.folder}/trials.py"' in raised
    assert "dasktrain/runner" not in raised
    assert "SIGSEGV (tried 2 times)" in records["segfaults"].message
    assert "exit code 3" in records["exits"].message
    assert "timeout of 3 s" in records["hangs"].message
    assert "the metric 'loss' is 'low'" in records["says text"].message
    assert records["is pruned"].status == "pruned"
    assert not (functions.gates / "caught").exists()
    for way in ("after raising", "after hanging", "after pruning"):
        assert records[way].performance["left"] == 0, "the children of the trial before are gone"
    revived = records["dies once"]
    assert (revived.attempts, [row["loss"] for row in revived.history]) == (2, [9, 1])
    assert step.best.worker_id == 0
    assert "5 of 11 trials failed" in said
    functions.assert_no_process_is_left()


def test_a_step_whose_trials_all_fail_exits_1_and_a_mended_run_starts_afresh(functions):
    functions.write("mine.py", "def train(trial):\n    return {'loss': 1 / 0}\n")
    functions.pipeline(search("quick", trials=20) | {"function": "mine:train"})
    said = functions.run(status=1)
    assert "first 5 trials all failed" in said
    assert "ZeroDivisionError" in said
    assert functions.reports()["_steps_"][0]["status"] == "error"
    functions.write("mine.py", "def train(trial):\n    return 0.5\n")
    functions.run()
    assert [record["worker_id"] for record in functions.reports()["search"]] == list(range(20))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (train("quick") | {"function": "trails:quick"}, 'no module "trails"; did you mean "trials"?'),
        (train("qiuck"), 'pipeline.yaml:4: steps.fit.function: "trials" has no "qiuck"; did you mean "quick"?'),
        (train("start_children"), "cannot be called with the trial as its one argument"),
        (train("quick") | {"function": "broken:f"}, "No module named 'absent_library'"),
        (train("quick") | {"function": "script:f"}, 'under `if __name__ == "__main__":`'),
        (train("quick") | {"function": "ignored:f"}, "take it out of .gitignore"),
        (train("quick", resources={"gpus": 1}), "needs cpus: 1 and gpus: 1, and this machine offers 2 cores, no GPU"),
        (train("quick", resources={"cpus": 3}), "needs cpus: 3"),
        (train("quick", name="../up"), "names a folder"),
        (search("quick", trials=1, sampler="trials:quick"), "steps.search.sampler: cannot be called"),
    ],
)  # fmt: skip
def test_bad_input_exits_2_with_the_cause_and_changes_nothing(functions, step, cause):
    functions.write("broken.py", "import absent_library")
    functions.write("ignored.py", "def f(trial): pass")
    functions.write("script.py", "raise SystemExit(2)")
    functions.write(".gitignore", "ignored.py")
    functions.pipeline(step)
    before = files_of(functions.folder)
    said = functions.run(status=2)
    assert cause in said
    assert "dasktrain/" not in said
    assert not functions.out.parent.exists()
    assert files_of(functions.folder) == before


@pytest.mark.parametrize("name", ["thesis.tex", ".reports"])
def test_an_out_folder_that_holds_something_else_is_refused(functions, name):
    functions.pipeline(train("quick"))
    functions.out.mkdir(parents=True)
    (functions.out / name).write_text("years of work, and more than a header's length")
    before = files_of(functions.out)
    assert name in functions.run(status=2)
    assert files_of(functions.out) == before


def test_a_full_disk_is_a_clear_error_and_the_run_resumes_once_there_is_room(functions):
    require("unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/mnt")
    functions.pipeline(search("counting", trials=40))
    functions.out.parent.mkdir()
    script = """
        mount -t tmpfs -o size=400k tmpfs runs
        "$@" run project/pipeline.yaml --out runs/run --cpus 2; echo "first: $?"
        mount -o remount,size=64m runs
        "$@" resume runs/run && cp -r runs/run whole
    """
    said = functions.start(prefix=["unshare", "--mount", "sh", "-c", script, "-"]).ends()
    assert "No space left on device. Nothing is lost" in said
    assert "first: 1" in said
    assert "Traceback" not in said
    functions.run()
    assert result_of(functions.base / "whole") == result_of(functions.out)


def test_a_trial_can_use_dataloader_workers_with_a_lambda(functions):
    functions.write("loads.py", """
        def f(trial):
            from torch.utils.data import DataLoader

            loader = DataLoader(range(10), num_workers=2, collate_fn=lambda items: sum(items))
            return {"total": sum(loader)}
    """)  # fmt: skip
    functions.pipeline(train("", repeats=2) | {"function": "loads:f"})
    master = functions.start_master()
    functions.start_worker().ends()
    master.ends()
    assert [record.performance for record in functions.open()["fit"].records] == [{"total": 45}] * 2
