"""The `stop` command."""

from __future__ import annotations

import asyncio
import logging
import time
from pathlib import Path

from dasktrain.cli.terminal import write_line
from dasktrain.errors import InputError, RunFailed
from dasktrain.protocol import wire
from dasktrain.protocol.join_file import JoinFile
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master

_TIMEOUT_SECONDS = 30


def stop_run(path: Path) -> None:
    folder = RunFolder.find(path)
    # Check the lock before using the join file: in a copied run folder, that file leads to the
    # master of the original run.
    holder = live_master(folder)
    if holder is None:
        write_line(f"{folder.root} has no master; there is nothing to stop")
        return
    deadline, problem = time.monotonic() + _TIMEOUT_SECONDS, None
    asked = False
    while live_master(folder):
        if time.monotonic() > deadline:
            if asked:
                write_line(f"Its trials are stopped. The master ({holder}) is still closing")
                return
            raise RunFailed(f"the master ({holder}) does not answer: {problem}; send it SIGTERM")
        if not asked:
            try:
                deadline += asyncio.run(_request_stop(JoinFile.read(folder.join)))
                asked = True
            except (OSError, InputError) as error:  # the master may still be starting
                problem = error
        time.sleep(0.1)
    write_line(f"Stopped. `dasktrain resume {path}` continues")


async def _request_stop(join: JoinFile) -> float:
    """Returns how long the run's trials may take to save."""
    from dasktrain.protocol.link import route_dask_logs
    from dasktrain.worker.node import greet_any

    route_dask_logs(logging.NullHandler())
    link = await greet_any([join.address, *join.other_addresses], join)
    try:
        return await link.call(wire.Stop())
    finally:
        link.close()
