"""Where in its loops a trial's function reports and saves, read from its stack and bytecode."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from dasktrain.runner.tracebacks import PACKAGE

Site = list[tuple[CodeType, int]]
"""The code and offset of each call on the stack, outermost first and without dasktrain's."""

_SAVE = "save_model"
_saves_later: dict[tuple[CodeType, int], bool] = {}


def is_library_code(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(PACKAGE) or "/site-packages/" in file or "/dist-packages/" in file


def callers() -> Iterator[FrameType]:
    """The frames between the called method of `trial` and the runner, innermost first."""

    def is_ours(frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(PACKAGE)

    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = itertools.dropwhile(is_ours, stack)
    return itertools.takewhile(lambda frame: not is_ours(frame), frames)


def here() -> Site:
    return [(frame.f_code, frame.f_lasti) for frame in callers()][::-1]


@functools.cache
def _loops(code: CodeType) -> list[range]:
    """The offsets of each loop, from the target of its backward jumps to the last of them."""
    steps, ends = list(dis.get_instructions(code)), {}
    for place, step in enumerate(steps):
        leaves_handler = any(s.opname == "POP_EXCEPT" for s in steps[max(0, place - 4) : place])
        if "JUMP_BACKWARD" in step.opname and not leaves_handler:
            ends[step.argval] = step.offset
    return [range(start, end + 1) for start, end in ends.items()]


def _loops_around(code: CodeType, offset: int) -> set[range]:
    return {loop for loop in _loops(code) if offset in loop}


def precedes(first: Site, second: Site) -> bool:
    """Whether the call `first` comes before `second` within one iteration of a user's loop."""
    is_in_a_loop = False
    for (code, one), (other_code, other) in zip(first, second, strict=False):
        if code is not other_code:
            return False
        around = _loops_around(code, one), _loops_around(code, other)
        if one != other:
            shares_loop = bool(around[0] & around[1]) if any(around) else is_in_a_loop
            return shares_loop and one < other and not is_library_code(code)
        is_in_a_loop |= bool(around[0])
    return False


def after_the_save(action: Callable[[bool], None]) -> Callable[[], None] | None:
    """Defer `action` until the user's loop ends this iteration, if `save_model` may come first.

    `action` is told whether the loop continues, and if so may raise to stop it. Returns a function
    that cancels the call, or `None`, with nothing deferred, if no save can follow.
    """
    saver: tuple[FrameType, range | None] | None = None
    for frame in callers():
        if is_library_code(frame.f_code):  # the loop is the library's
            break
        loop = max(_loops_around(frame.f_code, frame.f_lasti), key=lambda r: r.start, default=None)
        if _may_save_later(frame, loop):
            saver = frame, loop
        if loop:
            break
    else:
        return None
    return saver and _at_the_end_of(*saver, action)


def _at_the_end_of(
    frame: FrameType, loop: range | None, action: Callable[[bool], None]
) -> Callable[[], None]:
    """Trace `frame`, to call `action` when an iteration of `loop` ends or the frame returns."""
    earlier, has_raised = (sys.gettrace(), frame.f_trace), False

    def cancel() -> None:
        if frame.f_trace is trace:
            sys.settrace(earlier[0])
            frame.f_trace = earlier[1]

    def trace(_: FrameType, event: str, argument: object) -> Any:
        nonlocal has_raised
        has_raised |= event == "exception"
        is_line = event == "line" and loop is not None
        continues = is_line and frame.f_lasti <= (loop or [0])[0]
        if continues or event == "return" or (is_line and frame.f_lasti not in (loop or ())):
            cancel()
            if continues or not has_raised:
                action(continues or loop is None)
        return None  # returning None leaves `f_trace` as it is

    frame.f_trace = trace
    sys.settrace(lambda *_: None)
    return cancel


def before_the_next_iteration(action: Callable[[], None]) -> None:
    """Call `action` if the user's loop begins another iteration, or now without such a loop."""
    for frame in itertools.takewhile(lambda each: not is_library_code(each.f_code), callers()):
        if loops := _loops_around(frame.f_code, frame.f_lasti):
            break
    else:
        return action()
    earlier, entered = (sys.gettrace(), frame.f_trace), set[range]()

    def begins_iteration() -> bool:
        offset = frame.f_lasti
        entered.update(loop for loop in loops if offset <= loop.start)
        # A `for` loop jumps back to ask for an item, and a `while` loop only to its body.
        is_asking = dis.opname[frame.f_code.co_code[offset]] in ("FOR_ITER", "EXTENDED_ARG")
        return not is_asking and any(offset in loop for loop in entered)

    def trace(_: FrameType, event: str, argument: object) -> Any:
        if (is_due := event == "line" and begins_iteration()) or event == "return":
            sys.settrace(earlier[0])
            frame.f_trace = earlier[1]
            if is_due:
                action()

    if begins_iteration():  # `after_the_save` has deferred this call to the top of the loop
        return action()
    frame.f_trace = trace
    return sys.settrace(lambda *_: None)


def _may_save_later(frame: FrameType, loop: range | None) -> bool:
    key = code, call = frame.f_code, frame.f_lasti
    if key not in _saves_later:
        names: set[str] = set()
        for step in dis.get_instructions(code):
            if call < step.offset and (loop is None or step.offset in loop):
                loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                names.update(n for n in loaded if "LOAD" in step.opname and isinstance(n, str))
        _saves_later[key] = _lead_to_a_save(names, {**frame.f_globals, **frame.f_locals}, set())
    return _saves_later[key]


def _lead_to_a_save(names: Collection[str], scope: Mapping[str, Any], seen: set[CodeType]) -> bool:
    """Whether `save_model` is among the names, or in a function or method that they reach."""
    if _SAVE in names:
        return True
    things, met = [scope[name] for name in names if name in scope], set()
    for thing in things:
        if id(thing) in met:
            continue
        met.add(id(thing))
        function = thing.__func__ if type(thing) is MethodType else thing
        if type(function) is not FunctionType:
            things += _members(thing, names)
        elif function.__name__ == _SAVE:
            return True
        elif (code := function.__code__) not in seen and not is_library_code(code):
            seen.add(code)
            own = {} if thing is function else dict.fromkeys(code.co_varnames[:1], thing.__self__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    own[name] = cell.cell_contents
            if _lead_to_a_save({*code.co_names, *own}, function.__globals__ | own, seen):
                return True
    return False


def _members(thing: object, names: Collection[str]) -> Iterator[object]:
    """An object's attributes with these names, found without running any of the user's code."""
    if type(thing) is functools.partial:
        yield thing.func
    for name in (*names, "__call__"):
        member = inspect.getattr_static(thing, name, None)
        is_method = type(member) is FunctionType and type(thing) is not ModuleType
        if member is not None:
            yield MethodType(member, thing) if is_method else member
