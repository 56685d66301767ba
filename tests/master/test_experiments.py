import json
import shutil
import sys

import torch

import dasktrain
from dasktrain.core.state import events
from tests.harness import files_of, result_of
from tests.steps import grid, search, train

EVALUATE = train("reads_parent", "test", type="evaluate")


def attempts(project, step):
    return len(project.events(step, events.AttemptStarted))


def test_more_trials_with_update_run_only_the_new_ones_and_redo_deletes_nothing(functions):
    functions.pipeline(search("counting", trials=8), EVALUATE, tags={"why": "test"})
    functions.run()
    before = files_of(functions.out)
    more = ("--set", "steps.search.trials=12")
    assert "steps.search.trials: 8 -> 12" in functions.run(*more, status=2)
    assert files_of(functions.out) == before
    assert "search: keeps 8 trials, sets aside 0, runs 4 trials" in functions.run(*more, "--update")
    assert attempts(functions, "search") == 12
    assert functions.open()["test"].best.tags == {"why": "test"}

    updated = result_of(functions.out)["search/output.csv"]
    functions.cli("resume", functions.out, "--redo", "search")
    step = functions.open()["search"]
    assert (attempts(functions, "search"), len(step.records), len(step.set_aside)) == (24, 12, 12)
    assert result_of(functions.out)["search/output.csv"] == updated
    assert all((record.folder / "epochs.txt").exists() for record in step.set_aside)
    assert len(json.loads((functions.out / "output/search/set_aside.json").read_text())) == 12

    functions.write("new.py", "")
    said = functions.run(*more, "--redo", "test")
    assert "Note: new.py is new. What is kept of search was made before that" in said


def test_reuse_trains_nothing_until_code_or_a_listed_file_changes(functions):
    functions.write("data.txt", "one")
    step = search("counting", trials=8, pruner="asha", sampler="tpe", reproducible=2, keep=2)
    functions.pipeline(step, EVALUATE, reuse=True, files=["data.txt"])
    functions.run()
    first, expected = functions.out, result_of(functions.out)

    def trained_in(name):
        functions.out = first.with_name(name)
        functions.run()
        return attempts(functions, "search") + attempts(functions, "test")

    assert trained_in("second") == 0
    shutil.rmtree(first)
    assert result_of(functions.out) == expected
    assert functions.open()["search"].best.reused_from == "../run"
    functions.write("data.txt", "two")
    assert trained_in("other data") == 10
    functions.write("new.py", "")
    assert trained_in("other code") == 10
    assert "other data" in functions.cli("ls", first.parent)
    x = functions.open()["search"].best.hps["params.x"]
    assert len(dasktrain.find({"params.x": x}, first.parent, step="search")) == 3


def test_models_folder_takes_another_runs_step_or_a_folder_of_descs(fixed, undisturbed):
    desc = {"model": {"type": "net:Net", "width": 3}, "data": "net:blobs", "trainer": {"epochs": 1}}
    fixed.write("descs/narrow.json", json.dumps(desc))
    fixed.write("descs/wide.json", json.dumps(desc | {"model": {"type": "net:Net", "width": 5}}))
    fixed.pipeline(
        {
            "name": "test",
            "type": "evaluate",
            "models_folder": str(undisturbed / "output" / "train"),
        },
        {"name": "pick", "type": "search", "models_folder": "descs", "keep": "all"},
        {"name": "each", "type": "train", "models_folder": "descs"},
        {"name": "again", "type": "train", "models_folder": "{local_base_path}/output/pick"},
    )
    fixed.run()
    run = fixed.open()
    scores = [
        [r.performance for r in source["test"].records]
        for source in (run, dasktrain.open_run(undisturbed))
    ]
    assert scores[0] == scores[1]
    assert [record.hps for record in run["pick"].records] == [{"desc": "narrow"}, {"desc": "wide"}]
    assert [record.desc["model"]["width"] for record in run["each"].records] == [3, 5]
    assert {record.parent["step_name"] for record in run["again"].records} == {"pick"}


def test_units_are_exported_under_names_that_never_overwrite(fixed):
    units = [{"name": f"net/{width}", "model": {"width": width}, "lane": 1} for width in (3, 5)]
    base = {"model": "net:Net", "data": "net:blobs", "trainer": {"epochs": 1}}
    ids = {"net/3": [10, 11], "net/5": [20, 21]}
    fixed.write("zoo/net_3.pt", "someone else's")
    fixed.pipeline(
        {"name": "zoo", "type": "train", "units": units, "repeats": 2, "export": {"folder": "zoo", "name": "{unit}"}},
        {"name": "test", "type": "evaluate", "export": {"folder": "whole", "name": "m{id}", "ids": ids, "format": "module"}},
        defaults=base,
    )  # fmt: skip
    for _ in range(2):
        fixed.run()
        names = sorted(path.stem for path in (fixed.folder / "zoo").glob("*.pt"))
        assert names == ["net_3", "net_3-2", "net_3-3", "net_5", "net_5-2"]
    assert (fixed.folder / "zoo" / "net_3.pt").read_text() == "someone else's"
    assert torch.load(fixed.folder / "zoo" / "net_5.pt", weights_only=True)["0.weight"].shape == (
        5,
        2,
    )
    stats = json.loads((fixed.folder / "zoo" / "net_5-2.stats.json").read_text())
    assert (stats["record"]["unit"], stats["record"]["repeat"]) == ("net/5", 1)
    code = "import torch; print(torch.load('whole/m21.pt', weights_only=False)[0])"
    assert "out_features=5" in fixed.spawn([sys.executable, "-c", code], cwd=fixed.folder).ends()
    assert list(fixed.open()["test"].units("/5")) == ["net/5"]


def test_smoke_tries_every_step_briefly_and_leaves_nothing(functions):
    endless = search("counting", trials=1000, params={"epochs": 10**9})
    functions.pipeline(endless, train("misbehaves", params={"x": "says text"}, repeats=50))
    said = functions.run("--smoke", status=1)
    assert ": smoke test started" in said
    assert "trials: 2 finished" in said
    assert "nothing to keep (2 error)" in said
    assert not functions.out.parent.exists()
    assert not files_of(functions.base / "tmp").keys() - set(functions.base.glob("tmp/*/cache/*"))


def test_a_time_budget_kills_what_still_runs(functions):
    functions.pipeline(grid("misbehaves", ["fine", "hangs"], time_budget=2))
    assert "the time budget of 2 s is spent" in functions.run(cpus=1)
    assert [record.status for record in functions.open()["search"].records] == [
        "finished",
        "stopped",
    ]
    functions.assert_no_process_is_left()


def test_a_result_does_not_depend_on_what_ran_before_it_in_the_runner(functions):
    results = []
    for fresh in (False, True):
        functions.pipeline(search("draws", trials=3, keep=3, resources={"fresh_process": fresh}))
        functions.out = functions.out.with_name(f"fresh-{fresh}")
        functions.run(cpus=1)
        results.append([record.performance for record in functions.open()["search"].records])
    assert results[0] == results[1]
    assert len({performance["numpy"] for performance in results[0]}) == 3
