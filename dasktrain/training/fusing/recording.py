"""Running the user's model once, to write its `Tape`, and refusing what a tape cannot repeat."""

from __future__ import annotations

import contextlib
import os
import pickle
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tag, Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dasktrain import errors
from dasktrain.errors import TrialError
from dasktrain.training.fusing.tape import (
    Guard,
    Operation,
    Tape,
    Value,
    aten,
    tensors_among,
    whole_memory,
    written_by,
)
from dasktrain.training.seeds import generator_states

_BLANK = (
    *(aten.empty, aten.empty_like, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
)
_FILLED_BY_SHAPE = (
    *(aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_zeros, aten.new_ones, aten.new_full),
)
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_MAKERS = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
"""Given a list of tensors, these read the numbers in it."""
_LIBRARIES = tuple(os.path.dirname(str(each.__file__)) + os.sep for each in (torch, errors))


def unfusable(cause: str) -> TrialError:
    return TrialError(f"trainer.fuse: {cause}. Change that, or set trainer.fuse to 1")


def record(
    run: Callable[[], Sequence[Tensor | None]],
    model: nn.Module,
    held: Sequence[Tensor],
    trained: Sequence[Tensor],
    batch: Sequence[Tensor],
) -> Tape:
    """The tape of `run()`. Its first memories are those `held` by the model, and then the batch's.

    `run` is called again with the rows in another order, to see that it does the same.
    """
    given, varying = [*held, *batch], [*trained, *batch]
    first, before, generators = _Recorder(given, varying), _attributes(model), _python_generators()
    first.record(run)
    if _python_generators() != generators:
        raise unfusable("the model or the loss draws from random or NumPy, and not from torch")
    for name, value in _attributes(model).items():
        if before.get(name, value) != value:
            way = "; a buffer can be updated in place" * isinstance(value, _Identity)
            raise unfusable(f"the model's forward changes its attribute {name}{way}")
    for tensor in (each for each in batch if each.ndim and len(each) == len(batch[0])):
        tensor.copy_(tensor.roll(1, 0))
    second = _Recorder(given, varying, leftovers=first.made)
    tape = second.record(run)
    if not tape.does_the_same_as(first.tape):
        raise unfusable("the model or the loss does other operations from one batch to the next")
    return tape


class _Identity(int):
    """The `id` of a tensor."""


def _attributes(model: nn.Module) -> dict[str, object]:
    """By name, what a forward pass must leave as it is. It may keep a tensor, to be looked at."""
    found: dict[str, object] = {}
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, (int, float, str, list)):
                found[f"{path}.{name}".lstrip(".")] = (
                    len(value) if isinstance(value, list) else value
                )
    saved = model.state_dict(keep_vars=True).items()
    return found | {name: _Identity(id(each)) for name, each in saved if isinstance(each, Tensor)}


def _python_generators() -> bytes:
    states = generator_states()
    return pickle.dumps((states["python"], states["numpy"]))


def _users_line() -> str:
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith((*_LIBRARIES, "<"))]
    inner = [f for f in frames if f.name == "forward"] or frames
    if not inner:
        return "the model or the loss"
    return f"`{inner[-1].line}` ({os.path.basename(inner[-1].filename)}, line {inner[-1].lineno})"


class _Recorder(TorchDispatchMode):
    """Sees each of torch's operators, those of the backward pass too."""

    def __init__(
        self, given: Sequence[Tensor], varying: Collection[Tensor], leftovers: Collection[Any] = ()
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self._numbers = {each.untyped_storage(): number for number, each in enumerate(given)}
        self._given = len(given)
        self._varying = {each.untyped_storage() for each in varying}
        self._leftovers = leftovers

    @property
    def made(self) -> set[Any]:
        return set(list(self._numbers)[self._given :])

    def record(self, run: Callable[[], Sequence[Tensor | None]]) -> Tape:
        with _in_simple_operators(), _ReadsInPython(self), self:
            results = run()
        self.tape.results = [None if each is None else self._described(each) for each in results]
        self.tape.memories = [(each.nbytes(), each.device) for each in self._numbers]
        return self.tape

    def note_read(self, tensors: Sequence[Tensor]) -> None:
        """Python has got the numbers of these tensors, and may do anything with them."""
        for tensor in tensors:
            if tensor.untyped_storage() in self._varying:
                raise unfusable(
                    f"{_users_line()} reads a tensor's value in Python, as .item() or an `if` does"
                )
            if isinstance(value := self._described(tensor), Value):
                with torch._C._DisableTorchDispatch():
                    self.tape.entries.append(Guard(value, tensor.detach().clone(), _users_line()))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_among(args, kwargs)
        if operator.overloadpacket in _BLANK:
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
            if not self._is_known(tensor):  # a constant until now, as the zeros that are added to
                start = whole_memory(tensor)
                value = Value.of(start, self._number(tensor))
                copying = Operation(aten.copy_.default, (value, start.clone()), {}, (), [value])
                self.tape.entries.append(copying)
        arguments, keywords = tree_map_only(Tensor, self._described, (args, kwargs))
        result = operator(*args, **kwargs)
        inputs = {each.untyped_storage() for each in tensors}
        new = [each for each in tensors_among(result) if _storage_of(each) not in inputs]
        if not (new or written):
            return result  # a view
        results = [
            Value.of(each, self._number(each)) if any(each is one for one in new) else None
            for each in tree_leaves(result)
        ]
        changed = [Value.of(each, self._number(each)) for each in written]
        operation = Operation(operator, arguments, keywords, results, changed)
        self.tape.entries.append(operation)
        if operation.is_random or inputs & self._varying:
            self._varying.update(each.untyped_storage() for each in (*new, *written))
        return result

    def _is_known(self, tensor: Tensor) -> bool:
        if (storage := _storage_of(tensor)) in self._leftovers:
            raise unfusable(
                f"{_users_line()} uses a tensor from the batch before, which is no buffer"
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
    """Sees the ways to a tensor's numbers that pass no operator."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self._recorder.note_read(args[:1])
        elif func in _MAKERS:
            lists = [each for each in args if isinstance(each, (list, tuple))]
            self._recorder.note_read(tensors_among(lists))
        elif func is nn.functional.one_hot:
            return _one_hot(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the labels, to check their range."""
    count = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    blank = tensor.new_zeros((*tensor.shape, count))
    return blank.scatter_(-1, tensor[..., None], 1)


@contextlib.contextmanager
def _in_simple_operators() -> Iterator[None]:
    """Have attention and recurrent layers run as the products and sums that can be batched."""
    backends = (torch.backends.mkldnn, torch.backends.cudnn)
    with contextlib.ExitStack() as undo, sdpa_kernel(SDPBackend.MATH):
        for backend in backends:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        yield
