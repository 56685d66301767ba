"""The least that a function does with torch."""

import torch


def train(trial) -> dict[str, float]:
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.params["x"])
    loss = model(torch.ones(4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    return {"score": loss.item()}
