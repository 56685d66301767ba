"""Ticket files, other programs' GPUs, and what `top` makes of both."""

import asyncio
import dataclasses
import fcntl
import json
import os
import random
import time
from types import SimpleNamespace

import pynvml
import pytest

from dasktrain.cli.top.showing import show_top
from dasktrain.core.schedule.allotment import allot
from dasktrain.protocol.tickets import Hold, Stops, Ticket, Want
from dasktrain.worker import devices
from dasktrain.worker.sharing.machine_watch import MachineWatch
from dasktrain.worker.sharing.ticket_files import FOLDER, TicketFile, parse, read_tickets

HOLD = Hold(("GPU-a",), Stops.ON_REQUEST, 1, "fit #3")
TICKET = Ticket("one", "ann", "/runs/a", 2, (HOLD,), (Want(("GPU-a", "GPU-b")),), time.time())
TICKET = dataclasses.replace(TICKET, is_waiting=True)
GOOD = dataclasses.asdict(TICKET)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "LOCKS", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / FOLDER


def test_a_ticket_counts_while_its_writer_lives_and_is_posted_again_if_removed(folder):
    file = TicketFile()
    file.post(TICKET)
    assert read_tickets() == [(TICKET, False)]
    (path,) = folder.iterdir()
    os.utime(path, (0, 0))
    assert read_tickets() == [(TICKET, True)]
    path.unlink()
    folder.rmdir()
    file.post(TICKET)
    assert read_tickets() == [(TICKET, False)]
    os.close(file._descriptor)
    assert (read_tickets(), list(folder.iterdir())) == ([], [])


@pytest.mark.parametrize(
    "change",
    [
        {"priority": 10**30},
        {"priority": "9"},
        {"since": 0},
        {"since": float("nan")},
        {"nodes": -1},
        {"nodes": 10**30},
        {"folder": "x" * 10**6},
        {"holds": [{"gpus": [], "stops": 1}]},
        {"holds": [{"gpus": ["0"], "stops": 9}]},
        {"wants": [{"gpus": ["0"], "count": 10**12}]},
        {"wants": [{"gpus": ["0"], "size": 0}]},
        {"wants": [{"gpus": list(map(str, range(5000)))}]},
        b"",
        b"[" * 10**5,
        b"\x80\x04cos\nsystem\n.",
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_damaged_or_absurd_ticket_is_passed_over(folder, change):
    TicketFile().post(dataclasses.replace(TICKET, run="good"))
    os.mkfifo(folder / "pipe.json")
    (folder / "folder.json").mkdir()
    (folder / "link.json").symlink_to("/dev/zero")
    with (folder / "bad.json").open("wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(change if isinstance(change, bytes) else json.dumps(GOOD | change).encode())
        assert [each.ticket.run for each in read_tickets()] == ["good"]


def test_a_newer_versions_fields_are_ignored_and_no_garbled_ticket_breaks_the_allotment():
    assert parse(json.dumps(GOOD | {"new": 1}).encode()) == TICKET
    dice, accepted = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(json.dumps(GOOD).encode())
        data[dice.randrange(len(data))] = dice.choice(b'0123456789-ab"[]{},')
        if ticket := parse(bytes(data)):
            accepted += 1
            for gpu, promise in allot([TICKET, ticket]).promised.items():
                assert gpu in promise.ticket.wants[promise.want].gpus
    assert accepted > 100


def test_a_folder_that_cannot_hold_tickets_is_named_once(folder):
    folder.symlink_to(folder.parent)
    watch = MachineWatch(devices.make_offer(1, ["0"]), (said := []).append)
    watch.post(TICKET)
    watch.post(TICKET)
    assert [FOLDER in text for text in said] == [True]
    assert asyncio.run(watch.first_look()).tickets == ()


@pytest.fixture
def gpus(monkeypatch):
    """By UUID, a GPU's load and its processes' memory by pid."""
    found = {}

    def processes(gpu):
        return [SimpleNamespace(pid=pid, usedGpuMemory=n) for pid, n in found[gpu][1].items()]

    for name, stand_in in {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(found),
        "DeviceGetHandleByIndex": lambda index: list(found)[index],
        "DeviceGetUUID": str,
        "DeviceGetMigMode": lambda gpu: [0, 0],
        "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=found[gpu][0]),
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=3 * 2**30, total=24 * 2**30),
        "DeviceGetComputeRunningProcesses": processes,
    }.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", stand_in)
    devices._nvml.cache_clear()
    yield found
    devices._nvml.cache_clear()


ELSEWHERE = 2**22 + 1
"""A pid that no process has here, as one of another container."""


def test_only_gpus_that_another_program_really_uses_are_occupied(gpus):
    gpus["GPU-a"] = (99, {ELSEWHERE: 9 * 10**9})  # a trial of the ticket
    gpus["GPU-full"] = (0, {ELSEWHERE: 2 * 10**9})
    gpus["GPU-loaded"] = (80, {ELSEWHERE: 5 * 10**8})
    gpus["GPU-unknown-size"] = (0, {ELSEWHERE: None})
    gpus["GPU-idle-context"] = (0, {ELSEWHERE: 4 * 10**8})
    gpus["GPU-own-notebook"] = (0, {os.getppid(): 9 * 10**9})
    gpus["GPU-desktop"] = (30, {})
    TicketFile().post(TICKET)
    machine = asyncio.run(MachineWatch(devices.make_offer(1, None, environment={}), print).first_look())  # fmt: skip
    assert machine.tickets == (TICKET,)
    busy = ("GPU-full", "GPU-loaded", "GPU-unknown-size")
    assert tuple(machine.programs) == busy
    assert all(who.startswith(f"process {ELSEWHERE}") for who in machine.programs.values())


def test_top_shows_load_memory_runs_programs_and_waiters_as_text(gpus, capsys):
    gpus |= {"GPU-a": (97, {7: 10**9}), "GPU-b": (0, {}), "GPU-c": (50, {os.getpid(): 10**9})}
    TicketFile().post(dataclasses.replace(TICKET, folder="/runs/\x1b[2J\nx"))
    show_top(None, None, as_json=False, watch=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:4] == ["0 97% 3.0/24 GiB ann 2 /runs/\\x1b[2J x fit #3", "1 0% 3.0/24 GiB - - free"]  # fmt: skip
    assert "another program" in lines[4]
    assert f"pid {os.getpid()}" in lines[4]
    assert lines[5].startswith("waiting: ann's run")
    assert lines[5].endswith("gets GPU 1 next")
    show_top(None, None, as_json=True, watch=False)
    (host,) = json.loads(capsys.readouterr().out)["hosts"]
    assert [(gpu["load"], gpu["trial"]) for gpu in host["gpus"]] == [(97, "fit #3"), (0, None), (50, None)]  # fmt: skip
