"""Running a user's function."""

from __future__ import annotations

import contextlib
import dis
import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from dasktrain import disk
from dasktrain.errors import SettingError, TrialError
from dasktrain.project.code import ProjectCode, resolve
from dasktrain.runner.running_trial import FOLD_UNREAD, RunningTrial
from dasktrain.spec.work import FunctionWork

_IMPORT_OPCODES = {
    *("IMPORT_NAME", "IMPORT_FROM", "LOAD_CONST", "LOAD_SMALL_INT", "STORE_FAST", "STORE_DEREF"),
    *("POP_TOP", "SWAP", "NOP", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"),
}


def references(work: FunctionWork) -> list[str]:
    return [work.reference]


def check(work: FunctionWork, *, evaluates: bool, objectives: Mapping[str, str]) -> list[str]:
    function = resolve(work.reference)
    parameters = []
    with contextlib.suppress(TypeError, ValueError):  # `check_call` deals with these
        parameters = list(inspect.signature(function).parameters)
    for name in parameters[1:]:
        if name in work.desc.get("params", {}):  # the parameter would keep its default value
            raise SettingError(
                "function",
                f"is called with the trial alone, so params.{name} never reaches its parameter "
                f"{name}; remove the parameter, and read trial.params[{name!r}]",
            )
    check_call("function", function, "with the trial as its one argument", (None,), {})
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise SettingError("function", "must be a plain function; use trial.report")
    return []


def check_call(
    key: str, found: Any, how: str, positional: tuple[Any, ...], named: dict[str, Any]
) -> None:
    """Raise `SettingError` for `key` if `found` cannot be called with these arguments.

    `how` describes the arguments in words, for the message.
    """
    if not callable(found):
        raise SettingError(key, f"names a {type(found).__name__}; name a function or a class")
    try:
        signature = inspect.signature(found)
    except ValueError:  # a callable written in C may have no signature to check
        return
    from dasktrain.spec.schema.settings import refuse_text_for_switches

    refuse_text_for_switches(key, signature.parameters, named)
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise SettingError(key, f"cannot be called {how}: {error}") from None


def describe(work: FunctionWork) -> list[str]:
    return []


def check_node(work: FunctionWork, code: ProjectCode, gpu_count: int) -> None:
    """Nothing is checked, since a function may use its GPUs with any library."""


def prepare(trial: RunningTrial) -> None:
    """Run the function's leading imports, and those of torch's optimizers, once for all trials."""
    if trial.is_distributed:
        return
    code = getattr(resolve(trial.desc["function"]), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    leading = list(itertools.takewhile(lambda step: step.opname in _IMPORT_OPCODES, steps))
    with contextlib.suppress(Exception):  # the trial gets the error again
        for level, step in zip(leading, leading[2:], strict=False):
            if step.opname == "IMPORT_NAME" and level.argval == 0:  # absolute imports only
                importlib.import_module(step.argval)
        if "torch" in sys.modules:
            importlib.import_module("torch._dynamo")


def entry(work: FunctionWork, *, evaluates: bool) -> Callable[[RunningTrial], Any]:
    function = resolve(work.reference)

    def call(trial: RunningTrial) -> Any:
        """Call the function. Under `folds`, fail if none of its attempts has read `trial.fold`."""
        unread = trial.job.folder / FOLD_UNREAD
        has_parents_fold = trial.parent is not None and trial.parent.fold is not None
        if trial.folds and not (trial.assignment.files or trial.rank or has_parents_fold):
            disk.write(unread, "")
        if trial.is_distributed:
            from dasktrain.runner.kinds.function_ranks import call_in_ranks

            outcome = call_in_ranks(work.reference, trial)
        else:
            trial.resume_random_numbers()
            outcome = trial.call(function)
        if unread.exists() and not (trial.rank or trial.early_end):
            raise TrialError(
                "the function never read trial.fold, so all folds would use the same rows; "
                "divide them by trial.fold and trial.folds, or remove folds"
            )
        return outcome

    return call
