"""Giving a resumed function the random numbers that it would have drawn without the restart.

A resumed function first repeats its set-up, such as a random split, which needs the draws of its
first start. The generators therefore get their saved states only in the loop that checkpointed.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dasktrain.runner.call_sites import callers, is_library_code
from dasktrain.runner.randomness import generators
from dasktrain.spec.plain import seed_from

Digests = dict[str, str]
FromRank0 = Callable[[Digests | None], Digests | None]
"""A broadcast: takes this process's digests, and returns rank 0's."""


class RandomState(NamedTuple):
    function: tuple[str, str]
    lines: range
    """The source lines of the training loop in `function`."""
    states: dict[str, Any]


def capture() -> tuple[Any, ...] | None:
    """The fields of a `RandomState`, if a loop of the user's own has led to this call.

    Lightning's and Hugging Face's loops are a library's, and their callbacks restore more.
    """
    for frame in callers():
        if is_library_code(frame.f_code):
            break
        if lines := _innermost_loop(frame.f_code, frame.f_lasti):
            states = {name: generators.get_state(name) for name in generators.in_use()}
            return _name_of(frame.f_code), lines, states
    return None


def restore_at_its_loop(
    saved: RandomState, is_resuming: Callable[[], bool], from_rank_0: FromRank0
) -> None:
    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        return on_line if _name_of(frame.f_code) == saved.function else None

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        if event != "line" or frame.f_lineno not in saved.lines:
            return on_line
        if frame.f_lineno == saved.lines.start and not is_resuming():
            return on_line  # the loop's own first line may call `restore`
        sys.settrace(earlier)
        frame.f_trace = None
        own = {name: generators.current_digest(name) for name in generators.in_use()}
        if (first := from_rank_0(own if is_resuming() else None)) is not None:
            _restore(saved.states, own, first)
        return None

    earlier = sys.gettrace()
    sys.settrace(on_call)


def _restore(states: dict[str, Any], own: Digests, first: Digests) -> None:
    """Restore the generators from the saved `states`, which are rank 0's.

    A rank that has drawn the same numbers as rank 0 resumes from them. Any other rank has a seed of
    its own, and gets a new one so that it repeats no earlier epoch's draws.
    """
    for name, state in states.items():
        saved = generators.digest(state)
        if first.get(name) == saved:  # the generator is unused, or the function restored it
            continue
        if own.get(name) == first.get(name):
            generators.set_state(name, state)
        else:
            generators.seed(name, seed_from(own.get(name), saved))


def _name_of(code: CodeType) -> tuple[str, str]:
    return os.path.basename(code.co_filename), code.co_qualname


@functools.cache
def _innermost_loop(code: CodeType, call: int) -> range | None:
    """The source lines of the innermost loop around the bytecode offset `call`."""
    steps = list(dis.get_instructions(code))
    jumps = (step for step in steps if "JUMP_BACKWARD" in step.opname)
    spans = [(j.argval, j.offset) for j in jumps if j.argval <= call <= j.offset]
    if not spans:
        return None
    first, last = max(spans)
    inside = (step.positions for step in steps if first <= step.offset <= last)
    lines = [place.lineno for place in inside if place and place.lineno]
    return range(min(lines), max(lines) + 1)
