"""`clean` removes nothing that a resume, a later step or a kept record needs."""

import os
import random
import shutil
import threading

import pytest

import dasktrain
from dasktrain.disk import sha256_of
from dasktrain.store import unneeded
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader
from tests.harness import ROOT, files_of, result_of

FIXTURES = sorted(path.name for path in (ROOT / "tests/fixtures").glob("format-*"))


def clean(root):
    reader = RunReader(RunFolder.find(root))
    return unneeded.remove(reader, unneeded.find(reader))


def copy_of(fixture, tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures" / fixture, tmp_path.resolve() / "run")


@pytest.mark.parametrize("fixture", FIXTURES)
def test_a_stored_run_keeps_its_models_and_all_of_its_unfinished_trials(tmp_path, fixture):
    folder = RunFolder(copy_of(fixture, tmp_path))
    before = files_of(folder.root)
    removed = {file.home / file.name for file in clean(folder.root)}
    assert files_of(folder.root) == {k: v for k, v in before.items() if k not in removed}
    for step in RunReader(folder).read().steps.values():
        for trial in (*step.trials.values(), *step.set_aside.values()):
            home = folder.trial(step.name, trial)
            lost = {path.name for path in removed if path.is_relative_to(home)}
            if not trial.has_ended or trial.may_run_again:
                assert not lost
            elif trial.holds_files:
                assert lost <= {"checkpoint.zip", "best.zip", "checkpoint.pkl"}
    for step in dasktrain.open_run(folder.root).values():
        assert all(each.weights_path.exists() for each in step.kept if each.weights_path)
    assert clean(folder.root) == []


@pytest.mark.parametrize("linked", ["workers", "workers/search/2", "workers/search/2/best.zip", "workers/search/0/more"])  # fmt: skip
def test_no_link_is_followed(tmp_path, linked):
    root, outside = copy_of("format-1", tmp_path), tmp_path / "outside"
    (root / "workers/search/0/more").mkdir()
    (root / "workers/search/0/more/file").write_text("mine")
    reader = RunReader(RunFolder(root))
    found = unneeded.find(reader)
    assert any((file.home / file.name).is_relative_to(root / linked) for file in found)
    outside.mkdir()
    (root / linked).symlink_to((root / linked).rename(outside / "moved"))
    before = files_of(outside)
    unneeded.remove(reader, found)
    clean(root)
    assert files_of(outside) == before


def test_a_file_that_was_replaced_since_it_was_found_stays(tmp_path):
    reader = RunReader(RunFolder(copy_of("format-1", tmp_path)))
    first, *rest = found = unneeded.find(reader)
    (tmp_path / "new").write_text("a new checkpoint")
    os.replace(tmp_path / "new", first.home / first.name)
    assert unneeded.remove(reader, found) == rest != []


def test_a_checkpoint_stays_if_its_model_is_missing(tmp_path):
    root = copy_of("format-1", tmp_path)
    (root / "workers/search/2/.dasktrain/model.pt").unlink()
    clean(root)
    assert (root / "workers/search/2/best.zip").exists()


WORK = """
    import json, os, gates

    def train(trial):
        x = trial.params["x"]
        for epoch in range(trial.restore() or 0, 3):
            gates.note(trial.id, epoch)
            gates.hold(f"{x}-{epoch}")
            (trial.folder / "samples").mkdir(exist_ok=True)
            (trial.folder / f"samples/{epoch}.txt").write_text(f"{x} " * 3000)
            if (x, epoch) == (0, 2) and not os.environ.get("MENDED"):
                raise ValueError("not yet")
            trial.report({"loss": x + 1 / (1 + epoch)}, checkpoint=epoch + 1)
        (model := trial.folder / "model.txt").write_text(str(x))
        trial.save_model(model)

    def use(trial):
        samples = sorted(path.name for path in (trial.parent.folder / "samples").iterdir())
        assert samples == ["0.txt", "1.txt", "2.txt"]
        return {"loss": float(trial.parent.weights_path.read_text())}
"""


@pytest.mark.parametrize("seed", range(2))
def test_cleaning_all_the_time_beside_a_run_changes_nothing(project, gates, seed):
    """The run is killed, retried, narrowed, widened and redone, with and without cleaning."""
    values = random.Random(seed).sample(range(5), 5)
    search = {"name": "search", "type": "search", "function": "work:train", "sampler": "grid"}
    search |= {"space": {"params.x": {"choice": values}}, "objectives": {"loss": "min"}, "keep": 2}
    project.write("work.py", WORK)
    project.pipeline(search, {"name": "use", "type": "train", "function": "work:use"})

    def story():
        gates.hold(place := f"{values[3]}-1")
        master = project.start_run(cpus=1)
        gates.reached(master, place)
        gates.saved(master, "search", 3, 1)
        master.kill()
        project.assert_no_process_is_left()
        gates.release(place)
        results = []
        for words in ("", "--retry-failed", "--update --set steps.search.trials=2", "--update --set steps.search.keep=4", "--redo search"):  # fmt: skip
            project.run(*words.split(), cpus=1, env={"MENDED": words})
            results.append(result_of(project.out))
        notes = gates.notes
        (gates.folder / "notes").unlink()
        return results, notes

    def keep_cleaning():
        while not done.wait(0.005):
            if (project.out / "pipeline.yaml").exists():
                kinds.update(file.kind for file in clean(project.out))

    expected, kinds, done = story(), set(), threading.Event()
    project.out = project.out.with_name("cleaned")
    cleaner = threading.Thread(target=keep_cleaning)
    cleaner.start()
    try:
        assert story() == expected
        assert cleaner.is_alive()
    finally:
        done.set()
        cleaner.join()
    assert len(kinds) == 4


def test_the_command_lists_then_removes_and_a_cleaned_run_makes_the_same_ensemble(project):
    project.copy("tests/sample_projects/stored")
    shutil.copytree(ROOT / "tests/fixtures/format-4-folds-half-done", project.out)
    project.file = project.folder / "folds.yaml"
    project.env["STORED_NOTES"] = str(project.base / "notes")
    project.run(cpus=1)
    before, model = files_of(project.out), project.open()["blend"].best.weights_path
    expected = sha256_of(model)
    listed = project.cli("clean", project.out)
    assert "checkpoints of finished trials" in listed and " kB " in listed
    assert files_of(project.out) == before
    assert "Removed" in project.cli("clean", project.out, "--yes")
    assert not list(project.out.rglob("checkpoint.zip"))
    assert "nothing to remove" in project.cli("clean", project.out)
    project.run("--redo", "blend", cpus=1)
    assert sha256_of(model) == expected
    project.cli("clean", project.out, "--yes")
    assert len(project.open()["blend"].best.load_model()) == 2
