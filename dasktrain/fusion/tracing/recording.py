"""Running the user's model to record its `Trace`, and refusing what a trace cannot replay."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from dasktrain import errors
from dasktrain.fusion import torch_internals
from dasktrain.fusion.refusal import unfusable
from dasktrain.fusion.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only
from dasktrain.fusion.tracing.signature import outside_state
from dasktrain.fusion.tracing.trace import (
    Operation,
    Trace,
    Value,
    aten,
    storage_bytes,
    tensors_among,
    written_by,
)
from dasktrain.seeds import generator_states, generators_kept

_LIBRARIES = tuple(os.path.dirname(str(each.__file__)) + os.sep for each in (torch, errors))
_UNINITIALISED = (
    *(aten.empty, aten.empty_like, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
)
_FILLED_BY_SHAPE = (
    *(aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
)
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
"""Constructors that read tensor values into Python when they are given a list of tensors."""


def record(
    run: Callable[[], Sequence[Tensor | None]],
    plain_state: Callable[[], Mapping[str, object]],
    held: Sequence[Tensor],
    trained: Sequence[Tensor],
    batch: Sequence[Tensor],
) -> Trace:
    """Trace `run()`. The first storages are those `held` by the model, then the batch's.

    `run` is called again with other values in the batch. The trial is refused unless that call runs
    the same operators and leaves `plain_state()` unchanged.
    """
    given, varying = [*held, *batch], [*trained, *batch]
    first, generators = _Recorder(given, varying), _generators(batch[0].device, "python", "numpy")
    first.recorded(run)
    if _generators(batch[0].device, "python", "numpy") != generators:
        raise unfusable("the model or the loss draws from random or NumPy, and not from torch")
    for number in first.trace.read.keys() & first.trace.written:
        raise unfusable(f"{first.trace.read[number]} reads a buffer that the model changes")
    for tensor in (each for each in batch if each.ndim):
        tensor[:] = tensor[-1] * (0.5 if tensor.is_floating_point() else 1)
    before, second = plain_state(), _Recorder(given, varying, stale=first.made)
    trace = second.recorded(run)
    for name, value in plain_state().items():
        if before.get(name) != value:
            raise unfusable(f"each batch changes {name}")
    if not trace.does_the_same_as(first.trace):
        raise unfusable("the model or the loss does other operations from one batch to the next")
    states = []
    for _ in range(2):  # lazy initialisation is over, so these two runs must agree
        with generators_kept(batch[0].device), in_simple_operators():
            states.append(outside_state(run))
    for (code, name), value in states[1].items():
        if states[0].get((code, name), value) != value:
            raise unfusable(f"each batch changes {name}, which {code.co_qualname} uses")
    return trace


def _generators(device: torch.device, *names: str) -> bytes:
    states = generator_states(device)
    chosen = (states.get(name) for name in names)
    return pickle.dumps([each.numpy() if isinstance(each, Tensor) else each for each in chosen])


class _Recorder(TorchDispatchMode):
    """A dispatch mode that adds each operator, forward and backward, to a `Trace`."""

    def __init__(
        self, given: Sequence[Tensor], varying: Collection[Tensor], stale: Collection[Any] = ()
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = Trace()
        self._numbers = {each.untyped_storage(): number for number, each in enumerate(given)}
        self._given = len(given)
        self._varying = {each.untyped_storage() for each in varying}
        self._sources = {storage: {number} for storage, number in self._numbers.items()}
        """For each storage that no batch changes, the numbers of the inputs that it depends on."""
        self._stale, self._device = stale, given[-1].device
        self._draws = self._torchs_generators()

    @property
    def made(self) -> set[Any]:
        return set(list(self._numbers)[self._given :])

    def recorded(self, run: Callable[[], Sequence[Tensor | None]]) -> Trace:
        with in_simple_operators(is_traced=True), _ReadsInPython(self), self:
            results = run()
        self._check_draws()
        self.trace.results = [None if each is None else self._described(each) for each in results]
        self.trace.storages = [(each.nbytes(), each.device) for each in self._numbers]
        return self.trace

    def note_read(self, tensors: Sequence[Tensor]) -> None:
        """Note that Python code has read the values of `tensors`, and may branch on them."""
        for tensor in tensors:
            if tensor.untyped_storage() in self._varying:
                raise unfusable(
                    f"{_users_line()} reads a tensor's value in Python, as .item() or an `if` does"
                )
            sources = self._sources.get(tensor.untyped_storage(), ())
            self.trace.read |= dict.fromkeys(sources, _users_line())

    def _torchs_generators(self) -> bytes:
        with torch_internals.without_torch_function():
            return _generators(self._device, "torch", "cuda")

    def _check_draws(self) -> None:
        if self._torchs_generators() != self._draws:
            raise unfusable(
                "the model seeds or rewinds torch's generator, as torch.utils.checkpoint does "
                "around dropout"
            )

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_among(args, kwargs)
        if operator.overloadpacket in _UNINITIALISED:
            blank = operator(*args, **kwargs)
            self._number(blank)
            return blank
        is_random = Tag.nondeterministic_seeded in operator.tags
        is_constant = not (is_random or any(map(self._is_known, tensors)))
        if is_constant or operator.overloadpacket in _FILLED_BY_SHAPE:
            return operator(*args, **kwargs)
        if Tag.data_dependent_output in operator.tags:
            self.note_read(tensors)
            return operator(*args, **kwargs)
        if Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if Tag.dynamic_output_shape in operator.tags:
            masks = [each for each in tensors[1:] if each.dtype == torch.bool]
            if any(map(self._is_known, masks if operator is aten.index.Tensor else tensors)):
                raise unfusable(f"{_users_line()} makes a tensor whose shape depends on the data")
        return self._record(operator, args, kwargs, tensors)

    def _record(self, operator: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        if any(isinstance(each, torch.Generator) for each in tree_leaves((args, kwargs))):
            raise unfusable(f"{_users_line()} draws from a generator of its own")
        written = written_by(operator, args, kwargs)
        for tensor in written:
            if not self._is_known(tensor):  # a constant so far, such as an accumulator
                start = storage_bytes(tensor)
                value = Value.of(start, self._number(tensor))
                copying = Operation(aten.copy_.default, (value, start.clone()), {}, (), [value])
                self.trace.operations.append(copying)
        arguments, keywords = tree_map_only(Tensor, self._described, (args, kwargs))
        if is_random := Tag.nondeterministic_seeded in operator.tags:
            self._check_draws()
        result = operator(*args, **kwargs)
        self._draws = self._torchs_generators() if is_random else self._draws
        inputs = {each.untyped_storage() for each in tensors}
        new = [each for each in tensors_among(result) if _storage_of(each) not in inputs]
        if not (new or written):
            return result  # a view needs no operation
        results = [
            Value.of(each, self._number(each)) if any(each is one for one in new) else None
            for each in tree_leaves(result)
        ]
        changed = [Value.of(each, self._number(each)) for each in written]
        self.trace.operations.append(Operation(operator, arguments, keywords, results, changed))
        outputs = [each.untyped_storage() for each in (*new, *written)]
        if is_random or inputs & self._varying:
            self._varying.update(outputs)
        else:
            sources = {number for each in inputs for number in self._sources.get(each, ())}
            self._sources |= dict.fromkeys(outputs, sources)
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        if (storage := _storage_of(tensor)) in self._stale:
            raise unfusable(
                f"{_users_line()} uses a tensor from the batch before; to keep one, "
                "update a buffer in place, as with copy_"
            )
        return storage in self._numbers

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.setdefault(_storage_of(tensor), len(self._numbers))

    def _described(self, tensor: Tensor) -> Value | Tensor:
        if self._is_known(tensor):
            return Value.of(tensor, self._number(tensor))
        return tensor.detach().clone()


def _storage_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
        raise unfusable("the model uses sparse, nested or complex tensors")
    return tensor.untyped_storage()


class _ReadsInPython(TorchFunctionMode):
    """Catches reads of tensor values that bypass the dispatcher, such as `tolist()`."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self._recorder.note_read(args[:1])
        elif func in _CONSTRUCTORS:
            lists = [each for each in args if isinstance(each, (list, tuple))]
            self._recorder.note_read(tensors_among(lists))
        elif func is nn.functional.one_hot:
            return _one_hot(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A traceable `one_hot`. torch's version reads the labels in Python to check their range."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    blank = tensor.new_zeros((*tensor.shape, count))
    return blank.scatter_(-1, tensor[..., None], 1)


@contextlib.contextmanager
def in_simple_operators(*, is_traced: bool = False) -> Iterator[None]:
    """Make attention and recurrent layers run as elementary operators, which can be batched.

    `is_traced` makes libraries such as transformers skip their data-dependent checks. The backward
    pass stays in this thread, also on a GPU, so that a refusal can name the user's line.
    """
    switches = (
        (torch.backends.mkldnn, "enabled", False),
        (torch.backends.cudnn, "enabled", False),
        (*torch_internals.IS_COMPILING, is_traced),
        (*torch_internals.VALIDATES_DISTRIBUTIONS, False),
    )
    with contextlib.ExitStack() as undo, sdpa_kernel(SDPBackend.MATH):
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _users_line() -> str:
    """The innermost line of the user's code in the call being traced, for an error message."""
    frames = traceback.extract_stack()
    begin = max(n for n, frame in enumerate(frames) if frame.name == "recorded")
    own = [f for f in frames[begin:] if not f.filename.startswith((*_LIBRARIES, "<"))]
    if not own:
        return "the model or the loss"
    return f"`{own[-1].line}` ({os.path.basename(own[-1].filename)}, line {own[-1].lineno})"
