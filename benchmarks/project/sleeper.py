"""A trial that sleeps, and says by its own clock when and on which slot's runner."""

import os
import time


def nap(trial) -> None:
    checkpoint = os.urandom(trial.params["checkpoint_bytes"]) or None
    for _ in range(trial.params["naps"]):
        began = time.time()
        time.sleep(trial.params["seconds"])
        # The score is the same for all, so a pruner judges every trial and stops none.
        trial.report({"score": 0, "began": began, "runner": os.getppid()}, checkpoint=checkpoint)


def train(trial) -> None:
    """Sleeps for each epoch, and for two at each start. A lower `x` is better."""
    seconds = trial.params["seconds"]
    time.sleep(2 * seconds)
    for epoch in range((trial.restore() or 0) + 1, trial.params["epochs"] + 1):
        time.sleep(seconds)
        trial.report({"loss": trial.params["x"] + 1 / epoch}, checkpoint=epoch)
