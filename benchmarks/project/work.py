"""What every contestant runs. `x` is the one hyper-parameter; `report` gets each epoch's metrics.

A script imports the work that it runs at its start, so empty trials never pay for torch.
"""

import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

SLOTS = 2
DIGITS_EPOCHS = 20
DIGITS_BATCH = 32

Report = Callable[[dict[str, float]], object]
Work = Callable[[float, Report], None]


def empty(x: float, report: Report) -> None:
    report({"score": x})


def as_trial(trial) -> None:
    empty(trial.params["x"], trial.report)


def read_order() -> tuple[Work, list[float], str]:
    """Read what a peer's script is to run: the work, each trial's `x`, and the metric's name."""
    order = json.loads(Path(sys.argv[1]).read_text())
    module, name = order["work"].split(":")
    names = vars(importlib.import_module(module))
    model = {"make_model": names[order["model"]]} if order["model"] else {}
    return functools.partial(names[name], **model), order["points"], order["metric"]


def hand_in(results: Iterable[tuple[float, float]]) -> None:
    """Write a peer's results: each trial's `x` and the last value of its metric."""
    Path(sys.argv[2]).write_text(json.dumps(list(results)))
