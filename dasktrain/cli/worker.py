"""The implementation of `dasktrain worker`, which runs a node until its run ends."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from dask.utils import parse_bytes

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, Interrupted, RunFailed
from dasktrain.protocol.join_file import JoinFile, join_address, split_address
from dasktrain.protocol.link import route_dask_logs, use_own_settings
from dasktrain.protocol.node_messages import LEAVING
from dasktrain.spec.schema.node_traits import parse_labels
from dasktrain.threads import in_daemon_thread
from dasktrain.worker.devices import make_offer, parse_ids
from dasktrain.worker.node import Node
from dasktrain.worker.runners import Runners, claim_file_descriptors
from dasktrain.worker.scratch import Scratch
from dasktrain.worker.service import NodeContext

_TUNNEL_SECONDS = 10
_SYSTEMCTL_SECONDS = 2


def serve_node(
    join_file: Path,
    *,
    cpus: int | None,
    gpu_ids: str | None,
    cache_size: str,
    wait: float,
    labels: Sequence[str] = (),
    scratch: Path | None = None,
    address: str | None = None,
    job: str | None = None,
) -> None:
    """Run a worker node for the run that `join_file` describes.

    If `join_file` is `-`, as when the master starts the worker over ssh, the join information is
    read from stdin, with the host's name and labels, and the worker exits when stdin closes.
    """
    follows_stdin = str(join_file) == "-"
    given, host = None, {}
    if follows_stdin:
        line = sys.stdin.buffer.readline()
        given, host = JoinFile.parse(line, "the first line of input"), json.loads(line)
    labels = parse_labels([*labels, *host.get("labels", ())])
    use_own_settings()
    claim_file_descriptors()
    offer = make_offer(cpus, None if gpu_ids is None else parse_ids(gpu_ids), job, labels=labels)
    offer = replace(offer, ssh_host=host.get("ssh_host"))
    try:
        cache_bytes = parse_bytes(cache_size)
    except ValueError:
        raise InputError(f"--cache-size {cache_size}: write a size such as 500MB or 20GB") from None
    address = address and join_address(*split_address(address))
    with (
        contextlib.closing(Scratch(scratch, cache_bytes)) as space,
        contextlib.closing(Runners(space)) as runners,
    ):
        # Dask's messages about a master that has gone look like a crash, so they go to a file.
        route_dask_logs(logging.FileHandler(space.root / "dask.log", delay=True))
        node = Node(
            node_context=NodeContext(offer, space, runners, _say),
            read_join=lambda: given or JoinFile.read(join_file),
            patience=min(wait, _TUNNEL_SECONDS) if follows_stdin else wait,
            address=address,
            rejoins=not follows_stdin,
        )
        asyncio.run(_until_signal(node, follows_stdin))


def _say(text: str) -> None:
    write_line(f"{datetime.now():%H:%M:%S} {text}")


def _read_all_input() -> None:
    with contextlib.suppress(OSError):  # a read error counts as the end of input
        while os.read(0, 4096):
            pass


def _is_shutting_down() -> bool:
    """Whether systemd is stopping the machine, in which case it sends SIGTERM to every process."""
    command = ["systemctl", "is-system-running"]
    try:
        state = subprocess.run(command, capture_output=True, timeout=_SYSTEMCTL_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    return state.strip() == b"stopping"


async def _announce_leaving(number: signal.Signals) -> None:
    if not await asyncio.to_thread(_is_shutting_down):
        _say(f"{LEAVING} {number.name}")


async def _until_signal(node: Node, follows_stdin: bool) -> None:
    serving = asyncio.create_task(node.serve())
    received: asyncio.Future[signal.Signals] = asyncio.get_running_loop().create_future()

    def on_signal(number: signal.Signals) -> None:
        if not received.done():
            received.set_result(number)
        elif number == signal.SIGINT:  # not SIGTERM, which batch systems often send twice
            os._exit(128 + number)  # the supervisors kill the trials, and the master notices

    numbers = [signal.SIGINT, signal.SIGTERM]
    if node.node_context.offer.job:  # Grid Engine warns of the wall time with SIGUSR1
        numbers.append(signal.SIGUSR1)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    ends: list[asyncio.Future[Any]] = [serving, received]
    if follows_stdin:
        ends.append(in_daemon_thread(_read_all_input))
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    if received.done():
        announcing = [_announce_leaving(received.result())] if follows_stdin else []
        await asyncio.gather(node.let_trials_save(), *announcing)
    elif serving.done():
        return serving.result()
    serving.cancel()
    await asyncio.wait([serving])
    if not received.done():
        raise RunFailed("its input has ended, so the master has gone")
    raise Interrupted(received.result().name, 128 + received.result())
