import contextlib
import json
import shutil

import pytest

import dasktrain
from dasktrain.core.state import events
from dasktrain.store.journal import JournalReader, JournalWriter
from tests.harness import Project

WORK = """
    def train(trial):
        if trial.params["x"] == 4:
            raise ValueError("four")
        for epoch in (1, 2):
            trial.report({"loss": trial.params["x"] / epoch, "status": 7})
        (trial.folder / "weights.txt").write_text(str(trial.params["x"]))
        trial.save_model(trial.folder / "weights.txt")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("results"))) as project:
        project.write("work.py", WORK)
        search = {
            "name": "search",
            "type": "search",
            "function": "work:train",
            "sampler": "grid",
            "space": {"params.x": {"choice": [3, 1, 2, 4]}, "params.s": {"choice": ["<script>"]}},
            "objectives": {"loss": "min"},
            "keep": 2,
        }
        units = [{"name": "small_a"}, {"name": "small_b"}, {"name": "large", "params": {"x": 9}}]
        project.pipeline(search, {"name": "<b>units", "type": "train", "units": units}, name="mine")
        project.run(cpus=1)
    return project.out


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "runs" / "copy")


def test_records_have_the_fields_of_reports_json(folder):
    run = dasktrain.open_run(folder)
    reports = json.loads((folder / "output" / "reports.json").read_text())
    assert list(run) == ["search", "<b>units"]
    for name, step in run.items():
        for record, fields in zip(step.records, reports[name], strict=True):
            assert {key: getattr(record, key) for key in fields} == fields
    assert [record.worker_id for record in run["search"].kept] == [1, 2]
    with pytest.raises(KeyError, match='did you mean "search"'):
        run["serch"]


def test_a_moved_records_history_files_and_model(copy):
    dropped, best, _, failed = dasktrain.open_run(copy)["search"].records
    assert [(row["epoch"], row["loss"]) for row in best.history] == [(1, 1), (2, 0.5)]
    assert best.files == [
        copy / "workers" / "search" / "1" / name for name in ("log.txt", "weights.txt")
    ]
    assert best.load_model() == copy / "output" / "search" / "model_1.txt"
    assert best.load_model().read_text() == "1"
    for record in (dropped, failed):
        with pytest.raises(dasktrain.InputError, match="has no weights"):
            record.load_model()
    with pytest.raises(dasktrain.InputError, match="only the trainer's models"):
        best.predict([[1]])
    best.weights_path.unlink()
    with pytest.raises(dasktrain.InputError, match="are missing"):
        best.load_model()


def test_frames(folder):
    run = dasktrain.open_run(folder)
    frame = run["search"].dataframe()
    assert frame["status"].tolist() == ["finished", "finished", "finished", "error"]
    assert frame.query("kept")[["params.x", "loss", "performance.status"]].values.tolist() == [
        [1, 0.5, 7],
        [2, 1, 7],
    ]
    assert run.dataframe()["step_name"].value_counts().to_dict() == {"search": 4, "<b>units": 6}
    assert run["search"].history()["loss"].tolist() == [3, 1.5, 1, 0.5, 2, 1]
    assert len(run.history()) == 18


def test_units(folder):
    step = dasktrain.open_run(folder)["<b>units"]
    assert [record.performance["loss"] for record in step.unit("large")] == [4.5, 4.5]
    assert list(step.units("small")) == ["small_a", "small_b"]
    with pytest.raises(KeyError, match='did you mean "large"'):
        step.unit("larg")


def test_a_notebooks_table_has_the_best_first_and_keeps_text_as_text(folder):
    run = dasktrain.open_run(folder)
    page = run._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>&lt;b&gt;units</b>" in page
    rows = run["search"]._repr_html_().split("<tr>")[1:]
    assert [row.split()[0] for row in rows] == [f"<td>{n}</td>" for n in (1, 2, 0, 3)]


def test_find(folder):
    def train():
        """Stands for the function of the same name."""

    def numbers(settings, **keywords):
        return [record.worker_id for record in dasktrain.find(settings, folder.parent, **keywords)]

    assert numbers({"params": {"x": 3}}) == [0]
    assert numbers({"params.x": lambda x: x > 1}, step="search") == [0, 2]
    assert numbers({"params.x": 4}) == []
    assert numbers({"params.x": 4}, status=None) == [3]
    assert len(numbers({"function": train, "params.x": 1}, unit="small")) == 2
    assert numbers({"function": numbers}) == []
    with pytest.warns(UserWarning, match='no record has the setting "params.y"'):
        assert numbers({"params.y": 1}) == []
    with pytest.raises(dasktrain.InputError, match='did you mean "finished"'):
        numbers({}, status="finish")


def test_find_counts_the_trainers_defaults_as_set(undisturbed):
    settings = {"trainer.precision": "fp32", "trainer.optimizer": "adam", "trainer.epochs": 4}
    assert len(dasktrain.find(settings, undisturbed, step="train")) == 4


def test_one_unreadable_record_does_not_hide_the_rest(copy):
    reader = JournalReader(copy / "output" / "search" / ".reports", "step")
    reader.read()
    with contextlib.closing(JournalWriter(reader.path, "step", reader.offset)) as writer:
        writer.append(
            events.TrialEnded(number=1, time=0, status="finished", performance={"loss": "text"})
        )
    step = dasktrain.open_run(copy)["search"]
    with pytest.warns(UserWarning, match="search #1 cannot be read"):
        assert [record.worker_id for record in step.records] == [0, 2, 3]
    assert step.best.worker_id == 2


def test_one_damaged_step_or_run_does_not_hide_the_rest(copy):
    journal = copy / "output" / "search" / ".reports"
    content = bytearray(journal.read_bytes())
    content[len(content) // 2] ^= 0xFF
    journal.write_bytes(content)
    with pytest.warns(UserWarning, match='step "search" could not be read'):
        run = dasktrain.open_run(copy)
    assert run["search"].status == "unreadable"
    assert run["search"].records[0].performance["loss"] == 1.5
    assert "damaged at byte" in run["search"].message
    assert len(run["<b>units"].kept) == 6
    assert "unreadable" in run._repr_html_()

    (shutil.copytree(copy, copy.with_name("bad")) / ".reports").write_bytes(content)
    with pytest.warns(UserWarning) as warned:
        assert len(dasktrain.find({"params.x": 9}, copy.parent)) == 2
    assert "a run was skipped" in str(warned[0].message)
