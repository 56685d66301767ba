import os
import signal
import sys

import pytest

from dasktrain.errors import TrialError
from dasktrain.spec.load.yaml_file import read_file
from tests.documents import write_files
from tests.harness import ROOT

pytest.importorskip("transformers")

HELD = """
    import gates, hf
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from dasktrain.transformers import TrialCallback

    class Gate(TrainerCallback):
        def __init__(self, name):
            self.name = name

        def on_step_begin(self, args, state, control, **_):
            gates.hold(f"{self.name}-{state.global_step}")
            gates.note(self.name, state.global_step)

        def on_epoch_end(self, args, state, control, **_):
            gates.hold(f"{self.name}-before-evaluating-{state.global_step}")

    def train(trial):
        arguments = TrainingArguments(
            "shared", learning_rate=0.01, num_train_epochs=3, eval_strategy="epoch", save_steps=3,
            eval_on_start=True,
        )
        trainer = Trainer(hf.model(), arguments, train_dataset=hf.ROWS, eval_dataset=hf.ROWS)
        trainer.add_callback(TrialCallback(trial))
        trainer.add_callback(Gate(trial.params["name"]))
        trainer.train()
"""


def test_a_trainer_is_searched_pruned_killed_within_an_epoch_and_resumed(project, gates):
    import torch
    from safetensors.torch import load_file

    write_files("frameworks.md", project)
    project.write("held.py", HELD)
    killed = {
        "name": "killed",
        "type": "search",
        "function": "held:train",
        "seed": 1,
        "keep": "all",
        "retries": 2,
    }
    killed |= {"space": {"params.name": {"choice": ["calm", "hit"]}}, "sampler": "grid"}
    steps = read_file(project.folder / "hf.yaml").data["steps"]
    killed["objectives"] = {"eval_loss": "min"}
    paused = {"name": "paused", "pruner": "auto", "space": {"params.name": {"choice": ["rests"]}}}
    project.pipeline(*steps, killed, killed | paused | {"reproducible": 1})
    kills = "hit-13", "hit-before-evaluating-24"
    gates.hold(*kills)
    master = project.start_run(cpus=1)
    for gate in kills:
        os.kill(gates.reached(master, gate), signal.SIGKILL)
        gates.release(gate)
    master.ends()

    run = project.open()
    assert [(r.status, r.current_epoch) for r in run["search"].records] == [("finished", 4), ("pruned", 3)]  # fmt: skip
    calm, hit = run["killed"].records
    steps = [int(note.split()[1]) for note in gates.notes if note.startswith("hit")]
    assert steps == [*range(13), *range(12, 24), *range(21, 24)]  # an epoch has 8
    scores = [[(row["step"], row["eval_loss"]) for row in r.history] for r in (calm, hit)]
    assert scores[0] == scores[1]
    assert [step for step, _ in scores[0]] == [8, 16, 24]
    rested = run["paused"].best
    assert rested.attempts == 2
    assert [note for note in gates.notes if "rests" in note] == [f"rests {n}" for n in range(24)]
    for other in (hit, rested):
        weights = [load_file(record.load_model() / "model.safetensors") for record in (calm, other)]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (hit.load_model() / "config.json").exists()
    assert not list(project.folder.glob("**/checkpoint-*"))


RANKS = """
    import gates, hf, held
    from transformers import Trainer, TrainingArguments
    from dasktrain.transformers import TrialCallback

    def train(trial):
        name = f"{trial.params['name']}{trial.rank}"
        arguments = TrainingArguments(
            use_cpu=True, ddp_backend="gloo", learning_rate=0.01, num_train_epochs=3,
            eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True,
            greater_is_better=True,  # so that the last is not the best
        )
        trainer = Trainer(
            hf.model(), arguments, train_dataset=hf.ROWS, eval_dataset=hf.ROWS,
            callbacks=[TrialCallback(trial), held.Gate(name)],
        )
        trainer.train()
        gates.note("weights", sum(p.sum().item() for p in trainer.model.parameters()))
        try:
            trainer.train()
        except Exception as error:
            gates.note(error)
"""


def test_two_ranks_resume_exactly_both_get_the_best_model_and_neither_trains_twice(project, gates):
    write_files("frameworks.md", project)
    project.write("held.py", HELD)
    project.write("ranks.py", RANKS)
    units = [{"name": name, "params": {"name": name}} for name in ("calm", "hit")]
    step = {"name": "fit", "type": "train", "function": "ranks:train", "processes": 2, "seed": 1}
    project.pipeline(step | {"units": units, "retries": 2})
    gates.hold("hit1-6", "hit1-9")
    master = project.start_run(cpus=1)
    os.kill(gates.reached(master, "hit1-6"), signal.SIGKILL)
    gates.release("hit1-6")
    os.kill(gates.reached(master, "hit1-9"), signal.SIGTERM)  # rank 0 hears of it from rank 1
    gates.release("hit1-9")
    master.ends()
    steps = [int(note.split()[1]) for note in gates.notes if note.startswith("hit1")]
    assert steps == [*range(6), *range(4, 12)]  # an epoch has 4, and the stop repeats none
    assert project.open()["fit"].records[1].attempts == 3
    calm, hit = ([row["eval_loss"] for row in r.history] for r in project.open()["fit"].records)
    assert (calm, len(calm)) == (hit, 3)
    for record in project.open()["fit"].records:
        assert record.performance["eval_loss"] == max(calm) != calm[-1]
    weights = [note for note in gates.notes if note.startswith("weights")]
    assert (len(weights), len(set(weights))) == (4, 1)
    assert sum("only one call of train" in note for note in gates.notes) == 4


def test_a_stopped_trainer_repeats_no_step_and_loses_no_evaluation(project):
    argv = [sys.executable, "-m", "tests.api.transformers_cases", project.base / "cases"]
    project.spawn(argv, cwd=ROOT).ends()


def test_a_version_that_lacks_a_private_method_is_refused(monkeypatch):
    from dasktrain.transformers import Trainer, TrialCallback

    TrialCallback(None)
    monkeypatch.delattr(Trainer, "_load_best_model")
    with pytest.raises(TrialError, match="has no _load_best_model"):
        TrialCallback(None)
