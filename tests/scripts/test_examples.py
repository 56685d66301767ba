"""The examples, and the pipelines that `init` writes for scripts."""

import pytest

from dasktrain.spec.load.yaml_file import read_file, read_text
from tests.documents import blocks
from tests.harness import ROOT


def test_the_script_example_learns_and_is_the_one_that_the_manual_shows(project):
    project.copy("examples/script")
    project.run("--set", "steps.sweep.trials=2")
    assert project.open()["test"].best.performance["test_accuracy"] > 0.9
    assert read_text(blocks("tutorial.md", "yaml")[0], "page").data == read_file(project.file).data


def test_the_hydra_example_keeps_a_model(project):
    project.copy("examples/hydra")
    project.run("--set", "steps.sweep.trials=1")
    best = project.open()["sweep"].best
    assert best.history[-1]["val_loss"] < best.history[0]["val_loss"]
    assert len(best.load_model()["0.bias"]) == best.hps["params.model.width"]


def step_written_for(project, script):
    project.file.unlink(missing_ok=True)
    assert "--smoke" in project.cli("init", script, cwd=project.folder)
    return read_file(project.file).data["steps"][0]


@pytest.mark.parametrize(
    ("example", "command", "rate"),
    [
        ("script", {"run": "python train.py --seed={seed}"}, "params.lr"),
        ("hydra", {"run": "python train.py seed={seed}", "args": "hydra"}, "params.optim.lr"),
    ],
)
def test_init_writes_a_pipeline_for_an_example(project, example, command, rate):
    project.copy(f"examples/{example}")
    step = step_written_for(project, "train.py")
    assert (step["command"], step["objectives"]) == (command, {"val_loss": "min"})
    assert step["space"] == {rate: {"loguniform": [0.001, 0.1]}}


def test_what_init_writes_runs_and_overwrites_nothing(project):
    project.write("my code/fit.py", """
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("-l", "--learning-rate", type=float, default=2)
        print("train loss {} | valid loss {:5.2f}".format(1, parser.parse_args().learning_rate))
    """)  # fmt: skip
    step_written_for(project, "my code/fit.py")
    project.run()
    best = project.open()["sweep"].best
    assert best.performance == {"valid_loss": round(best.hps["params.learning-rate"], 2)}
    assert "exists already" in project.cli("init", "my code/fit.py", cwd=project.folder, status=2)
    assert "No such file" in project.cli("init", ROOT / "missing.py", status=2)


@pytest.mark.parametrize(
    ("rank", "start"),
    [("os.environ['RANK']", "torchrun"), ("os.environ.get('RANK', -1)", "python")],
)
def test_init_takes_its_hints_from_the_source(project, rank, start):
    project.write("fit.py", f"""
        parser.add_argument("--max-steps", default=-1)
        if int({rank}) >= 0:
            init_process_group()
        torch.save(state, os.path.join(folder, "ckpt.pt"))
    """)  # fmt: skip
    assert step_written_for(project, "fit.py")["command"] == {"run": f"{start} fit.py"}
    text = project.file.read_text()
    for hint in (
        "max-steps: -1",
        "checkpoint: ckpt.pt",
        '{checkpoint}"  # the script shows no such',
    ):
        assert hint in text
