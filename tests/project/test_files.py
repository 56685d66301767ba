import pytest

from dasktrain.errors import InputError
from dasktrain.project import data_files
from dasktrain.project.snapshot import Snapshot
from tests.harness import write_files_in


def test_a_snapshot_leaves_out_runs_environments_and_ignored_files(tmp_path):
    kept = ["net.py", "pkg/__init__.py", "pkg/gen_keep.py"]
    left = ["old/a.py", "gen_a.py", "pkg/local.py", "env/lib.py", "runs/r/code/net.py", ".git/a.py"]
    write_files_in(
        tmp_path, dict.fromkeys([*kept, *left, "env/pyvenv.cfg", "runs/r/.reports", "x.txt"], "")
    )
    write_files_in(
        tmp_path, {".gitignore": "old/\ngen_*\n", "pkg/.gitignore": "/local.py\n!gen_keep.py\n"}
    )
    (tmp_path / "pkg" / "up").symlink_to(tmp_path)
    assert sorted(Snapshot.take(tmp_path, {}, None).sources) == kept


def test_named_files_are_files_folders_or_patterns(tmp_path):
    write_files_in(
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
