"""Whatever a trial writes is its own, and the project stays as it was."""

import os

import pytest

from tests.gates import Gates
from tests.harness import files_of
from tests.machines import allowing
from tests.steps import grid

OVERLAYS = ("overlay", "overlay in a user namespace")
FUNCTION = """
    import os, signal, subprocess
    from pathlib import Path

    def fit(trial):
        x = str(trial.params["x"])
        if not trial.restore():
            for name in ("best.pt", "../models/net.pt", "both.txt", f"cache/{x}", "ckpt/last.pt"):
                Path(name).parent.mkdir(exist_ok=True)
                Path(name).write_text(x)
            os.symlink(Path("best.pt").absolute(), "latest")
            (trial.folder / "both.txt").write_text("in trial.folder")
            trial.report({"loss": 9}, checkpoint=True)
            Path("best.pt").write_text("after the checkpoint")
            os.kill(os.getpid(), signal.SIGKILL)
        assert sorted(os.listdir(trial.folder)) == [".dasktrain", "both.txt", "dasktrain-project"]
        names = ("best.pt", "latest", "../models/net.pt", "ckpt/last.pt")
        assert [Path(name).read_text() for name in names] == [x] * 4
        return {"loss": 1, "cached": len(os.listdir("cache"))}

    def writes(trial):
        subprocess.run(trial.params["x"], shell=True, check=True)
        return {"loss": len(Path("large.txt").read_text())}

    def overwrites(trial):
        Path(trial.params["x"]).write_text("the trial's")

    def edits(trial):
        with open("large.txt", "r+") as file:
            file.write(trial.params["x"])
        return {"loss": 1}

    def nests(trial):
        for _ in range(trial.params["x"]):
            os.mkdir("folder")
            os.chdir("folder")
        return {"loss": 1}
"""


def pipeline(project, function, values, **keys):
    project.write("f.py", FUNCTION)
    project.write("large.txt", "x" * 2**21)
    project.pipeline(grid("", values, keep="all") | {"function": f"f:{function}"}, **keys)


def kept_by(record):
    files = (file for file in record.files if file.name != "log.txt")
    return {str(file.relative_to(record.folder)): file.read_text() for file in files}


@pytest.mark.parametrize("way", [*OVERLAYS, "links and Landlock"])
def test_a_functions_files_are_resumed_and_kept_and_only_writable_is_shared(project, way):
    pipeline(project, "fit", [1, 2], writable=["cache"])
    project.write("best.pt", "my earlier model")
    far = project.write("../far/last.pt", "my earlier checkpoint")
    (project.folder / "ckpt").symlink_to(far.parent)
    before = files_of(project.folder) | files_of(far.parent)
    project.run(cpus=1, prefix=allowing(project, way))
    shared = {project.folder / "cache" / x: x.encode() for x in "12"}
    assert files_of(project.folder) | files_of(far.parent) == before | shared
    assert not (project.base / "models").exists()
    for x, record in zip("12", project.open()["search"].records, strict=True):
        own = ("best.pt", "latest", "ckpt/last.pt", "dasktrain-parent/models/net.pt", "dasktrain-project/both.txt")  # fmt: skip
        assert kept_by(record) == dict.fromkeys(own, x) | {"both.txt": "in trial.folder"}
        assert record.performance["cached"] == int(x)


def writers(project):
    return ["printf 12 > large.txt", f"printf 123 > {project.folder}/large.txt"]


@pytest.mark.parametrize("way", OVERLAYS)
def test_any_program_writes_to_the_trials_copy_by_any_path(project, way):
    pipeline(project, "writes", [*writers(project), ": <> large.txt"])
    project.env["TMPDIR"] = str(project.write("tmp/scratch in the project", "").parent)
    project.run(prefix=allowing(project, way))
    assert (project.folder / "large.txt").stat().st_size == 2**21
    kept = list(map(kept_by, project.open()["search"].records))
    assert kept == [{"large.txt": "12"}, {"large.txt": "123"}, {}]


def test_without_namespaces_landlock_refuses_such_a_write(project):
    pipeline(project, "writes", [*writers(project), "true"])
    project.run(prefix=allowing(project, "links and Landlock"))
    assert (project.folder / "large.txt").stat().st_size == 2**21
    records = project.open()["search"].records
    assert [record.status for record in records] == ["error", "error", "finished"]
    assert "Permission denied" in (records[0].folder / "log.txt").read_text()


def test_without_namespaces_a_file_that_was_only_opened_for_writing_is_not_kept(project):
    """SQLite opens a database so, which may be a whole data set."""
    pipeline(project, "edits", ["", "y"])
    project.run(prefix=allowing(project, "links and Landlock"))
    kept = map(kept_by, project.open()["search"].records)
    assert [[text[:2] for text in files.values()] for files in kept] == [[], ["yx"]]


