"""Formatting an exception from user code, without dasktrain's and the import system's frames."""

from __future__ import annotations

import contextlib
import os
import traceback

from dasktrain.errors import DasktrainError
from dasktrain.isolation.patches.own_folder import without_sandbox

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


def in_user_code(error: BaseException | None) -> BaseException | None:
    """`error`, or the one that it rewords, if that is more than a message of dasktrain's."""
    while isinstance(error, DasktrainError) and not _user_frames(error):
        error = error.__cause__
    return error


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    not_the_users = (PACKAGE, "<frozen", contextlib.__file__)
    return [frame for frame in frames if not frame.filename.startswith(not_the_users)]
