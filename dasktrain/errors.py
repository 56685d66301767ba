"""The exceptions that dasktrain raises on purpose. Their text is meant for the user."""

from __future__ import annotations

from typing import Literal


class DasktrainError(Exception):
    """Base class of dasktrain's errors.

    Example:
        try:
            dasktrain.run("pipeline.yaml")
        except dasktrain.DasktrainError as error:
            print(error)
    """

    exit_status = 1


class InputError(DasktrainError, ValueError):
    """The input, such as a misspelled key or a missing file, was refused. Nothing was changed."""

    exit_status = 2


class RunFailed(DasktrainError):
    """The run ended before its last step finished, and can be resumed."""


class TrialError(DasktrainError):
    """An error that fails a trial with only its message, where a traceback would not help."""


class ProcessKilled(DasktrainError):
    """A signal ended a process of the trial, which may then resume from its checkpoint."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"a process of the trial was killed by signal {signal_number}")
        self.signal_number = signal_number


class SettingError(InputError):
    """One setting is wrong. `key` is its dotted path within a desc, such as `trainer.loss`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class Interrupted(DasktrainError):
    """The run was stopped from outside, and can be resumed at once."""

    def __init__(self, by: str, exit_status: int) -> None:
        super().__init__(by, exit_status)
        self.by, self.exit_status = by, exit_status

    def __str__(self) -> str:
        return f"stopped by {self.by}"


class EarlyEnd(BaseException):
    """Unwinds a trial that is to end before its work is done. `reason` is an `EndReason`.

    The base is `BaseException`, so that an `except Exception` in the user's code lets it through.
    """

    reason: Literal["pruned", "paused", "stopped"]


class Pruned(EarlyEnd):
    """The trial was ended for good by the pruner, or by `--smoke` after its first few reports."""

    reason = "pruned"


class Paused(EarlyEnd):
    """The trial has reached its rung, and resumes from its checkpoint if it is promoted."""

    reason = "paused"


class Stopped(EarlyEnd):
    """The trial has saved because its run or node is stopping, and resumes later."""

    reason = "stopped"
