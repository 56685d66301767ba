"""Nothing of one trial reaches the next, and a runner that is retired exits as a script does."""

import pytest

PLAIN = """
    import atexit, logging, os, sys, threading, time

    def late_report(trial):
        if trial.id == 0:
            threading.Timer(0.5, trial.report, [{"score": 99}]).start()
        else:
            time.sleep(1)
        return None if trial.id else 1

    def hoarded(trial, trials=[]):
        trials.append(trial)
        trial.report({"score": 1})
        if trial.id:
            trials[0].report({"score": 99})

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

    def imports(trial):
        assert "--lr" not in sys.argv
        os.fsync(sys.stdout.fileno())
        sys.argv.append("--lr")
        import sets_up
        os.environ["PYTHONHASHSEED"] = str(trial.seed)
        return os.getpid()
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
        return {"val_loss": os.getpid(), "was": was}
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


def test_a_trial_that_has_ended_can_report_nothing(project):
    project.write("t.py", PLAIN)
    project.pipeline(*(step(f"t:{name}", repeats=2, allow_failures=True) for name in ("late_report", "hoarded")))  # fmt: skip
    project.run(cpus=1)
    run = project.open()
    assert 99 not in {row["score"] for s in run.values() for r in s.records for row in r.history}
    assert "trial 0 has ended, so its report is refused" in run["hoarded"].records[1].message
    assert "its report is refused" in texts(run["late_report"].records, "log.txt")[0]


def test_each_trial_has_its_own_log_streams_variables_and_files(project):
    project.write("t.py", PLAIN)
    project.write("sets_up.py", "import os, sys\nos.environ['ONCE'] = '1'\nsys.path.append('lib')")
    names = ("logs", "replaces", "closes", "sets_a_variable", "leaves_a_file_open", "imports")
    names += ("registers", "prints_by_a_handler")
    project.pipeline(*(step(f"t:{name}") for name in names))
    project.run(cpus=1)
    run = {name: result.records for name, result in project.open().items()}
    assert texts(run["logs"], "train.log") == [f"INFO:root:trial {n}\n" for n in range(3)]
    for name in ("replaces", "closes"):
        assert [log[:8] for log in texts(run[name], "log.txt")] == [
            f"trial {n}\n" for n in range(3)
        ]
    assert [record.performance["score"] for record in run["sets_a_variable"]] == [1, 1, 1]
    assert "variable COUNT behind" in texts(run["sets_a_variable"], "log.txt")[0]
    assert texts(run["leaves_a_file_open"], "open.txt") == ["done"] * 3
    assert texts(run["registers"], "exit.txt") == ["done"] * 3
    assert [log.count("once") for log in texts(run["prints_by_a_handler"], "log.txt")] == [1] * 3
    assert len({record.performance["score"] for record in run["imports"]}) == 1, "it stays warm"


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


@pytest.mark.parametrize(("fresh", "library"), [(True, "os"), (False, "os"), (False, "torch")])
def test_a_retired_runner_finishes_its_threads_files_and_exit_handlers(project, fresh, library):
    project.write("t.py", EXIT_WORK.format(library=library))
    keys = {"params": {"thread": fresh}, "resources": {"fresh_process": fresh}}
    project.pipeline(step("t:fit", repeats=1, **keys))
    project.run(cpus=1)
    assert [(project.folder / f"by_{x}.txt").read_text() for x in ("buffer", "atexit")] == ["done"] * 2  # fmt: skip
    if fresh:
        records = project.open()["fit"].records
        assert texts(records, "by_thread.txt") == ["done"]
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
