"""The project of the half-done runs in tests/fixtures. Its hash is in their fingerprints, so
it must never change."""

import os
import threading

import torch
from torch import nn

HOLD_EPOCH = 4


def begin_epoch(who, epoch):
    """Notes each epoch outside the run folder, and hangs in one if a kill is to come."""
    if notes := os.environ.get("STORED_NOTES"):
        with open(notes, "a") as file:
            print(who, epoch, file=file)
    if epoch == HOLD_EPOCH and os.environ.get("STORED_HOLD"):
        threading.Event().wait()


class Note:
    def on_epoch_start(self, training):
        begin_epoch("trainer", training.epoch)


def model(width):
    layers = nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(width, 2))


def data():
    inputs = torch.randn(96, 2, generator=torch.Generator().manual_seed(0))
    targets = (inputs[:, 0] > inputs[:, 1]).long()
    rows = {"train": slice(64), "val": slice(64, 80), "test": slice(80, None)}
    return {split: (inputs[part], targets[part]) for split, part in rows.items()}


def own_loop(trial):
    inputs, targets = data()["train"]
    state = trial.restore() or {"epoch": 0, "weight": torch.randn(2, 2)}
    while (epoch := state["epoch"] + 1) <= trial.params["epochs"]:
        begin_epoch("function", epoch)
        weight = state["weight"].requires_grad_()
        loss = nn.functional.cross_entropy(inputs @ weight, targets)
        loss.backward()
        state = {"epoch": epoch, "weight": (weight - 0.5 * weight.grad).detach()}
        with (trial.folder / "epochs.txt").open("a") as file:
            print(epoch, file=file)
        trial.report({"val_loss": loss.item()}, checkpoint=state)
    trial.save_model({"weight": state["weight"]})
