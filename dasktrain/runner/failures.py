"""Turning a trial's exception into its outcome, and telling whether its node is at fault."""

from __future__ import annotations

import re
import sys

from dasktrain.protocol.attempt_types import Outcome
from dasktrain.protocol.gpu_errors import FROM_A_GPU
from dasktrain.protocol.runner_messages import Ended, RunnerSetup
from dasktrain.runner import tracebacks


def failure(error: BaseException, setup: RunnerSetup) -> Ended:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    outcome = Outcome(error=tracebacks.describe(error), missing_module=missing)
    return Ended(outcome, spent=True, node_fault=_node_fault(error, setup))


def _node_fault(error: BaseException, setup: RunnerSetup) -> str | None:
    """What is wrong with this node, if the node rather than the trial caused `error`."""
    torch = sys.modules.get("torch")
    if isinstance(error, ImportError | OSError) and "cannot open shared object file" in str(error):
        return f"it lacks a library: {error}"
    # Errors that a GPU itself raised are left to the worker, which probes the GPU.
    wants_cuda = re.search("cuda|nvidia", text := str(error), re.IGNORECASE)
    lacks_cuda = torch is not None and not torch.backends.cuda.is_built()
    if setup.devices and wants_cuda and lacks_cuda and not FROM_A_GPU.search(text):
        return f"torch cannot use its GPU: {error}"
    return None
