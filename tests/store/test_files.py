import zlib

import pytest

from dasktrain.errors import InputError
from dasktrain.store import data_files
from dasktrain.store.deliveries import Delivery, recover
from dasktrain.store.layout import RunFolder
from dasktrain.store.snapshot import Snapshot
from dasktrain.store.views import Views
from dasktrain.wire import Piece
from tests.core.simulation import Crash, Simulation, pipeline, search
from tests.harness import files_of


def piece(name, data=b"new", offset=0):
    return Piece(name, offset, data, zlib.crc32(data))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("name", ["../x", "a/../../../x", "/x", "", ".", "a//b", "a\0", "log.txt"])
def test_a_name_from_a_node_cannot_leave_its_trials_folder(tmp_path, name):
    delivery = Delivery(RunFolder(tmp_path / "run"), "d")
    with pytest.raises(ValueError, match=r"not a name within|written by the master"):
        delivery.add([piece(name)])
    with pytest.raises(ValueError, match=r"not a name within|did not arrive"):
        delivery.seal({name: 3}, tmp_path / "run" / "trial")
    assert not files_of(tmp_path)


def test_damaged_missing_and_short_chunks_are_noticed(tmp_path):
    delivery = Delivery(RunFolder(tmp_path), "d")
    with pytest.raises(ValueError, match="damaged"):
        delivery.add([Piece("a", 0, b"new", 1)])
    with pytest.raises(ValueError, match="missing at byte 3"):
        delivery.add([piece("a"), piece("a", offset=6)])
    with pytest.raises(ValueError, match="did not arrive whole"):
        delivery.seal({"a": 9}, tmp_path / "trial")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("delivery", {"a": b"new", "b": b"old"}), ("unrecorded", dict.fromkeys("abc", b"old"))],
)
def test_after_a_crash_a_delivery_counts_exactly_if_its_event_was_recorded(
    tmp_path, name, expected
):
    simulation = Simulation(pipeline(search(trials=1)))
    with pytest.raises(Crash):
        simulation.run(crash_after=6)
    folder, run = RunFolder(tmp_path), simulation.state()
    target = folder.trial("search", run.steps["search"].trials[0])
    write(target, dict.fromkeys("abc", "old"))
    delivery = Delivery(folder, name)
    delivery.add([piece("a")])
    delivery.seal({"a": 3, "b": 3}, target)
    recover(folder, run)
    assert {path.name: data for path, data in files_of(tmp_path).items()} == expected


def test_a_snapshot_leaves_out_runs_environments_and_ignored_files(tmp_path):
    kept = ["net.py", "pkg/__init__.py", "pkg/gen_keep.py"]
    left = ["old/a.py", "gen_a.py", "pkg/local.py", "env/lib.py", "runs/r/code/net.py", ".git/a.py"]
    write(tmp_path, dict.fromkeys([*kept, *left, "env/pyvenv.cfg", "runs/r/.reports", "x.txt"], ""))
    write(tmp_path, {".gitignore": "old/\ngen_*\n", "pkg/.gitignore": "/local.py\n!gen_keep.py\n"})
    (tmp_path / "pkg" / "up").symlink_to(tmp_path)
    assert sorted(Snapshot.take(tmp_path, {}, None).sources) == kept


def test_named_files_are_files_folders_or_patterns(tmp_path):
    write(
        tmp_path,
        dict.fromkeys(
            [
                "p/data/a.csv",
                "p/data/deep/b.txt",
                "beside.csv",
                "p/runs/r/.reports",
                "p/runs/r/output/trials.csv",
            ],
            "1",
        ),
    )
    project = tmp_path / "p"
    assert data_files.expand(project, "./data/") == ["data/a.csv", "data/deep/b.txt"]
    assert data_files.expand(project, "**/*.csv") == ["data/a.csv"]
    assert data_files.expand(project, "../beside.csv") == ["../beside.csv"]
    with pytest.raises(InputError, match=r'did you mean "a\.csv"'):
        data_files.expand(project, "data/aa.csv")


def test_views_make_only_changed_trials_anew(tmp_path, monkeypatch):
    simulation = Simulation(pipeline(search(trials=300)))
    with pytest.raises(Crash):
        simulation.run(crash_after=2000)
    run, done = simulation.state(), len(simulation.log)
    views = Views(RunFolder(tmp_path), run)
    views.render().write()
    assert not views.render().files
    simulation.run()
    for _, event in simulation.log[done : done + 12]:
        run.steps["search"].apply(event)
    made = []
    monkeypatch.setattr("dasktrain.store.views._cells", lambda record: made.append(record) or {})
    views.render()
    assert 1 <= len(made) <= 3
