"""The options of a request, filled in from those of the run's last master."""

from __future__ import annotations

import dataclasses
import importlib.util

from dasktrain.core.state.run_state import RunState
from dasktrain.errors import InputError
from dasktrain.launch.request import Request
from dasktrain.nodes import credentials
from dasktrain.nodes.options import Options
from dasktrain.protocol.join_file import join_address, split_address


def settled_options(request: Request, run: RunState | None, *, is_copy: bool) -> Options:
    given = options = request.options
    remembered = Options(**run.master.options) if run and run.master else Options()
    if request.source is None:
        options = _for_resuming(given, remembered)
    elif not (given.scheduler or given.hosts):
        options = dataclasses.replace(given, listen=given.listen or remembered.listen)
    options.refuse_contradictions()
    if given.listen and (error := credentials.listen_error(given.listen)):
        raise InputError(f"--listen {given.listen}: {error.strerror}; choose another address")
    is_remembered = options.listen and not given.listen
    if options.listen and is_remembered and (is_copy or credentials.listen_error(options.listen)):
        any_port = join_address(split_address(options.listen)[0], 0)
        options = dataclasses.replace(
            options, listen=None if credentials.listen_error(any_port) else any_port
        )
    if options.dashboard is not None and importlib.util.find_spec("bokeh") is None:
        raise InputError("--dashboard needs Bokeh; run `pip install bokeh`")
    return options


def _for_resuming(given: Options, remembered: Options) -> Options:
    """What is given replaces what is remembered, and also whatever would contradict it."""
    if given.scheduler or (remembered.scheduler and given.flags_for_an_own_cluster):
        remembered = Options()
    if given.hosts:  # which needs no open port
        remembered = dataclasses.replace(remembered, listen=None)
    stated = {key: value for key, value in vars(given).items() if value is not None}
    stated["mode"] = "master" if given.listen or given.hosts or given.scheduler else remembered.mode
    return dataclasses.replace(remembered, **stated)
