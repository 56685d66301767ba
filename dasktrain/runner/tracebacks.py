"""Describing an exception from user code, without dasktrain's and the import system's frames."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback

from dasktrain.errors import DasktrainError
from dasktrain.isolation.patches.own_folder import without_sandbox
from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.gpu_errors import FROM_A_GPU
from dasktrain.protocol.runner_messages import Ended, RunnerSetup

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_LENGTH = 20_000


def describe(error: BaseException) -> str:
    if isinstance(error, DasktrainError) and not _user_frames(error):
        return without_sandbox(str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = _user_frames(error) or report.stack
    text = without_sandbox("".join(report.format()).rstrip())
    half = _MAX_LENGTH // 2
    return text if len(text) <= _MAX_LENGTH else f"{text[:half]}\n[...]\n{text[-half:]}"


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    not_the_users = (PACKAGE, "<frozen", contextlib.__file__)
    return [frame for frame in frames if not frame.filename.startswith(not_the_users)]


def failure(error: BaseException, setup: RunnerSetup) -> Ended:
    """The end of a trial that has raised `error`."""
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    outcome = Outcome(error=describe(error), missing_module=missing)
    return Ended(outcome, spent=True, node_fault=_node_fault(error, setup))


def _node_fault(error: BaseException, setup: RunnerSetup) -> str | None:
    """What is wrong with this node, if the node rather than the trial caused `error`."""
    torch = sys.modules.get("torch")
    if isinstance(error, ImportError | OSError) and "cannot open shared object file" in str(error):
        return f"it lacks a library: {error}"
    # Errors that a GPU itself raised are left to the worker, which probes the GPU.
    wants_cuda = re.search("cuda|nvidia", text := str(error), re.IGNORECASE)
    lacks_cuda = torch is not None and not torch.backends.cuda.is_built()
    if setup.devices and wants_cuda and lacks_cuda and not FROM_A_GPU.search(text):
        return f"torch cannot use its GPU: {error}"
    return None
