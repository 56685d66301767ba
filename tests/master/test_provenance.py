"""A record names its libraries, and no result outlasts a file or a library that made it."""

import shutil
import sqlite3
import subprocess

from tests.harness import write_files_in
from tests.machines import allowing
from tests.steps import open_gates

TRIALS = """
    import os, pathlib, sqlite3, mylib
    from trials import note, wait_for

    def fit(trial):
        pathlib.Path("own.txt").write_text(str(os.getpid()))
        pathlib.Path("own.txt").read_text()
        return {"data": float(open("data.csv").read()), "lib": mylib.VALUE}

    def pauses(trial):
        first = trial.restore() or mylib.VALUE
        trial.report({"first": first}, checkpoint=first)
        note("saved")
        wait_for("go")
        return {"first": first, "last": mylib.VALUE}

    def waits(trial):
        if trial.id == 1:
            note("between")
            wait_for("go")
        return {"data": sqlite3.connect("data.db").execute("pragma user_version").fetchone()[0]}
"""


def install(project, version, folder="site"):
    """Returns the variables with which Python finds this version of `mylib`."""
    site = project.base / folder
    shutil.rmtree(site, ignore_errors=True)
    files = {
        "mylib.py": f"VALUE = {version[0]}",
        f"my_lib-{version}.dist-info/METADATA": f"Name: My.Lib\nVersion: {version}\n",
        f"my_lib-{version}.dist-info/RECORD": "mylib.py,,\n",
    }
    write_files_in(site, files)
    return {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}


def prepare(functions, function, repeats=1, **keys):
    functions.write("t.py", TRIALS)
    functions.env |= install(functions, "1.0")
    step = {"name": "fit", "type": "train", "function": f"t:{function}", "repeats": repeats}
    functions.pipeline(step, **keys)


def scores(project):
    return [record.performance for record in project.open()["fit"].records]


def test_a_read_file_or_a_library_that_has_changed_counts_as_changed_code(functions):
    prepare(functions, "fit", reuse=True)
    functions.write("data.csv", "1")
    git = ["git", "-C", functions.folder, "-c", "user.name=a", "-c", "user.email=a@b"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "first", "--allow-empty"], check=True)
    functions.run()
    first = functions.out

    functions.write("data.csv", "1")
    functions.out = first.with_name("reused")
    functions.run()
    functions.write("data.csv", "5")
    assert "data.csv has changed" in functions.run(status=2)
    (record,) = functions.open()["fit"].records
    assert (record.reused_from, record.environment["packages"]["my-lib"]) == ("../run", "1.0")
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert functions.open().commit == record.commit == commit

    functions.out = first.with_name("new-data")
    functions.run()
    assert scores(functions) == [{"data": 5, "lib": 1}]
    install(functions, "2.0")
    functions.out = first.with_name("new-library")
    functions.run()
    assert scores(functions) == [{"data": 5, "lib": 2}]

    functions.out, more = first, ("--set", "steps.fit.repeats=2", "--update")
    refusal = functions.run(*more, status=2)
    assert "my-lib 1.0 is now 2.0" in refusal
    assert "own.txt" not in refusal
    functions.run(*more, "--keep-results")
    assert scores(functions) == [{"data": 1, "lib": 1}, {"data": 5, "lib": 2}]
    old, new = functions.open()["fit"].records
    assert [each.environment["packages"]["my-lib"] for each in (old, new)] == ["1.0", "2.0"]
    assert (old.outdated, new.outdated) == ("older data and libraries", None)
    compared = functions.cli("compare", first, first.with_name("reused"))
    assert "data.csv" in compared and "my-lib" in compared


def test_a_trial_keeps_its_checkpoint_across_an_accepted_library(functions):
    prepare(functions, "pauses")
    run = functions.start_run()
    run.until((functions.gates / "saved").exists)
    functions.cli("stop", functions.out)
    run.ends(143)
    install(functions, "2.0")
    open_gates(functions, "go")
    functions.run("--keep-results")
    (record,) = functions.open()["fit"].records
    assert record.performance == {"first": 1, "last": 2}
    assert record.environment["earlier_packages"] == {"my-lib": ["1.0"]}


def test_an_edit_to_a_file_that_a_trial_has_read_stops_the_run(functions):
    prepare(functions, "waits", repeats=2)
    database = sqlite3.connect(functions.folder / "data.db")
    database.execute("pragma user_version = 1")
    run = functions.start_run(cpus=1)
    run.until((functions.gates / "between").exists)
    database.execute("pragma user_version = 2")
    database.close()
    open_gates(functions, "go")
    assert "data.db has changed since" in run.ends(1)
    assert scores(functions) == [{"data": 1}, {}]


def test_a_node_with_another_version_of_a_library_is_named_and_gives_no_result(functions):
    prepare(functions, "fit")
    functions.write("data.csv", "1")
    functions.write("s.py", "import mylib\nprint('lib:', mylib.VALUE * int(open('n.txt').read()))")
    functions.write("n.txt", "1")
    functions.pipeline(
        {"name": "fit", "type": "train", "function": "t:fit", "repeats": 2},
        {"name": "script", "type": "train", "from": None, "after": [],
         "command": "sh -c 'cat large.txt > /dev/null; python s.py'",
         "objectives": {"lib": "max"}},
    )  # fmt: skip
    functions.write("large.txt", "1" * 2**21)
    links = allowing(functions, "links and Landlock")
    master = functions.start_master()
    functions.start_worker(env=install(functions, "2.0", "other"))
    master.until(lambda: master.output.count("it has my-lib 2.0") == 2 or not master.running)
    functions.start_worker(env=install(functions, "1.0+cpu", "same"), prefix=links)
    master.ends()
    run = functions.open()
    assert [record.attempts for record in run["fit"].records] == [1, 1]
    for record in (*run["fit"].records, *run["script"].records):
        assert record.performance["lib"] == 1
        assert record.environment["packages"]["my-lib"] == "1.0+cpu"
    functions.write("n.txt", "3")
    functions.write("large.txt", "3")
    assert "large.txt has changed\n  n.txt has changed" in functions.run(status=2)
