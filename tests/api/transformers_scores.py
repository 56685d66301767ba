"""A model whose weight is its loss. `test_callback_scores` starts this."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainerCallback, TrainingArguments

from dasktrain.transformers import TrialCallback
from tests.runner.attempts import Killed, run

LOSSES = [0.5, 0.125, 0.75, 0.25, 0.625]
ROWS = [{"x": torch.ones(1), "labels": 0}] * 2


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x, labels):
        return {"loss": self.weight.sum(), "logits": x}


def train(**settings):
    kills = {3}

    class Script(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if (epoch := state.global_step // 2) in kills:
                kills.remove(epoch)
                raise Killed
            model.weight.data.fill_(LOSSES[epoch])

    def function(trial):
        arguments = TrainingArguments(
            eval_strategy="epoch", save_strategy="epoch", num_train_epochs=5, learning_rate=0,
            per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True, **settings,
        )  # fmt: skip
        rows, callbacks = {"train_dataset": ROWS, "eval_dataset": ROWS}, [TrialCallback(trial)]
        Trainer(Scripted(), arguments, callbacks=[*callbacks, Script()], **rows).train()

    return function


CASES = {
    "plain": (train(), {}, 0.625, 5),
    "best": (train(), {"score": "best"}, 0.125, 2),
    "loads the best": (train(load_best_model_at_end=True), {}, 0.125, 2),
    "loads the best under last": (train(load_best_model_at_end=True), {"score": "last"}, 0.125, 2),
    "progress": (train(), {"score": "best", "progress": "global_step"}, 0.125, 4),
}

if __name__ == "__main__":
    for name, (function, keys, loss, epoch) in CASES.items():
        done = run(function, Path(sys.argv[1], name), [2], "eval_loss", **keys)
        weight = load_file(done.model / "model.safetensors")["weight"].item()
        found = weight, done.performance["eval_loss"], done.epoch
        assert found == (loss, loss, epoch), (name, found)
