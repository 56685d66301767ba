"""Folders that are deeper than Python's recursion limit and than the longest path."""

import os
import subprocess
import sys

import pytest

from dasktrain import disk
from dasktrain.protocol.masking import Mask
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.uploads import UnsavableFolder, Uploads
from tests.harness import require


@pytest.fixture
def top(tmp_path):
    yield tmp_path / "top"
    subprocess.run(["rm", "-rf", tmp_path], check=True)  # pytest's own cleanup recurses


def nest(folder, depth):
    folder.mkdir(exist_ok=True)
    here = os.open(folder, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=here)
        here, above = os.open("d", os.O_RDONLY, dir_fd=here), here
        os.close(above)
    os.close(os.open("x", os.O_CREAT, dir_fd=here))
    os.close(here)


def test_any_depth_is_removed_and_no_link_is_followed(top, tmp_path):
    nest(top, 5000)
    nest(tmp_path / "kept", 0)
    (top / "d/link").symlink_to(tmp_path / "kept")
    disk.remove(top)
    assert not top.exists()
    assert (tmp_path / "kept/x").exists()


def test_folders_without_permissions_are_removed(top):
    nest(top, 3)
    for name, mode in (("d/d/d", 0o500), ("d/d", 0o400), ("d", 0), (".", 0o100)):
        (top / name).chmod(mode)
    as_a_user = ["setpriv", "--bounding-set=-all"] if os.getuid() == 0 else []
    code = f"from dasktrain import disk; disk.remove(disk.Path({str(top)!r}))"
    subprocess.run([*as_a_user, sys.executable, "-c", code], check=True)
    assert not top.exists()


def test_a_deep_folder_is_listed_and_synced(top):
    nest(top, 1200)
    assert [name for name, _ in disk.walk(top)] == ["d/" * 1200 + "x"]
    disk.sync_tree(top)


@pytest.mark.parametrize("depth", [990, 5000])
def test_a_deep_trial_folder_is_the_trials_error(top, depth):
    nest(top, depth)
    with pytest.raises(UnsavableFolder, match="deep"):
        list(Uploads(top, Mask({}, {})).batches(()))


def test_the_next_worker_sweeps_a_deep_folder(top):
    killed = Scratch(top)
    nest(killed.root, 3000)
    os.close(killed._lock)
    Scratch(top).close()
    assert not killed.root.exists()


def test_a_long_chain_of_links_is_the_trials_error(top):
    top.mkdir()
    for number in range(1500):
        (top / str(number)).symlink_to(str(number + 1))
    with pytest.raises(UnsavableFolder, match="link"):
        list(Uploads(top, Mask({}, {})).batches(()))


def test_a_mount_is_not_entered(top, tmp_path):
    require("unshare", "--mount", "mount", "--bind", "/mnt", "/mnt")
    nest(top, 1)
    nest(tmp_path / "kept", 0)
    (top / "view").mkdir()
    code = "from dasktrain import disk; disk.remove(disk.Path('top'), ignore_errors=True)"
    mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind kept top/view; exec "$@"', "-"]
    subprocess.run([*mounted, sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert os.listdir(top) == ["view"]
    assert (tmp_path / "kept/x").exists()
