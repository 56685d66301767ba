"""Tells three spirals apart. It is an ordinary script, which knows nothing of dasktrain."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--resume", help="a checkpoint to resume from")
parser.add_argument("--test", help="weights to score on the test points, without training")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


def spirals(points, seed):
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (points,), generator=generator)
    radius = 0.1 + torch.rand(points, generator=generator)
    angle = 2.094 * arm + 5 * radius + 0.3 * torch.randn(points, generator=generator)
    return torch.view_as_real(torch.polar(radius, angle)).to(device), arm.to(device)


@torch.no_grad()
def score(inputs, targets):
    outputs = model(inputs)
    accuracy = (outputs.argmax(1) == targets).float().mean()
    return nn.functional.cross_entropy(outputs, targets), accuracy


torch.manual_seed(args.seed)
hidden = nn.Linear(2, args.width), nn.ReLU(), nn.Linear(args.width, args.width), nn.ReLU()
model = nn.Sequential(*hidden, nn.Linear(args.width, 3)).to(device)

if args.test:
    model.load_state_dict(torch.load(args.test, map_location=device))
    loss, accuracy = score(*spirals(1000, seed=3))
    print(f"test_loss: {loss:.4f}  test_accuracy: {accuracy:.3f}")
    raise SystemExit

optimizer, done = torch.optim.Adam(model.parameters(), args.lr), 0
if args.resume:
    weights, moments, done = torch.load(args.resume, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

inputs, targets = spirals(4000, seed=1)
for epoch in range(done + 1, args.epochs + 1):
    torch.manual_seed(args.seed + epoch)
    for rows in torch.randperm(len(inputs)).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    loss, accuracy = score(*spirals(1000, seed=2))
    print(f"epoch {epoch}/{args.epochs}  val_loss: {loss:.4f}  val_accuracy: {accuracy:.3f}")
    torch.save([model.state_dict(), optimizer.state_dict(), epoch], "last.pt")

torch.save(model.state_dict(), "model.pt")
