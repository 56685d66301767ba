"""Telling the runner when a script's weights change, and which loop iteration it is in."""

from __future__ import annotations

import functools
import sys

from ...isolation.patches.observer import STDLIB
from ...isolation.patches.patching import when_imported, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from .channel import Channel

_HAS_OWN_LOCALS = 1  # inspect.CO_OPTIMIZED


def watch_training(channel: Channel) -> None:
    """Tell the runner of optimizer steps and weight loads, so it can match saves to scores."""

    def load(original: Any, *arguments: Any, **keywords: Any) -> Any:
        channel.tell("loads")
        loaded = original(*arguments, **keywords)
        # Tied weights are only missing. With unexpected ones too, the saved names are others.
        mismatches = (getattr(loaded, keys, ()) for keys in ("missing_keys", "unexpected_keys"))
        channel.has_skipped_weights = all(mismatches)
        return loaded

    when_imported("torch.optim.optimizer", functools.partial(_watch_optimizers, channel))
    when_imported("torch.nn.modules.module", lambda m: wrap(m.Module, "load_state_dict", load))


def watch_sigterm(channel: Channel) -> None:
    """Tell the runner if the script's own code handles SIGTERM, which it then does to save.

    The handler of a library, such as Lightning or torchrun, only ends the process.
    """

    def set_handler(original: Any, signalnum: int, handler: Any) -> Any:
        earlier, caller = original(signalnum, handler), sys._getframe(2).f_code.co_filename
        is_own = not caller.startswith((STDLIB, "<")) and "-packages/" not in caller
        if signalnum == sys.modules["signal"].SIGTERM and callable(handler) and is_own:
            channel.tell("handles_sigterm", wait=False)
        return earlier

    when_imported("signal", lambda module: wrap(module, "signal", set_handler))


def _watch_optimizers(channel: Channel, module: Any) -> None:
    if not hasattr(module, "register_optimizer_step_pre_hook"):  # before torch 2.0
        return
    was_empty: list[bool] = []
    """Whether the optimizer had no state at the process's first step."""

    def make(init: Any, *arguments: Any, **keywords: Any) -> None:
        init(*arguments, **keywords)
        channel.tell("optimizer", wait=False)

    def is_traced() -> bool:
        compiler = getattr(sys.modules["torch"], "compiler", None)
        return bool(getattr(compiler, "is_compiling", bool)())

    def before_step(optimizer: Any, *_: Any) -> None:
        if not is_traced() and channel.has_spoken:
            if channel.has_skipped_weights and not was_empty:  # the process's first step
                channel.tell("skipped_weights")
            was_empty[:] = was_empty or [not optimizer.state]
            channel.tell("trains")
            channel.has_spoken = False

    def after_step(optimizer: Any, *_: Any) -> None:
        if not is_traced() and was_empty == [True]:
            was_empty[0] = False
            if any(optimizer.state.values()):
                channel.tell("fresh_optimizer", wait=False)

    wrap(module.Optimizer, "__init__", make)
    module.register_optimizer_step_pre_hook(before_step)
    module.register_optimizer_step_post_hook(after_step)


def holds_other_weights(saved: Any) -> bool:
    """Whether `saved` holds weights other than the live model's, judging by its last matrix."""
    import gc

    if not isinstance(saved, dict):
        return False
    torch = sys.modules["torch"]
    matrices = [
        value
        for state in (saved, *saved.values())
        if isinstance(state, dict)
        for key, value in state.items()
        if str(key).endswith("weight") and type(value) is torch.Tensor and value.ndim > 1
    ]
    if not matrices:
        return False
    last = matrices[-1]
    live = [p for p in gc.get_objects() if type(p) is torch.nn.Parameter and p.shape == last.shape]
    try:
        return bool(live) and not any(torch.equal(p.detach().to(last), last) for p in live)
    except RuntimeError:  # as for sparse or meta tensors
        return False


def loop_position() -> int | None:
    """The counter of the outermost `for` loop that the user's code is in, if it has one."""
    frame, position = sys._getframe().f_back, None
    while frame:
        code = frame.f_code
        is_library = code.co_filename.startswith((STDLIB, "<frozen"))
        is_library |= "-packages/" in code.co_filename
        # Reading a frame's variables would change the dict that `locals()` has returned.
        is_function = bool(code.co_flags & _HAS_OWN_LOCALS)
        if not (is_library or (is_function and "locals" in code.co_names)):
            names = [name for start, end, name in _loops(code) if start < frame.f_lasti < end]
            variables = frame.f_locals if names else {}
            counts = (variables.get(name) for name in names)
            position = next((count for count in counts if type(count) is int), position)
            if is_function and isinstance(variables, dict):
                variables.clear()  # a copy, which would keep tensors alive
        frame = frame.f_back
    return position


@functools.lru_cache(maxsize=256)
def _loops(code: CodeType) -> list[tuple[int, int, str]]:
    """The start, end and first variable of each `for` loop, outer ones first."""
    import dis

    passed = ("EXTENDED_ARG", "UNPACK_SEQUENCE")
    steps = [step for step in dis.get_instructions(code) if step.opname not in passed]
    return [
        (
            loop.offset,
            loop.argval,
            store.argval if isinstance(store.argval, str) else store.argval[0],
        )
        for loop, store in zip(steps, steps[1:])  # noqa: B905, RUF007
        if loop.opname == "FOR_ITER" and store.opname.startswith("STORE_") and store.argval != "_"
    ]
