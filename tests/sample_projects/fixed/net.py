"""Shuffling, dropout and batch norm: all that a resume has to get right."""

import contextlib
import os
import time

import numpy
import torch
from torch import nn

PAUSE = float(os.environ.get("FIXED_PAUSE", "0"))
"""Seconds for each validation, so that a test gets to disturb a trial in the middle."""
TICKETS = os.environ.get("FIXED_TICKETS")
"""While this folder exists, each validation waits to take a file from it."""


def take_ticket():
    with contextlib.suppress(FileNotFoundError):
        while TICKETS:
            for name in os.listdir(TICKETS):
                with contextlib.suppress(FileNotFoundError):
                    return os.unlink(os.path.join(TICKETS, name))
            time.sleep(0.02)
    return None


class Net(nn.Sequential):
    def __init__(self, width):
        layers = nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)
        super().__init__(*layers, nn.Linear(width, 3))

    def forward(self, inputs):
        if not self.training:
            time.sleep(PAUSE)
            take_ticket()
        return super().forward(inputs)


def blobs():
    centres = torch.tensor(numpy.loadtxt("data/centres.csv", delimiter=","), dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (192,), generator=generator)
    inputs = centres[targets] + 0.6 * torch.randn(192, 2, generator=generator)
    rows = {"train": slice(128), "val": slice(128, 160), "test": slice(160, None)}
    return {split: (inputs[part], targets[part]) for split, part in rows.items()}
