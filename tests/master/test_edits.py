"""A record names the code and data that made it, whatever is edited and when."""

import os
import shutil

import pytest

from tests.machines import allowing, start_on_a_far_node
from tests.steps import open_gates, train

READERS = """
    import importlib.util, multiprocessing, os, pathlib, runpy, shutil, subprocess, sys
    from trials import note, wait_for

    def printed(*command, **more):
        return int(subprocess.check_output(command, **more))

    def by_path():
        spec = importlib.util.spec_from_file_location("loaded", "value.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.VALUE

    def imported():
        import value
        return value.VALUE

    def spawned():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(imported)

    WAYS = {
        "script": lambda: printed(sys.executable, "script.py"),
        "module": lambda: printed(sys.executable, "-m", "script"),
        "shell": lambda: printed(f"cd / && {sys.executable} {os.getcwd()}/script.py", shell=True),
        "run_path": lambda: runpy.run_path("value.py")["VALUE"],
        "by_path": by_path,
        "spawned": spawned,
        "text": lambda: int(pathlib.Path("value.py").read_text().split()[-1]),
        "descriptor": lambda: int(os.read(os.open("value.py", os.O_RDONLY), 999).split()[-1]),
        "copy": lambda: int(open(shutil.copy("value.py", os.environ["GATES"])).read().split()[-1]),
        "sh": lambda: printed("sh", "run.sh"),
        "isolated": lambda: printed(sys.executable, "-E", "script.py"),
        "data": lambda: int(pathlib.Path("data/0.txt").read_text()),
    }

    def read(trial):
        if trial.id == 1:
            note("between")
            wait_for("go")
        scores = {way: WAYS[way]() for way in trial.params["ways"]}
        trial.report(scores, checkpoint=1)
"""
SCRIPT = """
    import multiprocessing, sys, value

    def own():
        return {own} * value.VALUE

    if __name__ == "__main__":
        assert __file__.endswith("project/script.py") and sys.path[0].endswith("project")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(own))
"""


def write_code(project, number):
    project.write(
        "value.py",
        f"import importlib.metadata\nlist(importlib.metadata.distributions())\nVALUE = {number}",
    )
    project.write("script.py", SCRIPT.format(own=number))


def start_reading(functions, *ways, prefix=(), **keys):
    """Returns once the first of two trials has ended, and the second has yet to read."""
    functions.write("readers.py", READERS)
    write_code(functions, 1)
    step = train("", repeats=2, params={"ways": list(ways)}) | {"function": "readers:read"}
    functions.pipeline(step, **keys)
    run = functions.start_run(cpus=1, prefix=prefix)
    run.until((functions.gates / "between").exists)
    return run


def scores_of(project):
    return {value for r in project.open()["fit"].records for value in r.performance.values()}


@pytest.mark.parametrize("way", ["overlay", "links and Landlock"])
def test_scripts_and_processes_that_a_trial_starts_run_the_stored_code(functions, way):
    ways = ("script", "module", "shell", "run_path", "by_path", "spawned", "text", "copy")
    run = start_reading(functions, *ways, "descriptor", "isolated", prefix=allowing(functions, way))
    write_code(functions, 222)
    open_gates(functions, "go")
    run.ends()
    assert scores_of(functions) == {1}


