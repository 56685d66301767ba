"""The error of a trial that cannot be fused, and the user's line that it names."""

from __future__ import annotations

import os
import traceback

import torch

from dasktrain import errors

_LIBRARIES = tuple(os.path.dirname(str(each.__file__)) + os.sep for each in (torch, errors))


def unfusable(cause: str) -> errors.TrialError:
    return errors.TrialError(f"trainer.fuse: {cause}. Change that, or set trainer.fuse to 1")


def users_line() -> str:
    """Where the user's code has called torch, since dasktrain last called that code."""
    frames = traceback.extract_stack()
    begin = max(n for n, frame in enumerate(frames) if frame.name == "recorded")
    own = [f for f in frames[begin:] if not f.filename.startswith((*_LIBRARIES, "<"))]
    if not own:
        return "the model or the loss"
    return f"`{own[-1].line}` ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})"
