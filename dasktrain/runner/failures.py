"""From a trial's exception to its outcome, or to a fault of its node."""

from __future__ import annotations

import errno
import re
import shutil
import sys

from dasktrain.protocol.gpu_errors import FROM_A_CARD
from dasktrain.protocol.runner_messages import Ended, RunnerSetup, RunTrial
from dasktrain.protocol.wire import Outcome
from dasktrain.runner import tracebacks

_MIN_FREE_BYTES = 1024 * 1024


def failure(error: BaseException, job: RunTrial, setup: RunnerSetup) -> Ended:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    outcome = Outcome(error=tracebacks.describe(error), missing_module=missing)
    return Ended(outcome, spent=True, node_fault=_node_fault(error, job, setup))


def _node_fault(error: BaseException, job: RunTrial, setup: RunnerSetup) -> str | None:
    """What is wrong with this node, if the node rather than the trial caused `error`."""
    scratch, torch = job.folder.parent.parent, sys.modules.get("torch")
    # torch.save reports a full disk as a RuntimeError, so the free space is checked too.
    over_quota = isinstance(error, OSError) and error.errno == errno.EDQUOT
    if over_quota or shutil.disk_usage(scratch).free < _MIN_FREE_BYTES:
        return f"its scratch space {scratch} is full"
    if isinstance(error, ImportError | OSError) and "cannot open shared object file" in str(error):
        return f"it lacks a library: {error}"
    # The worker looks into errors that come from a card.
    wants_cuda = re.search("cuda|nvidia", text := str(error), re.IGNORECASE)
    lacks_cuda = torch is not None and not torch.backends.cuda.is_built()
    if setup.devices and wants_cuda and lacks_cuda and not FROM_A_CARD.search(text):
        return f"torch cannot use its GPU: {error}"
    return None
