"""Installing the hooks that the runner has asked for."""

from __future__ import annotations

import json
import os

from . import loggers, training, writes
from .channel import VARIABLE, Channel


def install() -> None:
    settings = json.loads(os.environ[VARIABLE])
    channel = Channel(settings["folder"])
    training.watch_training(channel)
    if settings["saves"]:
        writes.watch_saves(channel, settings["saves"])
    if settings["metrics_file"]:
        writes.watch_metrics_file(channel, settings["metrics_file"])
        return
    if settings["logger"] in (None, "output"):
        writes.watch_output(channel, settings["hint"], settings["pipe"])
    if settings["logger"] != "output":
        loggers.watch_loggers(channel, settings["logger"], settings["objective"])
