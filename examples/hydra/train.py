"""Fits a noisy wave. It is an ordinary Hydra program, which knows nothing of dasktrain."""

import logging
from pathlib import Path

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from torch import nn

log = logging.getLogger(__name__)


def wave(points, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = 6 * torch.rand(points, 1, generator=generator) - 3
    return inputs, torch.sin(2 * inputs) + 0.1 * torch.randn(points, 1, generator=generator)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    torch.manual_seed(config.seed)
    width = config.model.width
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = hydra.utils.instantiate(config.optim, model.parameters())
    state = torch.load(config.resume) if config.resume else {"epoch": 0}
    if config.resume:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    folder = Path(HydraConfig.get().runtime.output_dir)
    (inputs, targets), validation = wave(config.points, seed=1), wave(500, seed=2)
    for epoch in range(state["epoch"] + 1, config.epochs + 1):
        for batch, wanted in zip(inputs.split(16), targets.split(16), strict=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), wanted).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(validation[0]), validation[1])
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, folder / "last.pt")
        log.info("epoch=%d val_loss=%.5f", epoch, loss)
    torch.save(model.state_dict(), folder / "model.pt")


if __name__ == "__main__":
    main()
