"""What a power cut or a full disk leaves of a run folder, its backup and its export."""

import json
import random
import shutil

import pytest

import dasktrain
from tests.harness import DASKTRAIN, ROOT, files_of, result_of
from tests.machines import patched, small_disk
from tests.steps import train


@pytest.fixture
def disk(functions):
    """A folder for the run, the backup and the export of a small pipeline."""
    top = functions.base / "disk"
    top.mkdir()
    functions.out = top / "runs" / "run"
    step = train("counting", repeats=2, params={"epochs": 2}, export=str(top / "a" / "export"))
    functions.pipeline(step, backup=str(top / "b" / "backup"))
    return top


def images_of_a_run(functions, disk):
    images = functions.base / "images"
    images.mkdir()
    code = f"""
        import runpy
        runpy.run_path("{ROOT}/tests/store/power_cut.py")["install"]("{disk}", "{images}")
    """
    functions.run(cpus=1, env=patched(functions, code))
    return sorted(images.iterdir())


def contents(folder):
    """What must survive, by relative path. The master's own log and TensorBoard's events need not."""
    found = {path.relative_to(folder): data for path, data in files_of(folder).items()}
    spared = {"logs", "visual", ".incoming", ".lock", ".master.json", "join.json"}
    return {path: data for path, data in found.items() if spared.isdisjoint(path.parts)}


def test_after_exit_0_a_power_cut_loses_nothing(functions, disk):
    last = images_of_a_run(functions, disk)[-1]
    assert (disk / "a/export/fit_1.txt").read_text() == "1\n2\n"
    assert (disk / "b/backup/workers/fit/1/log.txt").read_text() == "epoch 1\nepoch 2\n"
    assert contents(last) == contents(disk)


def test_a_power_cut_at_any_moment_leaves_true_records_and_a_run_that_resumes(functions, disk):
    images = images_of_a_run(functions, disk)
    expected, finished = result_of(functions.out), 0
    for image in images:
        for run in (image / "runs/run", image / "b/backup"):
            if (run / ".reports").exists() and (run / "output/fit/.reports").exists():
                for record in dasktrain.open_run(run)["fit"].records:
                    if record.status == "finished":
                        finished += 1
                        assert (record.folder / "log.txt").read_text() == "epoch 1\nepoch 2\n"
                        assert (record.folder / ".dasktrain/model.txt").read_text() == "1\n2\n"
    assert finished
    part = len(images) // 6
    for start in range(0, 6 * part, part):
        shutil.rmtree(disk)
        shutil.copytree(image := random.Random(start).choice(images[start : start + part]), disk)
        assert "backup to" not in functions.run(), image
        assert result_of(functions.out) == result_of(disk / "b/backup") == expected, image
        exported = {path.name: path.read_text() for path in (disk / "a/export").glob("*.txt")}
        assert exported == dict.fromkeys(["fit_0.txt", "fit_1.txt"], "1\n2\n"), image


@pytest.mark.parametrize("left", [lambda data: b"", lambda data: bytes(len(data))])
@pytest.mark.parametrize("spared", ["", ".json"])
def test_the_next_run_repairs_a_backup_and_an_export_that_lost_their_content(
    functions, disk, left, spared
):
    functions.run()
    exported = files_of(disk / "a")
    for path, data in (exported | files_of(disk / "b")).items():
        if not (spared and path.name.endswith(spared)):
            path.write_bytes(left(data))
    assert "failed" not in functions.run()
    assert files_of(disk / "a") == exported
    assert result_of(disk / "b/backup") == result_of(functions.out)
    assert len(dasktrain.open_run(disk / "b/backup")["fit"].kept) == 2


def test_an_export_that_the_user_has_changed_is_never_overwritten(functions, disk):
    functions.run()
    (disk / "a/export/fit_0.txt").write_text("mine")
    functions.run()
    assert (disk / "a/export/fit_0.txt").read_text() == "mine"


def test_an_export_that_filled_the_disk_gets_its_name_once_there_is_room(functions):
    export = functions.base / "export"
    functions.pipeline(train("counting", export={"folder": str(export), "name": "best"}))
    run = " ".join([*DASKTRAIN, "run", str(functions.file), "--out", str(functions.out)])
    script = f"""
        cd {export}; cat /dev/zero > full; {run}; echo "status $?"
        rm full; {run} && cp -r {export} {functions.base}/seen
    """
    said = functions.spawn([*small_disk(export, "64k"), "sh", "-c", script]).ends()
    assert "its export failed" in said
    assert "status 1" in said
    seen = functions.base / "seen"
    assert sorted(path.name for path in seen.iterdir()) == ["best.stats.json", "best.txt"]
    assert json.loads((seen / "best.stats.json").read_text())["record"]["worker_id"] == 0
