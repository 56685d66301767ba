"""Running a command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from dasktrain.errors import SettingError
from dasktrain.project.code import ProjectCode
from dasktrain.project.data_files import is_within
from dasktrain.protocol.wire import Outcome
    def run(trial: RunningTrial) -> Outcome:
        with params.confirmed(work, trial):
            return run_command(work, trial)

    return run
