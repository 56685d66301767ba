"""A small network for scikit-learn's 1,797 handwritten digits of 8 x 8 pixels.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
from the UCI Machine Learning Repository. It comes with scikit-learn.
"""

import torch
from torch import nn


class MLP(nn.Sequential):
    def __init__(self, width: int = 128) -> None:
        super().__init__(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def load_digits() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    from sklearn import datasets

    pixels, labels = datasets.load_digits(return_X_y=True)
    inputs, targets = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    rows = {"train": order[:1197], "val": order[1197:1497], "test": order[1497:]}
    return {split: (inputs[chosen], targets[chosen]) for split, chosen in rows.items()}
