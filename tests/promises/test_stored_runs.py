"""The runs that releases have stored open whole, go on, and can be reused."""

import shutil
from datetime import datetime

import pytest
import torch

import dasktrain
from dasktrain.core.state import events
from dasktrain.store.journal import FORMAT_VERSION
from tests.promises.record import FIXTURES

VERSIONS = range(1, FORMAT_VERSION + 1)
# `format-1` also has trials that failed, were pruned, and were set aside by an update.
FINISHED = ["format-1", *(f"format-{version}-finished" for version in VERSIONS)]


@pytest.fixture
def stored(project):
    """The project that the runs were recorded with. It notes each epoch that it begins."""
    project.copy("tests/sample_projects/stored")
    project.notes = project.base / "notes"
    project.notes.touch()
    project.env["STORED_NOTES"] = str(project.notes)
    return project


@pytest.mark.parametrize("fixture", FINISHED)
def test_a_finished_run_opens_whole_and_goes_on(project, fixture):
    shutil.copytree(FIXTURES / fixture, project.out)
    written, run = project.reports(), project.open()
    for name, step in run.items():
        assert len(step.records) == len(written[name]) > 0
        for record, expected in zip(step.records, written[name], strict=True):
            for key, value in expected.items():
                read = datetime.fromisoformat if key.endswith("_time") else lambda same: same
                assert read(getattr(record, key)) == read(value)
    assert run["test"].best.load_model()(torch.zeros(5, 2)).shape[0] == 5
    project.cli("resume", project.out, "--project", project.folder, "--redo", "test")
    again = project.open()["test"].best
    assert again.desc == run["test"].best.desc
    assert again.performance == pytest.approx(run["test"].best.performance, rel=1e-4)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_killed_in_mid_trial_goes_on_from_its_checkpoints_and_can_be_reused(stored, version):
    shutil.copytree(FIXTURES / f"format-{version}-half-done", stored.out)
    halfway = [
        (each.unit, each.status, each.current_epoch) for each in stored.open()["fit"].records
    ]
    assert halfway == [("trainer", "stopped", 3), ("function", "stopped", 3)]

    stored.run()
    epochs = [f"{who} {epoch}" for who in ("function", "trainer") for epoch in (4, 5, 6)]
    assert sorted(stored.notes.read_text().splitlines()) == epochs
    released = dasktrain.open_run(FIXTURES / f"format-{version}-finished")
    for name, step in stored.open().items():
        for ours, theirs in zip(step.kept, released[name].kept, strict=True):
            assert (ours.desc, ours.fingerprint) == (theirs.desc, theirs.fingerprint)
            # Another kind of CPU than the one that recorded them rounds differently.
            weights = [torch.load(each.weights_path) for each in (ours, theirs)]
            torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)
    assert_a_new_run_beside_it_trains_nothing(stored)


@pytest.mark.quick
@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_killed_script_goes_on_from_its_checkpoint_with_its_count_of_epochs(project, version):
    project.copy("tests/sample_projects/stored_command")
    shutil.copytree(FIXTURES / f"format-{version}-command-half-done", project.out)
    project.run()
    best = project.open()["fit"].best
    assert "from 2\n" in (best.folder / "log.txt").read_text()
    assert best.history == [{"epoch": n, "size": 7, "loss": 10 - n} for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_paused_folds_go_on_from_their_checkpoints(stored, version):
    shutil.copytree(FIXTURES / f"format-{version}-folds-half-done", stored.out)
    halfway = [(each.status, each.current_epoch) for each in stored.open()["search"].records]
    assert halfway == [("stopped", 3), ("paused", 1)]
    stored.file = stored.folder / "folds.yaml"
    stored.run(cpus=1)
    assert stored.notes.read_text().splitlines() == ["trainer 4", "trainer 5"] * 2
    assert len(stored.open()["blend"].best.load_model()) == 2


def test_a_damaged_checkpoint_without_checksums_is_named_and_its_trial_starts_over(stored):
    shutil.copytree(FIXTURES / "format-1-half-done", stored.out)
    files = [*stored.out.glob("workers/fit/*/checkpoint.zip"), *stored.out.glob("workers/fit/*/.dasktrain/checkpoint.pkl")]  # fmt: skip
    for file in files:
        file.write_bytes(file.read_bytes()[:-100])
    said = stored.run()
    assert [f"is damaged: {file} cannot be read" in said for file in files] == [True, True]
    assert {"function 1", "trainer 1"} <= set(stored.notes.read_text().splitlines())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_finished_run_can_be_reused(stored, version):
    shutil.copytree(FIXTURES / f"format-{version}-finished", stored.out)
    assert_a_new_run_beside_it_trains_nothing(stored)


def assert_a_new_run_beside_it_trains_nothing(stored):
    stored.notes.write_text("")
    donor, stored.out = stored.out, stored.out.with_name("second")
    stored.run("--set", "reuse=true")
    assert stored.notes.read_text() == ""
    assert not stored.events("test", events.AttemptStarted)
    for name in ("search", "fit", "test"):
        table = f"output/{name}/output.csv"
        assert (stored.out / table).read_text() == (donor / table).read_text()


@pytest.mark.parametrize("version", VERSIONS[1:])
@pytest.mark.parametrize("kind", ["pausing", "fused"])
def test_a_killed_search_goes_on_to_the_released_weights(project, version, kind):
    project.copy("tests/sample_projects/stored_searches")
    project.file, notes = project.folder / f"{kind}.yaml", project.base / "notes"
    shutil.copytree(FIXTURES / f"format-{version}-{kind}-half-done", project.out)
    project.run(cpus=1, env={"STORED_NOTES": str(notes)})
    assert set(notes.read_text().split()) == {"3", "4", "5"}
    ours = project.open()["search"]
    theirs = dasktrain.open_run(FIXTURES / f"format-{version}-{kind}-finished")["search"]
    ends = [[(r.status, r.current_epoch, r.fingerprint) for r in s.records] for s in (ours, theirs)]
    assert ends[0] == ends[1]
    for pair in zip(ours.kept, theirs.kept, strict=True):
        torch.testing.assert_close(
            *(torch.load(r.weights_path) for r in pair), rtol=1e-4, atol=1e-6
        )
