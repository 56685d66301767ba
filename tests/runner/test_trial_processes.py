"""Nothing of one trial reaches the next, and a trial's process exits as a script does."""

import json
import random
import shutil
import sys

import pytest

from tests.harness import files_of
from tests.machines import WAYS_TO_ISOLATE, allowing
from tests.steps import grid

PLAIN = """
    import atexit, logging, multiprocessing, os, sys, threading, time

    def late_report(trial):
        if trial.id == 0:
            threading.Timer(0.5, trial.report, [{"score": 99}]).start()
        else:
            time.sleep(1)
        return None if trial.id else 1

    def logs(trial):
        logging.basicConfig(level=logging.INFO, filename=trial.folder / "train.log")
        logging.info("trial %s", trial.id)
        return 1

    def replaces(trial):
        print("trial", trial.id)
        sys.stdout = open(os.devnull, "w")
        return 1

    def closes(trial):
        print("trial", trial.id)
        sys.stdout.close()
        return 1

    def sets_a_variable(trial):
        os.environ["COUNT"] = str(int(os.environ.get("COUNT", 0)) + 1)
        return int(os.environ["COUNT"])

    def leaves_a_file_open(trial, files=[]):
        files.append(open(trial.folder / "open.txt", "w"))
        files[-1].write("done")
        return 1

    def registers(trial):
        atexit.register((trial.folder / "exit.txt").write_text, "done")
        return 1

    def prints_by_a_handler(trial):
        logging.getLogger().addHandler(logging.StreamHandler())
        logging.warning("once")
        return 1

    def leaves_a_fork_server(trial):  # as a DataLoader does from Python 3.14
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            pool.apply(abs, [1])
        return os.getppid()

    def imports(trial):
        assert "--lr" not in sys.argv
        os.fsync(sys.stdout.fileno())
        sys.argv.append("--lr")
        import sets_up
        os.environ["PYTHONHASHSEED"] = str(trial.seed)
        return os.getppid()
"""
WITH_TORCH = """
    import functools, os, torch

    AT_IMPORT = torch.nn.Linear(4, 2)
    FROZEN = torch.nn.Linear(4, 4).requires_grad_(False).eval()
    SCRIPTED = torch.jit.freeze(torch.jit.script(torch.nn.Linear(4, 4).eval()))
    cached = functools.cache(lambda: torch.nn.Linear(4, 2))

    def data():
        inputs = torch.randn(64, 4)
        return {"train": (inputs, (inputs[:, 0] > 0).long())}

    def net():
        return torch.nn.Sequential(AT_IMPORT)

    def trains_a_cached_model(trial):
        optimizer = torch.optim.Adam(cached().parameters(), lr=0.1, fused=True)
        for _ in range(3):
            (loss := cached()(torch.ones(4)).square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {"val_loss": loss}

    def trains_by_data(trial):
        for parameter in AT_IMPORT.parameters():
            parameter.data -= 1
        return {"val_loss": AT_IMPORT(torch.ones(4)).sum()}

    def changes_the_dtype(trial):
        third = torch.tensor(1.0) / 3
        torch.set_default_dtype(torch.float64)
        return {"val_loss": third}

    def seeds_everything(trial):
        was = torch.backends.cudnn.deterministic
        torch.backends.cudnn.deterministic = True
        torch.nn.Sequential(FROZEN, torch.nn.Linear(4, 1))(torch.ones(4)).backward()
        return {"val_loss": os.getppid(), "was": was}
"""
EXIT_WORK = """
    import atexit, pathlib, threading, time, {library}

    LOG = open("by_buffer.txt", "a")
    atexit.register(lambda: pathlib.Path("by_atexit.txt").write_text("done"))

    def fit(trial):
        LOG.write("done")
        if trial.params["thread"]:
            threading.Thread(target=late, args=[trial.folder]).start()
        return 1

    def late(folder):
        time.sleep(0.5)
        print("the thread ends")
        (folder / "by_thread.txt").write_text("done")
"""


def step(function, **keys):
    name = function.partition(":")[2]
    own = {"name": name, "type": "train", "function": function, "from": None}
    return {"objectives": {"score": "max"}, "repeats": 3, **own, **keys}


def texts(records, name):
    return [(record.folder / name).read_text() for record in records]


