import asyncio
import errno
import hashlib
import os

import pytest

from dasktrain import disk
from dasktrain.protocol.file_messages import FileRef
from dasktrain.worker import downloads, file_watch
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


def failing(action, code, times):
    errors = iter([OSError(code, os.strerror(code))] * times)

    def fail_first(*arguments, **options):
        if error := next(errors, None):
            raise error
        return action(*arguments, **options)

    return fail_first


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("call", [(os, "stat"), (file_watch, "sha256_of")], ids=["stat", "read"])
def test_a_network_mounts_error_is_no_edit(tmp_path, monkeypatch, code, call):
    monkeypatch.setattr(disk, "RETRY_SECONDS", (0, 0))
    (path := tmp_path / "a").write_text("1")
    watch = FileWatch({str(path): FileRef("a", 1, disk.sha256_of(path), 0)}, ())
    real = getattr(*call)
    with monkeypatch.context() as patch:
        patch.setattr(*call, failing(real, code, 3))
        with pytest.raises(OSError, match=os.strerror(code)):  # which is the node's fault
            asyncio.run(watch.check(before_saving=True))
        patch.setattr(*call, failing(real, code, 2))
        asyncio.run(watch.check(before_saving=True))


def test_a_nodes_own_copy_with_a_round_time_is_believed_only_by_its_hash(tmp_path):
    (path := tmp_path / "a").write_text("1")
    heads = FileRef("a", 1, disk.sha256_of(path), 10**18)
    for text in ("1", "2"):
        path.write_text(text)
        os.utime(path, ns=(10**18, 10**18))
        assert downloads._is_visible(heads, tmp_path, is_shared=False) == (text == "1")
