import csv
import json
import shutil
from datetime import datetime

import pytest
import torch

import dasktrain
from dasktrain.core.state import events
from tests.harness import files_of, result_of
from tests.steps import open_gates, search, train

STEP_KEYS = "step_name status start_time end_time message num_models num_epochs best_models"
RECORD_KEYS = (
    "step_name worker_id status desc hps performance objectives current_epoch start_time "
    "end_time message weights_file parent host devices attempts tags"
)


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_files_are_as_the_manual_says(undisturbed):
    reports = strict_json(undisturbed / "output" / "reports.json")
    assert list(reports) == ["_steps_", "search", "train", "test"]
    assert (undisturbed / "join.json").stat().st_mode & 0o777 == 0o600
    for step in reports["_steps_"]:
        name, kept = step["step_name"], step["best_models"]
        folder = undisturbed / "output" / name
        assert list(step) == STEP_KEYS.split()
        assert datetime.fromisoformat(step["end_time"]).utcoffset() is not None
        assert strict_json(folder / "reports.json") == {"_steps_": [step], name: reports[name]}
        rows = list(csv.DictReader((folder / "output.csv").open()))
        assert [list(row) for row in rows] == [["worker_id", "performance", "desc"]] * len(kept)
        assert [int(row["worker_id"]) for row in rows] == kept
        assert len(list(csv.DictReader((folder / "trials.csv").open()))) == step["num_models"]
        for record in reports[name]:
            number = record["worker_id"]
            assert set(RECORD_KEYS.split()) <= set(record)
            assert record["weights_file"] == (
                f"output/{name}/model_{number}.pt" if number in kept else None
            )
            assert (undisturbed / "workers" / name / str(number) / "checkpoint.zip").exists() == (
                number in kept and name != "test"
            )
            assert any(metric.startswith("test_") for metric in record["performance"]) == (
                name == "test"
            )
        for row, number in zip(rows, kept, strict=True):
            for part in ("desc", "hps", "performance"):
                assert strict_json(folder / f"{part}_{number}.json") == reports[name][number][part]
            assert row["desc"] == json.dumps(reports[name][number]["desc"], sort_keys=True)
            assert "0.weight" in torch.load(folder / f"model_{number}.pt", weights_only=True)
    best = reports["_steps_"][0]["best_models"]
    assert [record["parent"]["worker_id"] for record in reports["train"]] == [best[0]] * 2 + [
        best[1]
    ] * 2


def test_deleted_views_and_weights_come_back_in_a_copy(project, undisturbed):
    shutil.copytree(undisturbed, project.out)
    assert json.loads(project.cli("status", project.out, "--json")) == project.reports()
    views = [path for path in (project.out / "output").rglob("*.*") if path.name != ".reports"]
    before = {path: path.read_bytes() for path in views}
    for path in views:
        path.unlink()
    project.cli("resume", project.out)
    assert {path: path.read_bytes() for path in views} == before
    keys = [
        json.loads((run / "join.json").read_text())["key"] for run in (project.out, undisturbed)
    ]
    assert keys[0] != keys[1]

    for path in [
        *project.out.glob("output/test/model_0.pt"),
        *project.out.glob("workers/test/0/.*/*.pt"),
    ]:
        path.unlink()
    assert "trains again" in project.cli("resume", project.out)
    assert result_of(project.out) == result_of(undisturbed)


def test_damage_before_the_end_is_refused_and_changes_nothing(project, undisturbed):
    shutil.copytree(undisturbed, project.out)
    with (project.out / "output" / "train" / ".reports").open("r+b") as file:
        file.seek(300)
        file.write(b"\xff\xff")
    before = files_of(project.out)
    assert "output/train/.reports: damaged at byte" in project.cli("resume", project.out, status=2)
    assert files_of(project.out) == before


def test_a_second_master_names_the_first_and_a_copy_leaves_it_alone(functions):
    functions.pipeline(train("counting", params={"gated": True, "epochs": 1}))
    first = functions.start_run()
    first.until((functions.gates / "at-0-1").exists)
    assert f"process {first.pid} on" in functions.run(status=2)
    assert functions.open().status == "running"
    copy = shutil.copytree(
        functions.out, functions.base / "copy", ignore=shutil.ignore_patterns("*.partial")
    )
    assert "nothing to stop" in functions.cli("stop", copy)
    assert dasktrain.open_run(copy).status == "stopped"
    open_gates(functions, "go-1")
    first.ends()
    functions.cli("resume", copy)
    assert result_of(copy) == result_of(functions.out)


def test_editing_code_never_disturbs_a_run_and_is_never_ignored(functions):
    functions.write("data/x.csv", "0.25")
    functions.write("late.py", "def f(trial):\n    import later\n    return {'loss': later.LOSS}\n")
    functions.write("later.py", "LOSS = 1")
    steps = train("quick", "first"), train("reads_data", params={"gated": True})
    functions.pipeline(*steps, train("", "late") | {"function": "late:f"}, files=["data"])
    run = functions.start_run()
    run.until((functions.gates / "reading").exists)
    functions.write("later.py", "LOSS = 2")
    run.kill()
    assert "later.py has changed" in functions.run(status=2)

    open_gates(functions, "go")
    moved = functions.folder.rename(functions.base / "moved")
    assert "--project" in functions.cli("resume", functions.out, status=2)
    (moved / "data" / "x.csv").write_text("0.5")
    assert "data/x.csv has changed" in functions.cli(
        "resume", functions.out, "--project", moved, status=2
    )
    (moved / "data" / "x.csv").write_text("0.25")
    (moved / "data" / "y.csv").touch()
    assert "data/y.csv is new" in functions.cli(
        "resume", functions.out, "--project", moved, status=2
    )
    (moved / "data" / "y.csv").unlink()
    functions.cli("resume", functions.out, "--project", moved, cwd="/")
    assert [step.best.performance["loss"] for step in functions.open().values()] == [0, 0.25, 1]


def test_the_bytes_for_a_report_stay_flat(functions):
    functions.pipeline(search("counting", trials=200, params={"epochs": 1}))
    functions.run()
    content = (functions.out / "output" / "search" / ".reports").read_bytes()
    sizes = [len(part) for part in content.split(b"\x80\x05\x95") if b"Reported" in part]
    assert len(sizes) == len(functions.events("search", events.Reported)) == 200
    assert max(sizes) <= min(sizes) + 2