LEAKS = """
    import builtins, collections, functools, json, logging, math, mmap, os, random, signal
    import sqlite3, subprocess, sys, tempfile, warnings
    from pathlib import Path
    import numpy

    best, rows, generator, table = 0, open("rows.txt", "rb", buffering=0), random.Random(1), numpy.zeros(3)
    {at_import}

    class Counter:
        made = 0

    def a_global(x):
        global best
        best = max(best, x)
        return best

    def a_class_attribute(x):
        Counter.made += x
        return Counter.made

    def a_default_argument(x, seen=[]):
        seen.append(x)
        return sum(seen)

    def a_patched_library(x):
        math.tau += x
        builtins.extra = getattr(builtins, "extra", 0) + x
        numpy.seterr(divide=["warn", "ignore"][numpy.geterr()["divide"] == "warn"])
        return math.tau + builtins.extra + len(numpy.geterr()["divide"])

    def a_cache(x):
        return remembered().setdefault("first", x)

    remembered = functools.cache(dict)

    def an_array(x):
        table[0] += x
        return float(table[0])

    def a_generator(x):
        return generator.random()

    def an_open_file(x):
        return sum(rows.read(x))

    def a_variable(x):
        os.environ["SUM"] = str(int(os.environ.get("SUM", 0)) + x)
        return int(os.environ["SUM"])

    def the_umask(x):
        return os.umask(os.umask(0) ^ x % 8 * 8) % 8 + os.umask(0o022)

    def a_late_import(x):
        import late
        late.total += x
        return late.total

    def appended(path, x):
        with open(path, "a") as file:
            print(x, file=file)
        return sum(map(int, Path(path).read_text().split()))

    a_new_file = functools.partial(appended, "new.txt")
    a_large_file = functools.partial(appended, "large.txt")
    a_file_beside_the_project = functools.partial(appended, "../beside.txt")
    a_file_by_its_module = lambda x: appended(Path(__file__).resolve().parent / "data/small.txt", x)
    a_file_behind_a_link = functools.partial(appended, "linked/far.txt")

    def a_shell(x):
        return int(subprocess.check_output(f"echo {{x}} >> data/shell.txt; wc -c < data/shell.txt", shell=True))

    def a_database(x):
        with sqlite3.connect("data/rows.db") as database:
            database.execute("insert into t values (?, '')", [x])
            return database.execute("select sum(x) from t").fetchone()[0]

    def a_removed_file(x):
        names = sorted(os.listdir("many"))
        os.remove(f"many/{{names[0]}}")
        return len(names)

    def shared_memory(x):
        memory[0] += x
        return memory[0]

    def scores(deeds):
        return {{f"{{n}} {{name}}": globals()[name](x) for n, (name, x) in enumerate(json.loads(deeds))}}

    def train(trial):
        return scores(trial.params["x"]) | {{"loss": 0}}

    if __name__ == "__main__":
        print(json.dumps(scores(sys.argv[1])))
"""
DEEDS = [line.split("(")[0].split()[-1] for line in LEAKS.splitlines() if line.startswith("    def a")]  # fmt: skip
DEEDS = [name for name in DEEDS if name != "appended"] + ["the_umask", "shared_memory"]
DEEDS += [line.split()[0] for line in LEAKS.splitlines() if line.startswith("    a_")]
IMPORTS = {
    "plain": "memory = bytearray(1)",
    "with shared memory": "memory = mmap.mmap(-1, 1)",
    "that writes": "memory = bytearray(1); Path('new.txt').write_text('5 ')",
}


def write_leaking_project(project, at_import):
    import sqlite3

    project.write("leaks.py", LEAKS.format(at_import=at_import))
    project.write("late.py", "total = 0")
    project.write("large.txt", "1" + " " * 2**21)
    for name in ("rows.txt", "data/small.txt", "../beside.txt", "../far/far.txt"):
        project.write(name, "1 2 3 4 5 6 7 8 9 " * 20)
    for number in range(120):
        project.write(f"many/{number}", "")
    (project.folder / "linked").symlink_to("../far")
    with sqlite3.connect(project.folder / "data/rows.db") as database:
        database.execute("create table t as select 1 as x, zeroblob(2000000)")


@pytest.mark.parametrize(
    ("way", "kind_of_import"),
    [
        pytest.param("overlay", "plain", marks=pytest.mark.quick),
        *((way, "plain") for way in WAYS_TO_ISOLATE if way != "overlay"),
        *(("overlay", kind) for kind in IMPORTS if kind != "plain"),
    ],
)
def test_however_trials_leak_state_each_scores_what_it_scores_alone(project, way, kind_of_import):
    write_leaking_project(project, IMPORTS[kind_of_import])
    draw = random.Random(f"{way} {kind_of_import}")
    orders = [draw.sample(DEEDS, len(DEEDS))[: draw.randint(16, 20)] for _ in range(6)]
    assert all(sum(deed in order for order in orders) > 1 for deed in DEEDS)
    trials = [json.dumps([(deed, draw.randint(1, 9)) for deed in order]) for order in orders]
    project.pipeline(grid("", trials, keep="all") | {"function": "leaks:train"})
    places = (project.folder, project.base / "far")
    before = [*map(files_of, places), (project.base / "beside.txt").read_text()]
    project.run(cpus=1, prefix=allowing(project, way))
    assert [*map(files_of, places), (project.base / "beside.txt").read_text()] == before
    for record in project.open()["search"].records:
        alone = project.base / f"alone-{record.worker_id}"
        for folder in places:
            shutil.copytree(folder, alone / folder.name, symlinks=True)
        shutil.copy(project.base / "beside.txt", alone)
        script = [sys.executable, "leaks.py", record.hps["params.x"]]
        expected = json.loads(project.spawn(script, alone / "project").ends())
        assert record.performance == expected | {"loss": 0}
        is_repeated = "repeated for each trial" in (record.folder / "log.txt").read_text()
        assert is_repeated == (kind_of_import != "plain")


