"""Noticing what a trial leaves behind in its process, so that it never reaches the next trial.

What an import does is no leftover, even within a trial: it happens once in a script too.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import logging
import os
import posix
import signal
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from importlib import machinery
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from dasktrain.runner import linux

State = dict[Any, object]
"""What trials share: variables by their names as bytes, and the rest by its words for a log."""

_SAMPLED_VALUES = 64
_SEED_VARIABLES = (b"PYTHONHASHSEED", b"PL_GLOBAL_SEED", b"PL_SEED_WORKERS")
"""Seeding helpers set these anew in each trial."""


def _torch() -> Any:
    return sys.modules["torch"]


def _put_back_job_name(name: bytes | None) -> None:
    os.environb.pop(b"SLURM_JOB_NAME", None)
    os.environb.update({} if name is None else {b"SLURM_JOB_NAME": name})


_PUT_BACK: dict[str | bytes, Callable[[Any], object]] = {
    b"SLURM_JOB_NAME": _put_back_job_name,  # the Lightning callback sets it
    "sys.argv": lambda words: setattr(sys, "argv", list(words)),
    "threads": lambda count: _torch().set_num_threads(count),
    "deterministic": lambda mode: _torch().set_deterministic_debug_mode(mode),
    "cudnn.deterministic": lambda on: setattr(_torch().backends.cudnn, "deterministic", on),
    "cudnn.benchmark": lambda on: setattr(_torch().backends.cudnn, "benchmark", on),
}
"""So many scripts set these in each trial that they are put back, which is quicker than a new
process. torch's change only speed and rounding."""


class Leftovers:
    def __init__(self, project: Path) -> None:
        self._project = f"{project}{os.sep}"
        self._expected: State | None = None
        self._networks = _Networks()
        self._calls: Counter[str] = Counter()
        self._count_calls(atexit, "register")
        self._count_calls(logging.Logger, "addHandler")

    def _count_calls(self, owner: object, name: str) -> None:
        """Count the calls from the project's code. Libraries make them too, but only once."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def counting(*arguments: object, **keywords: object) -> object:
            self._calls[name] += self._is_in_project(sys._getframe(1))
            return original(*arguments, **keywords)

        setattr(owner, name, counting)

    def _is_in_project(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return file.startswith(self._project) and "site-packages" not in file

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The block in which a trial's function runs."""
        if self._expected is None:
            self._expected = self._state()
            self._networks.changed()
        loader: Any = machinery.SourceFileLoader
        execute, thread = loader.exec_module, threading.get_ident()

        def outermost_import(this: object, module: ModuleType) -> None:
            if threading.get_ident() != thread:
                return execute(this, module)  # type: ignore[no-any-return]
            before, loader.exec_module = self._state(), execute
            try:
                return execute(this, module)  # type: ignore[no-any-return]
            finally:
                loader.exec_module = outermost_import
                self._expect_changes(before, self._state())

        loader.exec_module = outermost_import
        try:
            yield
        finally:
            loader.exec_module = execute

    def find(self, folder: Path) -> str | None:
        """What the trial that has just ended has left behind, if it needs a new process."""
        assert self._expected is not None
        has_changed_networks = self._networks.changed()  # first, as it collects garbage
        state = self._state()
        for name in _differing(state, self._expected):
            if name in _PUT_BACK:
                _PUT_BACK[name](self._expected.get(name))
            elif isinstance(name, bytes):
                return f"a change to the variable {os.fsdecode(name)}"
            else:
                return name
        if has_changed_networks:
            return "a torch module that can train"
        if names := linux.open_files_in(folder):
            return f"the open file {names[0]}"
        return "a child process" if linux.has_children() else None

    def _expect_changes(self, before: State, after: State) -> None:
        assert self._expected is not None
        for name in _differing(before, after):
            if name in after:
                self._expected[name] = after[name]
            else:
                self._expected.pop(name, None)

    def _state(self) -> State:
        state: State = dict(posix.environ)  # what `os.environ` holds, without decoding it all
        for variable in _SEED_VARIABLES:
            state.pop(variable, None)
        state["a change to sys.path"] = list(dict.fromkeys(sys.path))
        state["sys.argv"] = list(sys.argv)
        state["an exit handler"] = self._calls["register"]
        state["a log handler"] = self._calls["addHandler"]
        state["an alarm"] = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        for number, name in ((1, "stdout"), (2, "stderr")):
            stream = getattr(sys, name)
            is_closed = getattr(stream, "closed", False)
            state[f"a change to sys.{name}"] = (stream, is_closed, _inode_of(number))
        state |= {f"the thread {each.name}": True for each in self._threads()}
        state |= {f"the log handler {each!r}": each for each in _log_handlers()}
        if hasattr(torch := sys.modules.get("torch"), "get_default_dtype"):
            state |= _torch_state(torch)
        return state

    def _threads(self) -> Iterator[threading.Thread]:
        """All but the main thread, and the daemons that libraries keep for themselves."""
        for thread in threading.enumerate():
            if thread is threading.main_thread():
                continue
            frame = sys._current_frames().get(thread.ident or 0)
            frames = traceback.walk_stack(frame) if frame else ()
            in_project = any(self._is_in_project(each) for each, _ in frames)
            if in_project or not thread.daemon or isinstance(thread, threading.Timer):
                yield thread


