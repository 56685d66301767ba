"""A function and a script whose score depends on every epoch so far, and on their fold."""

import argparse
import json
import time
from pathlib import Path

import gates

EPOCHS = 5


def advance(state, x, fold):
    epoch = state["epoch"] + 1
    gates.hold(f"{x}-{fold}-{epoch}")
    gates.note(f"{x}-{fold}", epoch)
    return {"epoch": epoch, "loss": state["loss"] / 2 + x + (fold or 0)}


def train(trial):
    how = trial.params.get("how", "with")
    state = (how != "unread" and trial.restore()) or {"epoch": 0, "loss": 8}
    while state["epoch"] < EPOCHS:
        state = advance(state, trial.params["x"], trial.fold)
        trial.report(
            {"loss": state["loss"]}, checkpoint=state if how in ("with", "unread") else None
        )
        if how == "after":
            trial.save_checkpoint(state)
        last_loss = state["loss"]
    (trial.folder / "model.json").write_text(json.dumps({"fold": trial.fold, "of": trial.folds}))
    trial.save_model(trial.folder / "model.json")
    return last_loss  # not bound if the loop had nothing left to do


def score(trial):
    return {"loss": json.loads(trial.parent.load_model().read_text())["fold"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in {"x": float, "fold": int, "resume": Path, "nap": float}.items():
        parser.add_argument(f"--{name}", type=kind)
    given = parser.parse_args()
    gates.note(f"start-{given.x}", 0)
    state = json.loads(given.resume.read_text()) if given.resume else {"epoch": 0, "loss": 8}
    while state["epoch"] < EPOCHS:
        state = advance(state, given.x, given.fold)
        Path("last.json").write_text(json.dumps(state))
        print(f"epoch {state['epoch']}/{EPOCHS} loss: {state['loss']}", flush=True)
        time.sleep(given.nap or 0)
    Path("model.json").write_text(json.dumps(state))
    print("test_loss=7")
