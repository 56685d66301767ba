"""Two networks for scikit-learn's handwritten digits.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
from the UCI Machine Learning Repository. It comes with scikit-learn.
"""

import torch
from torch import nn


def linear() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def conv() -> nn.Module:
    return nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))


def digits(noise: float = 0.0) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """`train` has the given noise. There are two test sets, each scored under its own name."""
    from sklearn.datasets import load_digits

    found = load_digits()
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(found.target), generator=generator)
    images = torch.tensor(found.images / 16, dtype=torch.float32).unsqueeze(1)[order]
    labels, speckles = (
        torch.tensor(found.target)[order],
        torch.randn(images.shape, generator=generator),
    )
    return {
        "train": (images[300:] + noise * speckles[300:], labels[300:]),
        "test": (images[:300], labels[:300]),
        "test_noisy": (images[:300] + 0.4 * speckles[:300], labels[:300]),
    }
