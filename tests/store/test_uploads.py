import os
import zlib

import pytest

from dasktrain.protocol.file_messages import Chunk
from dasktrain.store.layout import RunFolder
from dasktrain.store.uploads import Upload, recover
from tests.core.simulation import Crash, Simulation, pipeline, search
from tests.harness import files_of, write_files_in


def chunk(name, data=b"new", offset=0):
    return Chunk(name, offset, data, zlib.crc32(data))


@pytest.mark.parametrize("name", ["../x", "a/../../../x", "/x", "", ".", "a//b", "a\0", "log.txt"])
def test_a_name_from_a_node_cannot_leave_its_trials_folder(tmp_path, name):
    upload = Upload(RunFolder(tmp_path / "run"), "d")
    with pytest.raises(ValueError, match=r"not a name within|written by the master"):
        upload.add([chunk(name)])
    with pytest.raises(ValueError, match=r"not a name within|did not arrive"):
        upload.seal({name: 3}, tmp_path / "run" / "trial")
    assert not files_of(tmp_path)


def test_damaged_missing_and_short_chunks_are_noticed(tmp_path):
    upload = Upload(RunFolder(tmp_path), "d")
    with pytest.raises(ValueError, match="damaged"):
        upload.add([Chunk("a", 0, b"new", 1)])
    with pytest.raises(ValueError, match="missing at byte 3"):
        upload.add([chunk("a"), chunk("a", offset=6)])
    with pytest.raises(ValueError, match="did not arrive complete"):
        upload.seal({"a": 9}, tmp_path / "trial")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("delivery", {"a": b"new", "b": b"old"}), ("unrecorded", dict.fromkeys("abc", b"old"))],
)
def test_after_a_crash_an_upload_counts_exactly_if_its_event_was_recorded(tmp_path, name, expected):
    simulation = Simulation(pipeline(search(trials=1)))
    with pytest.raises(Crash):
        simulation.run(crash_after=7)
    folder, run = RunFolder(tmp_path), simulation.state()
    target = folder.trial("search", run.steps["search"].trials[0])
    write_files_in(target, dict.fromkeys("abc", "old"))
    upload = Upload(folder, name)
    upload.add([chunk("a")])
    upload.seal({"a": 3, "b": 3}, target)
    recover(folder, run)
    assert {path.name: data for path, data in files_of(tmp_path).items()} == expected


@pytest.mark.parametrize(("name", "model"), [("delivery", b"new"), ("unrecorded", b"old")])
def test_weights_that_went_ahead_of_a_crash_leave_the_checkpoints_own_model_whole(
    tmp_path, name, model
):
    simulation = Simulation(pipeline(search(trials=1)))
    with pytest.raises(Crash):
        simulation.run(crash_after=7)
    folder, run = RunFolder(tmp_path), simulation.state()
    target, weights = folder.trial("search", run.steps["search"].trials[0]), ".dasktrain/model.pt"
    write_files_in(target, {weights: "old"})
    upload = Upload(folder, name)
    upload.add([chunk(weights)])
    upload.seal({weights: 3}, target)
    upload.place_early(weights, target)
    assert (target / weights).read_text() == "new"
    recover(folder, run)
    assert files_of(tmp_path) == {target / weights: model}


def test_an_unchanged_file_is_looked_at_once_and_only_unlisted_ones_go(tmp_path, monkeypatch):
    target, unchanged = tmp_path / "trial", [f"data/{n % 2}/{n}.bin" for n in range(6)]
    write_files_in(target, dict.fromkeys([*unchanged, "log.txt", "gone/deep/a"], "old"))
    (target / "link").symlink_to("data")
    upload, looks = Upload(RunFolder(tmp_path), "d"), []
    upload.add([chunk("a")])
    with monkeypatch.context() as patch:
        for look in (os.stat, os.lstat):
            patch.setattr(
                os, look.__name__, lambda p, look=look, **k: looks.append(str(p)) or look(p, **k)
            )
        upload.seal(dict.fromkeys([*unchanged, "a"], 3), target)
        upload.apply(target)
    assert sum(path.endswith(".bin") for path in looks) == len(unchanged)
    assert sorted(os.listdir(target)) == ["a", "data", "log.txt"]
    assert set(files_of(target)) == {target / name for name in (*unchanged, "a", "log.txt")}
