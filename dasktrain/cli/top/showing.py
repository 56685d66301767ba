"""Printing the hosts, once or again and again."""

from __future__ import annotations

import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence

from dasktrain.cli.summary import aligned, duration
from dasktrain.cli.terminal import can_redraw, write_line
from dasktrain.cli.top.hosts import Gpu, Host, other_hosts, this_host
from dasktrain.errors import RunFailed
from dasktrain.nodes.options import Options, parse_hosts
from dasktrain.nodes.ssh_commands import dasktrain_command

_WATCH_SECONDS = 2
_HEADINGS = ("GPU", "LOAD", "MEMORY", "USER", "PRIORITY", "RUN", "TRIAL")
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def show_top(hosts: str | None, remote_command: str | None, *, as_json: bool, watch: bool) -> None:
    look = _looking_at(None if hosts is None else parse_hosts(hosts), remote_command)
    while True:
        found = look()
        if as_json:
            text = json.dumps({"hosts": list(map(dataclasses.asdict, found))})
        else:
            text = "\n\n".join("\n".join(_lines(host)) for host in found)
            if watch and can_redraw():
                print(_CLEAR_SCREEN, end="")
        if not (write_line(text, is_result=True) and watch):
            break
        time.sleep(_WATCH_SECONDS)
    if silent := [host.host for host in found if host.error]:
        raise RunFailed(f"no answer from {', '.join(silent)}")


def _looking_at(hosts: Sequence[str] | None, remote: str | None) -> Callable[[], list[Host]]:
    Options(hosts=tuple(hosts or ()), remote_command=remote).refuse_contradictions()
    if not hosts:
        return lambda: [this_host()]
    return functools.partial(other_hosts, hosts, f"{dasktrain_command(remote)} top --json")


def _lines(host: Host) -> Iterator[str]:
    if host.error or not host.gpus:
        yield f"{host.host}: {host.error or 'no GPU'}"
        return
    yield host.host
    rows = [[" ".join(cell.split()) for cell in _row(gpu)] for gpu in host.gpus]
    yield from (f"  {line}" for line in aligned([_HEADINGS, *rows]))
    for each in host.waiting:
        run = " ".join(f"{each.user}'s run {each.run}".split())
        gets = f", gets GPU {','.join(each.gets)} next" if each.gets else ""
        yield f"  waiting: {run} (priority {each.priority}), for {duration(each.seconds)}{gets}"


def _row(gpu: Gpu) -> tuple[str, ...]:
    memory = "-"
    if gpu.memory_used is not None and gpu.memory_total:
        memory = f"{gpu.memory_used / 2**30:.1f}/{gpu.memory_total / 2**30:.0f} GiB"
    start = (gpu.id, "-" if gpu.load is None else f"{gpu.load}%", memory, gpu.user or "-")
    if gpu.program:
        return *start, "-", f"another program: {gpu.program.name or '?'}, pid {gpu.program.pid}", ""
    if gpu.run is None:
        return *start, "-", "free", ""
    return *start, str(gpu.priority), gpu.run, "suspended" if gpu.is_suspended else gpu.trial or ""
