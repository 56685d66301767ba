"""Giving a resumed function the random numbers that it would have drawn without the restart.

A function first repeats its set-up, such as a random split, which needs the draws of its first
start. So the generators get their saved states only in the loop that took the checkpoint.
"""

from __future__ import annotations

import dis
import functools
import os
import random
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

_DASKTRAIN = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RandomState(NamedTuple):
    function: tuple[str, str]
    lines: range
    """The loop's, within that function."""
    states: dict[str, Any]


def capture() -> tuple[Any, ...] | None:
    """The fields of a `RandomState`, if a loop of the user's own has led to this call.

    Lightning's and Hugging Face's loops are a library's, and their callbacks restore more.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_DASKTRAIN):
        frame = frame.f_back
    while frame and not _is_a_librarys(frame.f_code):
        if lines := _innermost_loop(frame.f_code, frame.f_lasti):
            states = {name: get() for name, (get, _) in _generators().items()}
            return _name_of(frame.f_code), lines, states
        frame = frame.f_back
    return None


def restore_at_its_loop(saved: RandomState, is_resuming: Callable[[], bool]) -> None:
    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if _name_of(frame.f_code) == saved.function else None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        if event != "line" or frame.f_lineno not in saved.lines:
            return on_line
        if frame.f_lineno == saved.lines.start and not is_resuming():
            return on_line  # the loop's own first line may call `restore`
        sys.settrace(earlier)
        frame.f_trace = None
        for name, (_, put_back) in _generators().items() if is_resuming() else ():
            if name in saved.states:
                put_back(saved.states[name])
        return None

    earlier = sys.gettrace()
    sys.settrace(on_call)


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    found: dict[str, Any] = {"random": (random.getstate, random.setstate)}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state, torch.set_rng_state
        if torch.cuda.is_initialized():
            found["cuda"] = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    return found


def _name_of(code: CodeType) -> tuple[str, str]:
    return os.path.basename(code.co_filename), code.co_qualname


def _is_a_librarys(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(_DASKTRAIN) or "/site-packages/" in file or "/dist-packages/" in file


@functools.cache
def _innermost_loop(code: CodeType, call: int) -> range | None:
    """The lines from a backward jump's target to the jump, for the nearest around the call."""
    steps = list(dis.get_instructions(code))
    jumps = (step for step in steps if "JUMP_BACKWARD" in step.opname)
    spans = [(j.argval, j.offset) for j in jumps if j.argval <= call <= j.offset]
    if not spans:
        return None
    first, last = max(spans)
    inside = (step.positions for step in steps if first <= step.offset <= last)
    lines = [place.lineno for place in inside if place and place.lineno]
    return range(min(lines), max(lines) + 1)
