"""One fit as a script for torchrun, as a function, and for the trainer."""

import os
import sys

import gates
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

EPOCHS = 4


def model():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1)


def data():
    inputs = torch.randn(32, 2, generator=torch.Generator().manual_seed(0))
    rows = (inputs, inputs @ torch.tensor([[2.0], [-1.0]]))
    return {"train": rows, "val": rows}


def begin_epoch(name, epoch):
    rank = os.environ.get("RANK", "0")
    gates.hold(f"{name}-{epoch}-{rank}")
    gates.note(name, epoch, rank, os.uname().nodename)
    if os.path.exists(f"{gates.FOLDER}/fail-{rank}"):
        raise ValueError(f"the mistake of rank {rank}")


class Gate:
    def on_epoch_start(self, training):
        begin_epoch("trainer", training.epoch)


def epochs(name, net, done, rank=0, size=1):
    """Each process takes its share of the same batches. Yields each epoch and its loss."""
    wrapped = DistributedDataParallel(net) if size > 1 else net
    optimizer, (inputs, targets) = torch.optim.SGD(net.parameters(), 0.1), data()["train"]
    for epoch in range(done + 1, EPOCHS + 1):
        begin_epoch(name, epoch)
        for rows in torch.arange(len(inputs)).split(8):
            share = rows[rank::size]
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(wrapped(inputs[share]), targets[share]).backward()
            optimizer.step()
        yield epoch, torch.nn.functional.mse_loss(net(inputs), targets).item()


def function(trial):
    if trial.world_size > 1:
        distributed.init_process_group("gloo")
    net = model()
    done, weights = trial.restore() or (0, net.state_dict())
    net.load_state_dict(weights)
    (trial.folder / "writer").write_text(f"{trial.rank} of {trial.world_size} on {trial.device}")
    try:
        for epoch, loss in epochs("function", net, done, trial.rank, trial.world_size):
            loss += trial.rank + trial.params.get("penalty", 0)
            trial.report({"val_loss": loss}, checkpoint=(epoch, net.state_dict()))
    except BaseException as error:
        gates.note("stopped", type(error).__name__, trial.rank, trial.device)
        raise
    trial.save_model(net)


def script():
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo")
    net = model()
    done, weights = torch.load(sys.argv[1]) if sys.argv[1:] else (0, net.state_dict())
    net.load_state_dict(weights)
    for epoch, loss in epochs("script", net, done, rank, size):
        print(f"val_loss: {loss + rank}")  # on every rank, and with no epoch
        if rank == 0:
            torch.save((epoch, net.state_dict()), "last.pt")
    torch.save(net.state_dict(), f"model-{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    script()
