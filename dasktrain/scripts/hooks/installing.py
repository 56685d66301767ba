"""Installing the hooks as a Python process of a command starts."""

from __future__ import annotations

import os
import sys

from ...isolation.patches import debugger
from . import arguments, launchers

OTHER_RANKS = "DASKTRAIN_COMMAND"
"""The environment variable that names the pipe for the output of ranks other than 0."""
SETTINGS = "DASKTRAIN_SCRIPT"
"""The environment variable with the hooks' settings as JSON, set only on a trial's first node."""


def install() -> None:
    if OTHER_RANKS in os.environ:
        _set_up_output(os.environ[OTHER_RANKS])
    arguments.install()
    launchers.install()
    debugger.lend_terminal()
    if debugger.is_wanted() and launchers.is_rank_0_by_environment():
        debugger.install()
    if SETTINGS in os.environ:
        _watch_script(os.environ[SETTINGS])


def _set_up_output(other_ranks: str) -> None:
    """Send the output of ranks other than 0 to a pipe that is logged, but not read for scores."""
    if not launchers.is_rank_0_by_environment():
        import contextlib

        with contextlib.suppress(OSError):  # the trial is over, or a descriptor is closed
            main = os.stat(os.path.join(os.path.dirname(other_ranks), "output"))
            pipe = os.open(os.fsencode(other_ranks), os.O_WRONLY)
            for descriptor in (1, 2):
                if os.path.samestat(os.fstat(descriptor), main):
                    os.dup2(pipe, descriptor)
            os.close(pipe)
    for stream in (sys.stdout, sys.stderr):
        # Write complete lines, or the unbuffered output of two processes would run together.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(line_buffering=True, write_through=False)


def _watch_script(settings_text: str) -> None:
    import json

    from . import loggers, training, writes
    from .channel import Channel

    settings = json.loads(settings_text)
    channel = Channel(settings["folder"])
    training.watch_training(channel)
    if settings["saves"]:
        training.watch_sigterm(channel)
        writes.watch_saves(channel, settings["saves"])
    if settings["metrics_file"]:
        writes.watch_metrics_file(channel, settings["metrics_file"])
        return
    if settings["logger"] in (None, "output"):
        writes.watch_output(channel, settings["hint"], settings["pipe"])
    if settings["logger"] != "output":
        loggers.watch_loggers(channel, settings["logger"], settings["objective"])
