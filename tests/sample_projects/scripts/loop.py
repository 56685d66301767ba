"""A training loop in miniature: its score depends on all the epochs so far."""

import json
import time
from pathlib import Path

import gates


def train(x, step, epochs, folder, resume, say):
    state = json.loads(Path(resume).read_text()) if resume else {"epoch": 0, "progress": 0}
    while state["epoch"] < epochs:
        epoch = state["epoch"] + 1
        gates.hold(f"{x}-{epoch}")
        gates.note(x, epoch)
        state = {"epoch": epoch, "progress": state["progress"] + step}
        Path(folder, "last.json").write_text(json.dumps(state))
        say(f"epoch {epoch} val_loss: {x + 10 - state['progress']}")
        time.sleep(0.05)
    Path(folder, "model.json").write_text(json.dumps({"x": x, **state}))
    say(f"test_loss={x}")