@pytest.mark.parametrize("files", [1, 300])
def test_an_edit_to_a_named_file_stops_the_run_before_anything_is_recorded(functions, files):
    for number in range(files):
        functions.write(f"data/{number}.txt", "1")
    run = start_reading(functions, "data", files=["data"])
    file = functions.folder / "data" / "0.txt"
    before = file.stat()
    file.write_text("2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    open_gates(functions, "go")
    assert "data/0.txt has changed since the run began" in run.ends(1)
    assert [record.history for record in functions.open()["fit"].records][1] == []
    assert "data/0.txt has changed" in functions.run(status=2)
    file.write_text("1")
    functions.run()
    assert scores_of(functions) == {1}


def test_a_new_file_or_a_touched_one_stops_nothing(functions):
    functions.write("data/0.txt", "1")
    run = start_reading(functions, "data", files=["data"])
    functions.write("data/new.txt", "2")
    functions.write("data/0.txt", "1")
    open_gates(functions, "go")
    run.ends()


def test_a_file_that_is_edited_before_a_node_fetches_it_stops_the_run(functions):
    functions.write("data/x.csv", "1")
    functions.pipeline(train("reads_data"), files=["data"])
    master = functions.start_master()
    functions.write("data/x.csv", "22")
    functions.start_worker()
    assert "data/x.csv has changed since the run began" in master.ends(1)


class TestCodeBesideThePipelinesFolder:
    @pytest.fixture(autouse=True)
    def layout(self, project):
        project.write("src/proj/__init__.py", "")
        self.returns(project, 1)
        project.write(
            "configs/lazy.py", "def fit(trial):\n from proj import fit\n return fit.fit(0)"
        )
        project.file = project.folder / "configs" / "one.yaml"
        paths = filter(None, (str(project.folder / "src"), project.env.get("PYTHONPATH")))
        project.env |= {"PYTHONPATH": ":".join(paths), "PYTHONDONTWRITEBYTECODE": "1"}

    def returns(self, project, score):
        file = project.write("src/proj/fit.py", f"def fit(trial): return {score}")
        os.utime(file, (1e9, 1e9))  # or it would pass for a file that a library has just made

    def step(self, function="proj.fit:fit"):
        return {"name": "fit", "type": "train", "function": function, "objectives": {"s": "max"}}

    @pytest.mark.parametrize("function", ["proj.fit:fit", "lazy:fit"])
    def test_an_edit_to_it_counts_as_changed_code(self, project, function):
        project.pipeline(self.step(function), reuse=True)
        project.run()
        self.returns(project, 2)
        assert "../src/proj/fit.py has changed" in project.run(status=2)
        project.out = project.out.with_name("second")
        project.run()
        assert project.open()["fit"].best.performance == {"s": 2}

    def test_project_names_its_folder_so_that_it_is_hashed_and_sent(self, project):
        project.pipeline(self.step(), project="..")
        for process in start_on_a_far_node(project):
            process.ends()
        self.returns(project, 2)
        assert "src/proj/fit.py has changed" in project.run(status=2)
        shutil.rmtree(project.out)
        assert "is not a folder" in project.run("--set", "project=nowhere", status=2)


def test_a_link_to_itself_in_the_project_is_skipped(functions):
    for name in ("loop", "loop.py", "data/loop"):
        functions.write("data/x.csv", "1")
        (functions.folder / name).symlink_to(os.path.basename(name))
    functions.pipeline(train("reads_data"), files=["data"])
    functions.run()
    assert functions.open()["fit"].best.performance == {"loss": 1}


@pytest.mark.parametrize("edited", ["workers/fit/0/.dasktrain/model.txt", "code/*/trials.py"])
def test_an_edit_within_the_run_folder_is_named_before_a_trial_uses_it(functions, edited):
    functions.pipeline(train("counting"), train("reads_parent", "child"))
    functions.run()
    (file,) = functions.out.glob(edited)
    file.write_text(file.read_text() + "\n")
    assert str(file) in functions.run("--redo", "child", status=1)


def test_a_models_folder_that_changes_in_mid_run_is_named(functions):
    functions.pipeline(train("counting"))
    functions.run()
    first, functions.out = functions.out, functions.out.with_name("second")
    functions.pipeline(train("reads_parent", models_folder=str(first / "output" / "fit")))
    master = functions.start_master()
    (first / "output" / "fit" / "model_0.txt").write_text("1 2 3 4")
    functions.start_worker()
    assert "has changed since it was recorded" in master.ends(1)


def test_an_edit_to_a_script_that_the_snapshot_lacks_stops_the_run(functions):
    functions.write("run.sh", "echo 1")
    run = start_reading(functions, "sh")
    functions.write("run.sh", "echo 222")
    open_gates(functions, "go")
    assert "run.sh has changed since the run began" in run.ends(1)
    assert scores_of(functions) == {1}


def test_a_script_that_a_trial_writes_is_run_as_written(project):
    project.write("job.py", "print(0)")
    project.write("t.py", """
        import pathlib, subprocess, sys

        def fit(trial):
            pathlib.Path("job.py").write_text(f"print({trial.id + 1})")
            return {"score": int(subprocess.check_output([sys.executable, "job.py"]))}
    """)  # fmt: skip
    project.pipeline({"name": "fit", "type": "train", "function": "t:fit", "repeats": 2})
    project.run(cpus=1)
    assert scores_of(project) == {1, 2}
