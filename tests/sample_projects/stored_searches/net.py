"""The project of the stored pausing and fused searches. Its hash is in their fingerprints, so it
must never change."""

import os
import threading

import torch
from torch import nn


class Note(torch.optim.lr_scheduler.LRScheduler):
    """Notes each epoch's end outside the run folder, and hangs at one if a kill is to come."""

    def get_lr(self):
        if self.last_epoch and (notes := os.environ.get("STORED_NOTES")):
            with open(notes, "a") as file:
                print(self.last_epoch, file=file)
        if self.last_epoch == 3 and os.environ.get("STORED_HOLD"):
            threading.Event().wait()
        return self.base_lrs


def model():
    return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Dropout(0.2), nn.Linear(4, 2))


def data():
    inputs = torch.randn(80, 2, generator=torch.Generator().manual_seed(0))
    targets = (inputs[:, 0] > inputs[:, 1]).long()
    return {"train": (inputs[:64], targets[:64]), "val": (inputs[64:], targets[64:])}
