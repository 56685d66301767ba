import signal
import sys

import pytest

import dasktrain
from dasktrain.core.state.events import AttemptStarted
from dasktrain.store.journal import JournalReader
from tests.documents import blocks, write_files

FIT = {"name": "fit", "type": "train", "function": "work:train"}


def test_the_guides_script_trains_once_and_its_results_can_be_looked_at(project):
    write_files("python.md", project)
    script, journal = (
        project.folder / "tune.py",
        project.folder / "runs/tune/output/search/.reports",
    )
    look = project.folder.joinpath("look.py").rename(project.base / "look.py")

    def tune(status=0):
        return project.spawn([sys.executable, script]).ends(status)

    assert tune().endswith("{'params.x': 0.3}\n")
    script.write_text(f"# A new first line.\n{script.read_text()}")
    assert "Continuing tune" in tune()
    events = JournalReader(journal, "step").read()
    assert sum(isinstance(event, AttemptStarted) for event in events) == 3

    script.write_text(script.read_text().replace("OPTIMUM = 0.3", "OPTIMUM = 0.9"))
    refusal = tune(status=1)
    assert 'steps.search.function: "train@' in refusal
    assert "update=True" in refusal

    seen = project.spawn([sys.executable, look], cwd=project.folder).ends()
    assert seen.startswith("1 {'loss': 0.3333333333333333} {'epoch': 3, 'loss': 0.33")
    assert seen.endswith("found {'params.x': 0.1}\nfound {'params.x': 0.3}\n")
    for line in "".join(blocks("watching.md", "sh")).splitlines():
        project.cli(*line.partition("#")[0].split()[1:], cwd=project.folder)


def test_a_path_with_overrides_fails_and_is_continued(project, capsys):
    project.write("work.py", "def train(trial): return {'n': len(open('needed').read())}")
    project.pipeline(FIT)
    given = {"cpus": 1, "gpu_ids": [], "overrides": ["steps.fit.repeats=2"]}
    with pytest.raises(dasktrain.RunFailed, match='step "fit" failed'):
        dasktrain.run(project.file, project.out, **given)
    assert "fit #1 failed: FileNotFoundError" in capsys.readouterr().out

    project.write("needed", "abc")
    run = dasktrain.run(str(project.file), project.out, quiet=True, **given)
    assert [record.performance for record in run["fit"].records] == [{"n": 3}] * 2
    assert (run.status, run.folder, capsys.readouterr().out) == ("finished", project.out, "")


@pytest.mark.parametrize(
    ("pipeline", "keywords", "says"),
    [
        ("missing.yaml", {}, "missing.yaml"),
        ("missing:pipeline", {}, 'no such file, and no module "missing"'),
        ([FIT], {}, "is a list; give a dasktrain.Pipeline or a dict"),
        ({"steps": [FIT]}, {}, 'no module "work"'),
        ({"steps": [FIT]}, {"cpus": 0}, "cpus must be a whole number"),
        ({"steps": [FIT]}, {"gpu_ids": 0}, "gpu_ids lists GPUs"),
        ({"steps": [FIT]}, {"listen": 8786}, "listen is text"),
        ({"steps": [FIT]}, {"overrides": "seed=1"}, "overrides is a list"),
        ({"steps": [FIT]}, {"project": "nowhere"}, "is not a folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_made(project, monkeypatch, pipeline, keywords, says):
    monkeypatch.chdir(project.folder)
    with pytest.raises(dasktrain.InputError, match=says):
        dasktrain.run(pipeline, **keywords)
    assert not list(project.folder.iterdir())


def test_a_scripts_classes_and_closures_reach_a_worker_after_a_ctrl_c(project):
    script = """
        import os, signal, sys
        import dasktrain

        class Scorer:
            def __init__(self, offset):
                self.offset = offset

        def make(scorer):
            return lambda trial: {"score": scorer.offset, "node": "ON_THE_NODE" in os.environ}

        signal.signal(signal.SIGINT, signal.default_int_handler)
        steps = [{"name": "fit", "type": "train", "function": make(Scorer(4))}]
        try:
            run = dasktrain.run({"steps": steps}, sys.argv[1], listen="127.0.0.1:0")
        except KeyboardInterrupt:
            sys.exit(f"interrupted: {dasktrain.open_run(sys.argv[1]).status}")
        print(run["fit"].best.performance)
    """
    argv = [sys.executable, project.write("script.py", script), project.out]
    first = project.spawn(argv)
    first.until_it_says("dasktrain worker")
    first.signal(signal.SIGINT)
    assert first.ends(1).endswith("interrupted: stopped\n")
    assert "Traceback" not in first.output
    project.assert_no_process_is_left()

    second = project.spawn(argv)
    second.until_it_says("dasktrain worker")
    project.start_worker(env={"ON_THE_NODE": "1"}).ends()
    assert second.ends().endswith("{'score': 4, 'node': 1}\n")


def test_a_modules_pipeline_runs_from_the_command_line_with_no_torch_in_the_master(project):
    # A light stand-in, first on the path of every process, that notes who imports it.
    noting = "import os\nopen('importers', 'a').write(f'{os.getpid()} ')\nmanual_seed = int"
    project.write("torch.py", noting)
    module = """
        import torch
        import dasktrain

        def train(trial):
            return {"x": trial.params["x"]}

        pipeline = dasktrain.Pipeline(steps=[
            {"name": "named", "type": "train", "function": train, "params": {"x": 1}},
            {"name": "pickled", "type": "train", "function": lambda trial: train(trial)},
        ])
    """
    project.write("plans.py", module)
    arguments = ("plans:pipeline", "--cpus", 1, "--set", "steps.named.params.x=2")
    master = project.start("run", *arguments, cwd=project.folder, env={"PYTHONPATH": "."})
    master.ends()
    importers = (project.folder / "importers").read_text().split()
    assert importers
    assert str(master.pid) not in importers
    run = dasktrain.open_run(project.folder / "runs" / "plans")
    assert run["named"].best.desc["function"] == "plans:train"
    assert run["pickled"].best.performance == {"x": 2}


def test_a_module_that_starts_a_run_as_it_is_imported_is_refused(project):
    project.write("eager.py", "import dasktrain\ndasktrain.run({'steps': []})")
    output = project.cli("run", "eager:pipeline", cwd=project.folder, status=2)
    assert 'if __name__ == "__main__"' in output
