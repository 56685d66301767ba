"""A trial's working directory has one path in all of its attempts."""

import os
import shutil
from pathlib import Path

import pytest

from dasktrain.isolation import roots
from tests.machines import allowing, hiding

FUNCTION = """
    import os, subprocess
    from pathlib import Path
    import gates

    HERE = Path(__file__).parent

    def fit(trial):
        x = trial.params["x"]
        if not (saved := trial.restore()):
            (HERE / "large.txt").write_text(x)
            trial.report({"loss": 2}, checkpoint=(saved := {"path": os.path.abspath("large.txt")}))
        gates.note(x, subprocess.check_output("/bin/pwd", text=True).strip())
        gates.hold(x)
        assert Path(saved["path"]).read_text() == x
        return {"loss": 1}
"""


@pytest.mark.parametrize(
    ("first", "second"),
    [("overlay", "overlay in a user namespace"), ("links and Landlock", "links"), ("links", "overlay")],
)  # fmt: skip
def test_the_path_outlasts_a_kill_and_a_move_to_another_node(project, gates, first, second):
    project.write("f.py", FUNCTION)
    large = project.write("large.txt", "-" * 2**21)
    keys = {"function": "f:fit", "objectives": {"loss": "min"}, "sampler": "grid"}
    project.pipeline({"name": "s", "type": "search", "space": {"params.x": {"choice": ["a", "b"]}}, **keys})  # fmt: skip
    gates.hold("a", "b")
    run = project.start_run(prefix=allowing(project, first))
    for number, place in enumerate("ab"):
        gates.reached(run, place)
        gates.saved(run, "s", number, 1)
    run.kill()
    project.assert_no_process_is_left()
    gates.release("a", "b")
    master = project.start_master()
    join = shutil.copy(project.out / "join.json", project.base)
    # A namespace with another user id stands for a node that has one.
    prefix = [*hiding(project, os.uname().nodename), *allowing(project, second)]
    project.start_worker("--scratch", "other", join=join, prefix=prefix).ends()
    master.ends()
    assert [record.status for record in project.open()["s"].records] == ["finished"] * 2
    assert sorted(gates.notes[:2]) == sorted(gates.notes[2:])
    assert large.stat().st_size == 2**21
    assert not any(Path(note.split(maxsplit=1)[1]).exists() for note in gates.notes)


def test_a_root_has_one_view_and_is_swept_only_when_unused(tmp_path):
    root = roots.homes(tmp_path)[1] / "trial"
    claim = roots.Claim(root, is_mount_point=False)
    (root / "files").mkdir(parents=True)
    for is_mount_point in (False, True):
        with pytest.raises(BlockingIOError if is_mount_point else OSError):
            roots.Claim(root, is_mount_point=is_mount_point)
    roots.sweep(tmp_path)
    assert (root / "files").exists()
    claim.release()
    roots.sweep(tmp_path)
    assert not root.exists()


def test_a_home_that_others_can_enter_and_a_path_outside_any_home_are_not_used(tmp_path):
    home = roots.homes(tmp_path)[1]
    assert roots.is_root(home / "trial", tmp_path)
    assert not any(roots.is_root(path, tmp_path) for path in (tmp_path / "data", home / ".."))
    home.mkdir()
    home.chmod(0o755)
    with pytest.raises(PermissionError):
        roots.Claim(home / "trial", is_mount_point=True)
