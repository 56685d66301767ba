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
    state, how = trial.restore() or {"epoch": 0, "loss": 8}, trial.params.get("how", "with")
    while state["epoch"] < EPOCHS:
        state = advance(state, trial.params["x"], trial.fold)
        trial.report({"loss": state["loss"]}, checkpoint=state if how == "with" else None)
        if how == "after":
            trial.save_checkpoint(state)
    (trial.folder / "model.json").write_text(json.dumps({"fold": trial.fold, "of": trial.folds}))
    trial.save_model(trial.folder / "model.json")


def score(trial):
    return {"loss": json.loads(trial.parent.load_model().read_text())["fold"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in {"x": float, "fold": int, "resume": Path, "nap": float}.items():
        parser.add_argument(f"--{name}", type=kind)
    given = parser.parse_args()
    state = json.loads(given.resume.read_text()) if given.resume else {"epoch": 0, "loss": 8}
    while state["epoch"] < EPOCHS:
        state = advance(state, given.x, given.fold)
        Path("last.json").write_text(json.dumps(state))
        print(f"epoch {state['epoch']}/{EPOCHS} loss: {state['loss']}", flush=True)
        time.sleep(given.nap or 0)
