"""Work of each kind, which notes every step that it makes, and goes on while a test holds it."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import gates

STEPS = 1500


def make_step(name, number):
    """A step is slow for as long as the file `hold-NAME` exists."""
    gates.note(name, number, os.environ.get("CUDA_VISIBLE_DEVICES"), os.uname().nodename)
    time.sleep(0.3 * (gates.FOLDER / f"hold-{name}").exists())


def model():
    import torch

    return torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))


def data():
    import torch

    inputs = torch.randn(STEPS // 3, 2, generator=torch.Generator().manual_seed(0))
    rows = (inputs, inputs @ torch.tensor([[2.0], [-1.0]]))
    return {"train": rows, "val": (rows[0][:2], rows[1][:2])}


class NoteSteps:
    def on_batch_end(self, training):
        if not training.rank:
            make_step(training.trial.step_name, training.step)


def polling(trial):
    """It saves only when it is asked to."""
    for number in range(trial.restore() or 0, STEPS):
        if trial.stopping:
            return trial.save_checkpoint(number)
        make_step("polling", number + 1)
    return {"val_loss": 0}


def checkpointing(trial):
    """It saves after each epoch, and cannot be asked to."""
    epoch = trial.restore() or 0
    while (gates.FOLDER / "hold-checkpointing").exists():
        make_step("checkpointing", epoch := epoch + 1)
        trial.report({"val_loss": 1 / epoch}, checkpoint=epoch)
        trial.save_model(__file__)


def two_epochs(trial):
    """It would fail if it resumed after its last epoch."""
    for epoch in range(trial.restore() or 0, 2):
        gates.note(name := trial.params["name"], epoch + 1, "-", "-")
        gates.hold(f"{name}-{epoch + 1}")
        trial.report({"val_loss": (loss := 1 / (epoch + 1))}, checkpoint=epoch + 1)
    return {"val_loss": loss}


def stubborn(trial):
    """It cannot save."""
    gates.note(trial.params["name"], trial.id, os.environ["CUDA_VISIBLE_DEVICES"], "-")
    gates.hold(trial.params["name"])


def brief(trial):
    time.sleep(0.5 * (gates.FOLDER / "hold-brief").exists())


def script():
    """It saves only on SIGTERM."""
    asked, file = [], Path("state.json")
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    for number in range(json.loads(file.read_text()) if file.exists() else 0, STEPS):
        if asked:
            file.write_text(json.dumps(number))
            sys.exit(143)
        make_step("script", number + 1)
    print("val_loss: 0")


if __name__ == "__main__":
    script()
