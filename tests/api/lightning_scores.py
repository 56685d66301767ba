"""A module whose weight is its validation loss. `test_callback_scores` starts this."""

import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from dasktrain.lightning import TrialCallback
from tests.runner.attempts import Killed, run

LOSSES = [0.5, 0.125, 0.75, 0.25, 0.625]


class Scripted(L.LightningModule):
    def __init__(self, kills):
        super().__init__()
        self.weight, self.kills = torch.nn.Parameter(torch.ones(())), lambda: kills

    def training_step(self, batch):
        if self.current_epoch in self.kills():
            self.kills().remove(self.current_epoch)
            raise Killed
        self.weight.data.fill_(LOSSES[self.current_epoch])
        return self.weight * 0

    def validation_step(self, batch):
        self.log("loss", self.weight.item(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(monitor=None, then=lambda *_: None):
    kills = {3}

    def function(trial):
        saver = ModelCheckpoint(trial.folder, monitor=monitor)
        trainer = L.Trainer(
            max_epochs=5, callbacks=[TrialCallback(trial), saver], accelerator="cpu", logger=False,
            enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(Scripted(kills), DataLoader([0, 1]), DataLoader([0]))
        return then(trial, saver)

    return function


CASES = {
    "no monitor": (fit(), {}, 0.625, 5),
    "best": (fit(), {"score": "best"}, 0.125, 2),
    "a monitor": (fit("loss"), {}, 0.125, 2),
    "last": (fit("loss"), {"score": "last"}, 0.625, None),
    "returns the final loss": (fit("loss", lambda *_: 0.625), {}, 0.625, None),
    "returns the best loss": (fit("loss", lambda *_: 0.125), {}, 0.125, 2),
    "saves the best path": (fit("loss", lambda t, s: t.save_model(s.best_model_path)), {}, 0.125, 2),
    "progress": (fit("loss"), {"progress": "global_step"}, 0.125, 4),
}  # fmt: skip

if __name__ == "__main__":
    for name, (function, keys, loss, epoch) in CASES.items():
        done = run(function, Path(sys.argv[1], name), [2], **keys)
        saved = torch.load(done.model, weights_only=False)
        found = saved.get("state_dict", saved)["weight"].item(), done.performance["loss"]
        assert (*found, done.epoch) == (loss, loss, epoch), (name, found, done.epoch)
