"""A trial that sleeps, and says by its own clock when and in which process."""

import os
import time


def nap(trial) -> None:
    checkpoint = os.urandom(trial.params["checkpoint_bytes"]) or None
    for _ in range(trial.params["naps"]):
        began = time.time()
        time.sleep(trial.params["seconds"])
        # The score is the same for all, so a pruner judges every trial and stops none.
        trial.report({"score": 0, "began": began, "runner": os.getpid()}, checkpoint=checkpoint)