@pytest.mark.parametrize("writer", [0, 1])
def test_without_landlock_either_such_a_write_stops_the_run(project, writer):
    pipeline(project, "writes", [writers(project)[writer]])
    assert "large.txt has changed" in project.run(prefix=allowing(project, "links"), status=1)
    assert not project.open()["search"].records[0].performance


def test_without_landlock_logs_may_grow_and_unused_code_may_be_edited(project):
    """The trial's shell stands in for the user's, since the node cannot tell them apart."""
    pipeline(project, "writes", ["echo | tee -a nohup.out submit.sh logs/0.err logs/new.out"])
    project.write("nohup.out", "x" * 2**21)
    for name in ("submit.sh", *(f"logs/{n}.err" for n in range(101))):
        project.write(name, "")
    project.run(prefix=allowing(project, "links"))


def test_links_serve_a_project_at_the_top_of_the_file_system(project):
    """As in a container, with /app or /workspace."""
    pipeline(project, "writes", ["true"])
    script = f'mount --bind {project.folder} /mnt; exec "$@"'
    bind = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", script, "-"]
    prefix = [*bind, *allowing(project, "links and Landlock")]
    project.cli("run", f"/mnt/{project.file.name}", "--out", project.base / "out", prefix=prefix)


def test_without_landlock_python_itself_refuses_the_projects_own_path(project):
    own = project.write("best.pt", "mine")
    pipeline(project, "overwrites", [str(own)])
    assert "a trial cannot change the project" in project.run(
        prefix=allowing(project, "links"), status=1
    )
    assert own.read_text() == "mine"


def test_a_node_with_a_mirror_cannot_change_the_files_that_it_links_to(project):
    pipeline(project, "writes", ["printf 1 > large.txt", "true"], files=["large.txt"])
    master = project.start_master()
    other = project.base / "copy"
    other.mkdir()
    os.link(project.folder / "large.txt", other / "large.txt")
    script = f'mount --bind {other} {project.folder}; exec "$@"'
    project.start_worker(prefix=[*allowing(project, "overlay"), "unshare", "--mount", "sh", "-ec", script, "-"])  # fmt: skip
    master.ends()
    assert (project.folder / "large.txt").stat().st_size == 2**21


def test_folders_that_are_too_deep_fail_only_their_trial(project):
    pipeline(project, "nests", [990, 300, 3])
    project.run(cpus=1)
    records = project.open()["search"].records
    assert [record.status for record in records] == ["error", "error", "finished"]
    assert all("deep" in record.message for record in records[:2])
    assert not list((project.base / "tmp").glob("*/worker@*"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"writable": ["../data"]}, "within the project"),
        ({"writable": ["/data"]}, "within the project"),
        ({"writable": ["."]}, "within the project"),
        ({"writable": ["t.py"]}, "is a file"),
        ({"writable": ["out/"]}, "command.model: lies in a writable folder"),
    ],
)
def test_a_writable_that_cannot_work_is_refused(project, keys, said):
    project.write("t.py", "")
    project.pipeline({"name": "fit", "type": "train", "command": {"run": "python t.py", "model": "out/best.pt"}}, **keys)  # fmt: skip
    assert said in project.cli("check", project.file, status=2)


LOOKS = """
    import os, subprocess
    import gates

    OPEN = open("data/old.bin", "rb")

    def looks(trial):
        if trial.params["x"] == "mounts":
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "data"], check=True)
            return {"loss": 0}
        seen = {"loss": len(os.listdir("data")), "has": int(os.path.exists("data/new.bin"))}
        gates.hold(trial.params["x"])
        return seen
"""


def looked(project, values):
    project.write("f.py", LOOKS)
    project.write("data/old.bin", "")
    project.pipeline(grid("", values, keep="all") | {"function": "f:looks"})
    return Gates(project)


@pytest.mark.parametrize("way", OVERLAYS)
def test_after_a_trial_that_wrote_nothing_the_next_sees_the_project_as_it_is_now(project, way):
    gates = looked(project, ["first", "second"])
    gates.hold("first")
    master = project.start_run(cpus=1, prefix=allowing(project, way))
    gates.reached(master, "first")
    (project.folder / "data").rename(project.base / "earlier")
    project.write("data/new.bin", "")
    os.link(project.base / "earlier/old.bin", project.folder / "data/old.bin")
    gates.release("first")
    master.ends()
    seen = [record.performance for record in project.open()["search"].records]
    assert seen == [{"loss": 1, "has": 0}, {"loss": 2, "has": 1}]


def test_a_trials_mount_is_gone_for_the_next(project):
    looked(project, ["mounts", "second"])
    project.run(cpus=1, prefix=allowing(project, "overlay"))
    assert [record.performance["loss"] for record in project.open()["search"].records] == [0, 1]