def test_units_with_other_modules_do_not_see_each_others_imports(project):
    project.write("a.py", "import math\nmath.tau = 1\ndef fit(trial): return math.tau")
    project.write("b.py", "import math\ndef fit(trial): return int(math.tau)")
    units = [{"name": name, "function": f"{name[0]}:fit"} for name in ("a", "b", "a2", "b2")]
    project.pipeline({"name": "fit", "type": "train", "units": units, "objectives": {"s": "max"}})
    project.run(cpus=1)
    assert [record.performance["s"] for record in project.open()["fit"].records] == [1, 6, 1, 6]


def test_the_trainers_data_is_loaded_once_and_no_trial_changes_it_for_another(project, gates):
    project.write("m.py", """
        import gates, torch

        def data():
            gates.note("loaded")
            global INPUTS
            INPUTS = torch.randn(10**6).exp()[:256].reshape(64, 4).clone()  # in several threads
            return {"train": (INPUTS, (INPUTS[:, 0] > 1).long())}

        def net():
            INPUTS.mul_(2)
            torch.randn(10**6).exp()
            return torch.nn.Linear(4, 2)
    """)  # fmt: skip
    units = [{"name": name, "seed": 5} for name in "abc"]
    project.pipeline({"name": "fit", "type": "train", "model": "m:net", "data": "m:data", "units": units, "resources": {"cpus": 2}})  # fmt: skip
    project.run()
    assert len({record.performance["val_loss"] for record in project.open()["fit"].records}) == 1
    assert gates.notes == ["loaded"]


def test_a_trial_that_has_ended_can_report_nothing(project):
    project.write("t.py", PLAIN)
    project.pipeline(step("t:late_report", repeats=2, allow_failures=True))
    project.run(cpus=1)
    records = project.open()["late_report"].records
    assert 99 not in {row["score"] for record in records for row in record.history}
    assert "its report is refused" in texts(records, "log.txt")[0]


def test_each_trial_has_its_own_log_streams_variables_and_files(project):
    project.write("t.py", PLAIN)
    project.write("sets_up.py", "import os, sys\nos.environ['ONCE'] = '1'\nsys.path.append('lib')")
    names = ("logs", "replaces", "closes", "sets_a_variable", "leaves_a_file_open", "imports")
    names += ("registers", "prints_by_a_handler", "leaves_a_fork_server")
    project.pipeline(*(step(f"t:{name}") for name in names))
    project.run(cpus=1)
    run = {name: result.records for name, result in project.open().items()}
    assert texts(run["logs"], "train.log") == [f"INFO:root:trial {n}\n" for n in range(3)]
    for name in ("replaces", "closes"):
        assert [log[:8] for log in texts(run[name], "log.txt")] == [
            f"trial {n}\n" for n in range(3)
        ]
    assert [record.performance["score"] for record in run["sets_a_variable"]] == [1, 1, 1]
    assert texts(run["leaves_a_file_open"], "open.txt") == ["done"] * 3
    assert texts(run["registers"], "exit.txt") == ["done"] * 3
    assert [log.count("once") for log in texts(run["prints_by_a_handler"], "log.txt")] == [1] * 3
    for name in ("imports", "leaves_a_fork_server"):
        assert len({record.performance["score"] for record in run[name]}) == 1, "one import"


def test_equal_trials_score_the_same_though_they_share_a_model_or_a_switch(project):
    project.write("m.py", WITH_TORCH)
    twins = {"repeats": 1, "units": [{"name": n, "seed": 5} for n in "ab"]}
    twins["objectives"] = {"val_loss": "min"}
    names = ("trains_a_cached_model", "trains_by_data", "changes_the_dtype", "seeds_everything")
    trainer = {"name": "trainer", "type": "train", "model": "m:net", "data": "m:data", **twins}
    project.pipeline(trainer, *(step(f"m:{name}", **twins) for name in names))
    project.run(cpus=1)
    for name, result in project.open().items():
        assert result.records[0].performance == result.records[1].performance, name


@pytest.mark.parametrize("library", ["os", "torch"])
def test_a_trial_finishes_its_threads_files_and_exit_handlers(project, library):
    project.write("t.py", EXIT_WORK.format(library=library))
    project.pipeline(step("t:fit", repeats=2, params={"thread": True}))
    project.run(cpus=1)
    records = project.open()["fit"].records
    for name in ("by_buffer.txt", "by_atexit.txt", "by_thread.txt"):
        assert texts(records, name) == ["done"] * 2
        assert not (project.folder / name).exists()
    assert "the thread ends" in texts(records, "log.txt")[0]


def test_a_thread_that_never_ends_is_killed_and_the_trial_stands(project):
    project.write("t.py", """
        import threading

        def fit(trial):
            threading.Thread(target=threading.Event().wait).start()
            return 1
    """)  # fmt: skip
    project.pipeline(step("t:fit", repeats=1))
    project.run()
    assert "had not exited 10 s after" in texts(project.open()["fit"].kept, "log.txt")[0]
