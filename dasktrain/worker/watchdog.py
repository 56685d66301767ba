"""Measuring a trial's silence on its node, and ending a stalled trial with its stacks in the log.

The master decides on a stall (`master/silences.py`), as only it hears all of a trial's nodes.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import shlex
import time
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any, TypeVar

import psutil

from dasktrain.heartbeat import STACK_SIGNAL
from dasktrain.protocol.attempt_types import Assignment, Death
from dasktrain.protocol.link import Link
from dasktrain.protocol.slot_messages import Gather, Silence
from dasktrain.runner import linux
from dasktrain.threads import in_daemon_thread
from dasktrain.worker.runners import Runner

Result = TypeVar("Result")

_LONGEST_TICK_SECONDS = 5.0
_DUMP_SECONDS = 2.0
"""How long a process may take to begin its stacks. One that is stuck in the kernel never does."""
_POLL_SECONDS = 0.05
_OTHER_NODES_SECONDS = 15.0
_AWAITS_ITS_CHILD = re.compile(r'dasktrain/runner/forking\.py", line \d+ in ask\n')
_RUNNERS_FRAMES = re.compile(r"  File .*dasktrain/runner/process/.*\n(  .*\n)*")


async def unless_stalled(
    work: Coroutine[Any, Any, Result], assignment: Assignment, runner: Runner, link: Link
) -> Result | tuple[Death, bool]:
    """The result of `work`. If the trial stalls first, it is killed, and its folder is unfit."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_until_stalled(assignment, runner, link))
    try:
        done, _ = await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
    if working in done:
        return working.result()
    how = f"it stalled, with no report, checkpoint or output for {watching.result():g} s"
    stacks = await in_daemon_thread(lambda: "".join(_stacks(runner.heartbeat)))
    if assignment.nodes > 1:  # a kill would end the other nodes' ranks before they show theirs
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OTHER_NODES_SECONDS):
                await link.call(Gather(assignment.token, "stacks", assignment.node_rank, None))
    await runner.kill()
    where = f" on node {assignment.node_rank}" if assignment.nodes > 1 else ""
    runner.log.add(f"\ndasktrain: {how}. Its processes{where}:\n{stacks}")
    return Death(how), False


async def _until_stalled(assignment: Assignment, runner: Runner, link: Link) -> float:
    """Tell the master of the silence at each tick, and return the `stall` that it has exceeded.

    Ticks are counted, so time in which this worker or the master is suspended does not count.
    """
    tick = min(_LONGEST_TICK_SECONDS, (assignment.stall or float("inf")) / 4)
    seen, ticks = None, 0
    while True:
        await asyncio.sleep(tick)
        before, seen = seen, runner.activity()
        ticks = ticks + 1 if seen is not None and seen == before else 0
        stall = await link.call(Silence(assignment.token, assignment.node_rank, ticks * tick))
        if stall and runner.activity() == seen:
            return stall


def _stacks(heartbeat: Path) -> Iterator[str]:
    """Describe each process below the runner, with the stacks of its threads if it is Python."""
    try:
        runner = psutil.Process(int(heartbeat.read_text(errors="replace").partition("\n")[0]))
        processes = runner.children(recursive=True)
    except (OSError, ValueError, psutil.Error) as error:  # as after a full disk
        yield f"cannot be listed: {error}\n"
        return
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):  # the process has just ended
            words, status = process.cmdline(), process.status()
            stacks = _dump(process, heartbeat) if linux.catches(process.pid, STACK_SIGNAL) else ""
            if not _AWAITS_ITS_CHILD.search(stacks):
                command = "" if words == runner.cmdline() else f": {shlex.join(words)[:200]}"
                yield f"\nProcess {process.pid} ({status}){command}\n"
                yield _RUNNERS_FRAMES.sub("", stacks)


def _dump(process: psutil.Process, heartbeat: Path) -> str:
    with heartbeat.open(errors="replace") as file:
        file.read()
        process.send_signal(STACK_SIGNAL)
        text = ""
        for _ in range(round(_DUMP_SECONDS / _POLL_SECONDS)):
            time.sleep(_POLL_SECONDS)
            text += (more := file.read())
            if text.endswith("\n") and not more:
                break
    return text
