"""Trials that do no work, so that all their time is bookkeeping."""

import math
import time

EPOCHS = 9


def curve(trial) -> None:
    """The loss falls towards a floor that depends on the point, so a pruner stops most trials."""
    params = trial.params
    floor = (params["x"] - 0.3) ** 2 + (math.log10(params["rate"]) + 3) ** 2 / 10
    floor += abs(params["width"] - 32) / 100
    for epoch in range(1, EPOCHS + 1):
        trial.report({"loss": floor + 1 / epoch}, last=epoch == EPOCHS)


def trade_off(trial) -> None:
    """No point beats another in both metrics, so every trial is kept, with its checkpoint."""
    x = trial.params["x"]
    trial.report({"loss": x, "size": 1 - x}, checkpoint={"x": x})


def many_files(trial) -> dict[str, float]:
    """Fills its folder once, and then times checkpoints in which only the state has changed."""
    for number in range(trial.params["files"]):
        path = trial.folder / f"part_{number % 100}" / f"{number}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(number))
    count = trial.params["checkpoints"]
    # The first checkpoint sends the files. The second hashes those with too recent an mtime.
    for epoch in range(2):
        trial.report({"loss": 0}, checkpoint={"epoch": epoch})
    began = time.perf_counter()
    for epoch in range(2, 2 + count):
        trial.report({"loss": 0}, checkpoint={"epoch": epoch})
    return {"loss": 0, "seconds": (time.perf_counter() - began) / count}