def _differing(one: State, other: State) -> list[str | bytes]:
    if one == other:
        return []
    return [name for name in one | other if one.get(name) != other.get(name)]


def _inode_of(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:  # it has been closed
        return None


def _log_handlers() -> Iterator[object]:
    """The handlers that write somewhere else than to the trial's log."""
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        for handler in getattr(logger, "handlers", ()):
            prints = getattr(handler, "stream", None) in (sys.stdout, sys.stderr)
            if not prints and not isinstance(handler, logging.NullHandler):
                yield handler


def _torch_state(torch: Any) -> State:
    """It must import nothing, as `torch.get_default_device` would: it is called around imports."""
    return {
        "a change to torch's default dtype": torch.get_default_dtype(),
        "a change to torch's default device": torch.empty(0).device,
        "a change to torch's grad mode": torch.is_grad_enabled(),
        "a change to torch's matmul precision": torch.backends.cuda.matmul.fp32_precision,
        "threads": torch.get_num_threads(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
    }


class _Networks:
    """The torch modules and parameters that outlive a trial, such as a model made at import."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], object]] = {}
        self._imported = 0

    def changed(self) -> bool:
        """Whether any has changed since the last call, or is new and may have been trained."""
        torch = sys.modules.get("torch")
        if torch is None or not hasattr(torch, "nn"):
            return False
        gc.collect()
        alive = {key: (ref(), before) for key, (ref, before) in self._known.items()}
        alive = {key: pair for key, pair in alive.items() if pair[0] is not None}
        kinds = (torch.nn.Module, torch.nn.Parameter)
        new = [x for x in gc.get_objects() if issubclass(type(x), kinds) and id(x) not in alive]
        changed = any(_marks(each, torch) != before for each, before in alive.values()) or any(
            isinstance(each, torch.Tensor) and each.requires_grad for each in new
        )
        survivors = [*new, *(each for each, _ in alive.values())]
        self._known = {id(each): (weakref.ref(each), _marks(each, torch)) for each in survivors}
        if len(sys.modules) > self._imported + 50:
            self._imported = len(sys.modules)
            gc.freeze()  # later collections need not go through what libraries have made
        return changed


def _marks(network: Any, torch: Any) -> object:
    """What differs once a module or parameter has been trained, or set up for training."""
    if isinstance(network, torch.Tensor):
        return _sample_of(network), network.requires_grad, network.grad is None
    buffers = [each for each in getattr(network, "_buffers", {}).values() if each is not None]
    return getattr(network, "training", None), list(map(_sample_of, buffers))


def _sample_of(tensor: Any) -> object:
    """Some of its values, and torch's count of its writes, which a fused optimizer leaves alone."""
    try:
        values = tensor.detach().reshape(-1)
        return tensor._version, repr(values[:: max(1, len(values) // _SAMPLED_VALUES)].tolist())
    except (RuntimeError, ValueError):  # it is lazy, sparse, or made for inference only
        return None
