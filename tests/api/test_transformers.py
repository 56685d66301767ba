import os
import signal

import pytest

from dasktrain.spec.yaml_file import read_file
from tests.documents import write_files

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

    def train(trial):
        arguments = TrainingArguments(
            "shared", learning_rate=0.01, num_train_epochs=3, eval_strategy="epoch", save_steps=3
        )
        trainer = Trainer(hf.model(), arguments, train_dataset=hf.ROWS, eval_dataset=hf.ROWS)
        trainer.add_callback(TrialCallback(trial))
        trainer.add_callback(Gate(trial.params["name"]))
        trainer.train()
"""


def test_a_trainer_is_searched_pruned_killed_within_an_epoch_and_resumed(project, gates):
    import torch
    from safetensors.torch import load_file

    write_files("existing-code.md", project)
    project.write("held.py", HELD)
    killed = {
        "name": "killed",
        "type": "search",
        "function": "held:train",
        "seed": 1,
        "keep": "all",
    }
    killed |= {"space": {"params.name": {"choice": ["calm", "hit"]}}, "sampler": "grid"}
    steps = read_file(project.folder / "hf.yaml").data["steps"]
    project.pipeline(*steps, killed | {"objectives": {"eval_loss": "min"}})
    gates.hold("hit-13")
    master = project.start_run(cpus=1)
    os.kill(gates.reached(master, "hit-13"), signal.SIGKILL)
    gates.release("hit-13")
    master.ends()

    run = project.open()
    assert [(r.status, r.current_epoch) for r in run["search"].records] == [("finished", 4), ("pruned", 3)]  # fmt: skip
    calm, hit = run["killed"].records
    steps = [int(note.split()[1]) for note in gates.notes if note.startswith("hit")]
    assert steps == [*range(13), *range(12, 24)]  # an epoch has 8
    scores = [[(row["step"], row["eval_loss"]) for row in r.history] for r in (calm, hit)]
    assert scores[0] == scores[1]
    assert [step for step, _ in scores[0]] == [8, 16, 24]
    weights = [load_file(record.load_model() / "model.safetensors") for record in (calm, hit)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (hit.load_model() / "config.json").exists()
    assert not list(project.folder.glob("**/checkpoint-*"))
