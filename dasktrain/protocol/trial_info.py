"""What the trainer's callbacks are told about their trial."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TrialInfo:
    """The facts about a trial that a callback reads as `training.trial`. The names are public.

    The master fills them in (`master/assignments.py`), and they reach the callback unchanged.

    Example:
        def on_start(self, training):
            print(training.trial.step_name, training.trial.number, training.trial.hps)
    """

    run_name: str = ""
    """The name of the run's folder."""
    step_name: str = ""
    number: int = 0
    hps: dict[str, Any] = field(default_factory=dict)
    desc: dict[str, Any] = field(default_factory=dict)
    fold: int | None = None
    part: str | None = None
    """Under `folds` or `repeats`: the name of the subtrial's folder, such as `fold_2`."""
