"""A second device for a CPU build of torch, which is as strict as CUDA about where tensors lie.

Its tensors compute on the CPU. Importing this module changes torch for good, so it is for a
process of its own.
"""

import contextlib
from unittest import mock

import torch
import torch._dynamo  # it must see torch as it is, and optimizers import it late
from torch.utils import _python_dispatch, _pytree, backend_registration

from dasktrain.training import entry
from dasktrain.training.devices import Replica


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("mockcard", Backend())
AUTOCAST = torch.library.Library("_", "IMPL")
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
GPU = torch.device("mockcard:0")
COPIES = ("copy_", "_to_copy", "_foreach_copy_")
TAKE_HOST_INDICES = ("index", "index_put_", "_index_put_impl_")
READ_VALUES = ("_local_scalar_dense", "equal", "nonzero")


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=GPU, **layout
        )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"CardTensor({self.on_host})"

    def __reduce_ex__(self, protocol):
        raise AssertionError("a tensor was pickled while it was on the GPU")

    def numpy(self, **options):
        raise TypeError("a tensor on the GPU has no NumPy view")

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return Rules().__torch_dispatch__(operation, types, args, kwargs)


class Rules(_python_dispatch.TorchDispatchMode):
    waits = 0
    """How often the host has had to wait for a value from the GPU."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        given = [x for x in _pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_gpu = any(isinstance(each, GpuTensor) for each in given)
        if kwargs.get("device") is not None:
            writes_gpu = kwargs["device"].type == GPU.type
        else:
            writes_gpu = isinstance(args[0], GpuTensor) if name == "copy_" else reads_gpu
        if not (reads_gpu or writes_gpu):
            return operation(*args, **kwargs)
        if reads_gpu:
            refuse_a_mix(name, args, given)
            Rules.waits += name in READ_VALUES or not writes_gpu

        host_args, host_kwargs = _pytree.tree_map_only(
            GpuTensor, lambda each: each.on_host, (args, kwargs)
        )
        if kwargs.get("device") is not None:
            host_kwargs["device"] = torch.device("cpu")
        result = operation(*host_args, **host_kwargs)
        if result is None or not writes_gpu:
            return result
        result = _pytree.tree_map_only(torch.Tensor, GpuTensor, result)
        if reads_gpu:
            return _python_dispatch.return_and_correct_aliasing(operation, args, kwargs, result)
        return result


def refuse_a_mix(name, args, given):
    if name in COPIES or (name in TAKE_HOST_INDICES and isinstance(args[0], GpuTensor)):
        return
    for each in given:
        is_a_plain_number = not each.ndim and not name.startswith("_fused")
        if not (isinstance(each, GpuTensor) or is_a_plain_number):
            raise RuntimeError(f"{name} was given tensors on the GPU and on the CPU")


@contextlib.contextmanager
def on_the_gpu(free_bytes=2**36):
    """Trials in this block train on the GPU, which has so much memory free."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(entry, "set_up_replica", lambda job: Replica(GPU)))
        stack.enter_context(mock.patch("torch.cuda.mem_get_info", return_value=(free_bytes, 0)))
        # Otherwise torch.tensor(..., device=) would look for the backend's own allocator.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(Rules())
        yield
