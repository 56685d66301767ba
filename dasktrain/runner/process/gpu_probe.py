"""Trying a kernel on each of a runner's GPUs, before the runner itself has started CUDA."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

_HANG_SECONDS = 120


def set_mask(gpus: Sequence[str]) -> None:
    """Limit this process and its children to these GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if "HIP_VISIBLE_DEVICES" in os.environ:  # ROCm prefers it, and takes an empty one for no mask
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus) or "-1"


def probe_gpus(gpu_ids: Sequence[str]) -> dict[str, str]:
    """The error of each GPU that fails. A torch without CUDA cannot tell, and finds none.

    Each GPU is tried by a child that exits. A context that stayed open would keep the trial's
    own processes off a GPU in exclusive-process mode, and one broken GPU would spoil it for all.
    """
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return {}
    children = {}
    for gpu in gpu_ids:
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            _try_in_child(gpu, writing)
        os.close(writing)
        children[gpu] = (child, reading)
    errors = {gpu: _error_of(child, reading) for gpu, (child, reading) in children.items()}
    return {gpu: error for gpu, error in errors.items() if error}


def _try_in_child(gpu: str, answer: int) -> NoReturn:
    import torch

    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_HANG_SECONDS)
        set_mask([gpu])
        # torch calls a GPU available even if this build has no kernels for it.
        torch.ones(1, device="cuda:0").add_(1).item()
    except Exception as error:
        os.write(answer, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(0)


def _error_of(child: int, answer: int) -> str:
    with open(answer, "rb") as pipe:
        text = pipe.read().decode(errors="replace")
    ended_by = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ended_by == signal.SIGALRM:
        return f"it has not run a kernel within {_HANG_SECONDS} s"
    if ended_by in (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV):
        return f"a first kernel on it ends in {signal.Signals(ended_by).name}"
    return text
