"""The digits trial: a 64-128-10 MLP or another model, with Adam, in the usual `DataLoader` loop."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from work import DIGITS_BATCH, DIGITS_EPOCHS, Report


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def wide() -> nn.Module:
    hidden = (nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(512, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


class Transformer(nn.Module):
    """Each of an image's eight rows is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(8, 32), nn.Parameter(torch.zeros(8, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embed(pixels.view(-1, 8, 8)) + self.places).mean(1))


@functools.cache
def load() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    with numpy.load(Path(__file__).with_name("digits.npz")) as arrays:
        inputs, targets = torch.from_numpy(arrays["inputs"]), torch.from_numpy(arrays["targets"])
    return {"train": (inputs[:1500], targets[:1500]), "val": (inputs[1500:], targets[1500:])}


def train(lr: float, report: Report, make_model: Callable[[], nn.Module] = network) -> None:
    torch.manual_seed(round(lr * 1e9))
    train_set, val_set = (TensorDataset(*load()[split]) for split in ("train", "val"))
    train_loader = DataLoader(train_set, batch_size=DIGITS_BATCH, shuffle=True)
    val_loader = DataLoader(val_set, batch_size=DIGITS_BATCH)
    model, criterion = make_model(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(DIGITS_EPOCHS):
        train_loss = val_loss = correct = 0.0
        model.train()
        for inputs, targets in train_loader:
            optimizer.zero_grad()
            loss = criterion(model(inputs), targets)
            loss.backward()
            optimizer.step()
            train_loss += loss.item() * len(targets)
        model.eval()
        with torch.no_grad():
            for inputs, targets in val_loader:
                outputs = model(inputs)
                val_loss += criterion(outputs, targets).item() * len(targets)
                correct += (outputs.argmax(dim=1) == targets).sum().item()
        report(
            {
                "train_loss": train_loss / len(train_set),
                "val_loss": val_loss / len(val_set),
                "val_accuracy": correct / len(val_set),
            }
        )


def as_trial(trial) -> None:
    train(trial.params["x"], trial.report)
