"""Deciding whether a GPU is to blame for a failure, and whether it is broken or only busy."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping

from dasktrain.protocol.attempt_types import Death, Outcome
from dasktrain.protocol.gpu_errors import (
    ABOUT_A_GPU,
    BUSY,
    HARDWARE,
    OUT_OF_MEMORY,
    SOFTWARE,
    line_with,
)
from dasktrain.protocol.node_messages import GpuFault
from dasktrain.protocol.runner_messages import ProbeGpus, RunnerSetup
from dasktrain.protocol.slot_messages import Preload
from dasktrain.worker.downloads import Unfit
from dasktrain.worker.runners import Runner, RunnerDied, Runners

_CRASH = re.compile(r"SIG(ABRT|BUS|SEGV)")
"""A CUDA error in a destructor or in NCCL's watchdog kills the process with such a signal."""


class GpuTrouble(Exception):
    """Some of a slot's GPUs cannot be used. `causes` maps each one's id to the reason."""

    def __init__(self, causes: Mapping[str, str], kind: GpuFault) -> None:
        super().__init__(causes)
        self.causes, self.kind = dict(causes), kind


async def check_gpus(runner: Runner) -> None:
    """Raise `GpuTrouble` or `Unfit` unless a test kernel runs on each GPU of a new runner."""
    broken, busy = _broken_and_busy(await runner.ask(ProbeGpus()))
    if broken or busy:
        raise GpuTrouble(broken or busy, "broken" if broken else "busy")


async def examine(gpus: float, runners: Runners, setup: RunnerSetup, end: Outcome | Death) -> None:
    """Raise `GpuTrouble` or `Unfit` if a GPU or the driver caused a trial's failure."""
    text = end.how if isinstance(end, Death) else end.error or ""
    is_suspect = (_CRASH if isinstance(end, Death) else ABOUT_A_GPU).search(text)
    if not setup.devices or not is_suspect or (gpus < 1 and OUT_OF_MEMORY.search(text)):
        return  # after an out-of-memory error on a shared GPU, the master enlarges the share
    runner, errors = await runners.start(setup, preload=Preload.NOTHING), {}
    try:
        with contextlib.suppress(RunnerDied):  # a dead probe proves nothing about the GPUs
            errors = await runner.ask(ProbeGpus())
    finally:
        await runner.close()
    broken, busy = _broken_and_busy(errors)
    if not broken and (line := line_with(HARDWARE, text)):
        broken = dict.fromkeys(setup.devices, line)
    if broken:
        raise GpuTrouble(broken, "broken")
    if busy and _is_contention(text):
        raise GpuTrouble(busy, "busy")


def _is_contention(text: str) -> bool:
    return bool(OUT_OF_MEMORY.search(text) or BUSY.search(text))


def _broken_and_busy(errors: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The broken GPUs and the busy ones, among those that have failed their probe."""
    broken: dict[str, str] = {}
    busy: dict[str, str] = {}
    for gpu, error in errors.items():
        if line := line_with(SOFTWARE, error):
            raise Unfit(f"torch cannot use its GPUs: {line}")
        (busy if _is_contention(error) else broken)[gpu] = error.strip().partition("\n")[0]
    return broken, busy
