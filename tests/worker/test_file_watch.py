import asyncio
import hashlib
import os

import pytest

from dasktrain.protocol.wire import FileRef
from dasktrain.worker import file_watch
from dasktrain.worker.file_watch import Edited, FileWatch
from tests.harness import write_files_in


def repoint(link, target):
    link.unlink()
    link.symlink_to(target)


EDITS = {
    "rewritten": lambda top: (top / "v1/a/0").write_text("2"),
    "replaced": lambda top: (top / "v2/a/0").replace(top / "v1/a/0"),
    "removed": lambda top: (top / "v1/a/0").unlink(),
    "its folder moved": lambda top: (top / "v1/a").rename(top / "v1/b"),
    "a link above it changed": lambda top: repoint(top / "data", "v2"),
    "the target of a link rewritten": lambda top: (top / "elsewhere/x").write_text("2"),
}


@pytest.fixture(params=["local", "on a network"])
def watch(tmp_path, request, monkeypatch):
    monkeypatch.setattr(file_watch, "_are_local", lambda _: request.param == "local")
    write_files_in(tmp_path, {f"v1/a/{n}": "1" for n in range(200)})
    write_files_in(tmp_path, {"v2/a/0": "2", "elsewhere/x": "1"})
    (tmp_path / "data").symlink_to("v1")
    (tmp_path / "v1/a/link").symlink_to(tmp_path / "elsewhere/x")
    paths = [str(path) for path in (tmp_path / "data/a").iterdir()]
    sha256 = hashlib.sha256(b"1").hexdigest()
    made = FileWatch({p: FileRef(p, 1, sha256, os.stat(p).st_mtime_ns) for p in paths}, ())
    yield made
    made.close()


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_before_the_next_save(tmp_path, watch, edit):
    async def story():
        (tmp_path / "v1/a/new").write_text("2")
        (tmp_path / "v1/a/1").touch()
        await watch.check(before_saving=True)
        EDITS[edit](tmp_path)
        with pytest.raises(Edited):
            await watch.check(before_saving=True)

    asyncio.run(story())


@pytest.mark.parametrize("watch", ["local"], indirect=True)
def test_on_a_local_disk_a_save_looks_at_no_file(tmp_path, watch, monkeypatch):
    looked_at = []
    monkeypatch.setattr(file_watch, "_stamp", looked_at.append)
    (tmp_path / "v1/a/new").write_text("2")
    asyncio.run(watch.check(before_saving=True))
    assert looked_at == []
