import asyncio
import contextlib
import signal
import sys
from pathlib import Path

import psutil
import pytest

from dasktrain.protocol.attempt_types import Outcome, Position, Report
from dasktrain.protocol.file_messages import Chunk, FileRef
from dasktrain.protocol.join_file import JoinFile
from dasktrain.protocol.link import Link
from dasktrain.protocol.slot_messages import Update
from tests.harness import files_of, result_of
from tests.nodes.faults import KINDS, run_with_faults
from tests.nodes.tunnel import Tunnel
from tests.steps import open_gates, train


def test_one_fault_of_each_kind_changes_nothing(fixed, undisturbed):
    run_with_faults(fixed, len(KINDS), seed=1)
    assert result_of(fixed.out) == result_of(undisturbed)
    assert sum(record.attempts - 1 for record in fixed.open()["search"].records) >= 3
    fixed.assert_no_process_is_left()


@pytest.mark.parametrize("how", ["frozen", "silent link"])
def test_a_silent_node_is_given_up_and_what_it_sends_later_changes_nothing(functions, how):
    functions.pipeline(train("counting", params={"gated": True}, retries=0), node_timeout=4)
    open_gates(functions, "go-1")
    master = functions.start_master()
    with contextlib.closing(Tunnel(functions.out / "join.json")) as tunnel:
        old = functions.start_worker("--address", tunnel.address)
        old.until((functions.gates / "at-0-2").exists)
        new = functions.start_worker()
        new.until_it_says("joined")
        old.signal(signal.SIGSTOP) if how == "frozen" else tunnel.silence()
        open_gates(functions, "go-2", "go-3")  # the old attempt now reports, to nobody
        master.until_it_says("silent for 4 s")
        new.until((functions.gates / "at-0-4").exists)
        old.signal(signal.SIGCONT)
        old.until(lambda: old.output.count("joined") == 2, "joining again")
        open_gates(functions, "go-4")
        for process in (master, old, new):
            process.ends()
    record = functions.open()["fit"].best
    assert (record.attempts, [row["epoch"] for row in record.history]) == (2, [1, 2, 3, 4])
    assert record.load_model().read_text().split() == ["1", "2", "3", "4"]


def test_a_trial_whose_job_hits_its_wall_time_five_times_finishes_from_checkpoints(functions):
    step = train("counting", params={"gated": True, "epochs": 6}, retries=0)
    functions.pipeline(step, node_timeout=10_000)  # so only the worker's own word can end a wait
    master = functions.start_master()
    for epoch in range(1, 6):
        worker = functions.start_worker()
        open_gates(functions, f"go-{epoch}")
        worker.until((functions.gates / f"at-0-{epoch + 1}").exists)
        for runner in worker.runners():  # as a queue does, to all of the job at once
            for process in (*runner.children(recursive=True), runner):
                with contextlib.suppress(psutil.NoSuchProcess):  # it has followed its child
                    process.terminate()
        worker.signal(signal.SIGTERM)
        worker.ends(143)
    open_gates(functions, "go-6")
    functions.start_worker().ends()
    assert master.ends().count(" left\n") == 5
    record = functions.open()["fit"].best
    assert (record.attempts, record.load_model().read_text().split()) == (6, list("123456"))


def test_a_gigabyte_checkpoint_travels_in_little_memory(functions):
    def peak(command):
        status = Path(f"/proc/{command.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    hold = train("counting", "hold", params={"gated": True, "epochs": 1})
    functions.pipeline(train("large", params={"megabytes": 1024}), hold)
    master = functions.start_master()
    before = peak(master)
    first = functions.start_worker("--scratch", functions.base / "one")
    first.until_it_says("joined")
    idle_worker = peak(first)
    first.until((functions.gates / "saved").exists)
    extra = [peak(first) - idle_worker]
    first.signal(signal.SIGTERM)
    first.ends(143)
    second = functions.start_worker("--scratch", functions.base / "two")
    second.until((functions.gates / "at-0-1").exists)
    extra += [peak(second) - idle_worker, peak(master) - before]
    print("extra MB in sender, receiver and master:", [round(size / 1e6) for size in extra])
    assert max(extra) < 100e6
    open_gates(functions, "go-1")
    master.ends()
    second.ends()
    assert functions.open()["fit"].best.performance["intact"]
    assert not list(functions.base.glob("*/dasktrain-*/worker*")), "scratch is cleaned"
    assert not list(functions.out.rglob("large.bin"))


def test_a_node_lost_in_an_upload_and_files_that_vanish_in_one_do_no_harm(functions):
    functions.pipeline(train("many_files", retries=0))
    master = functions.start_master()
    worker = functions.start_worker()
    worker.until(lambda: list(functions.out.glob(".incoming/*/files")), "the upload")
    worker.kill()
    functions.start_worker().ends()
    master.ends()
    assert [path.name for path in functions.open()["fit"].best.files] == ["a.txt", "log.txt"]


def test_an_update_with_a_token_that_does_not_hold_changes_nothing(functions):
    async def send(update):
        join = JoinFile.read(functions.out / "join.json")
        with contextlib.closing(Link.with_credentials(join.address, join)) as link:
            return await link.call(update)

    functions.pipeline(train("counting", params={"gated": True, "epochs": 1}))
    run = functions.start_run()
    run.until((functions.gates / "at-0-1").exists)
    before = functions.events("fit"), files_of(functions.out / "workers")
    chunk = Chunk("late.txt", 0, b"", 0)
    report, end = Report(1, {"loss": 0}), Outcome({"loss": 0})
    late = Update(
        "an old token",
        b"late",
        (report,),
        chunks=(chunk,),
        manifest={"late.txt": FileRef("late.txt", 0, "")},
        checkpoint=Position(1),
        end=end,
    )
    assert asyncio.run(send(late)).stale
    assert (functions.events("fit"), files_of(functions.out / "workers")) == before


def test_a_node_that_hangs_while_it_gets_ready_does_not_stall_the_step(functions):
    functions.write(
        "slow.py",
        "import os, time\ntime.sleep(int(os.getenv('HANG', 0)))\nfrom trials import quick",
    )
    functions.pipeline(train("") | {"function": "slow:quick"}, node_timeout=5)
    master = functions.start_master()
    hanging = functions.start_worker(env={"HANG": "600"})
    hanging.until(hanging.runners)
    functions.start_worker().ends()
    assert "is still fetching files or importing code" in master.ends()
    hanging.ends()


SIGTERM_AS_DASK_CLOSES = """
import asyncio, os, signal
from distributed import Worker

remove = Worker.plugin_remove

async def plugin_remove(worker, name):  # Dask calls it from the middle of `Worker.close`
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.sleep(1)
    print("the close went on")
    return await remove(worker, name)

Worker.plugin_remove = plugin_remove
import dasktrain.__main__
"""


def test_sigterm_never_leaves_a_dask_worker_half_closed_which_would_hang_its_process(functions):
    functions.pipeline(train("quick"))
    functions.start_master()
    worker = [sys.executable, "-c", SIGTERM_AS_DASK_CLOSES, "worker", functions.out / "join.json"]
    assert "the close went on" in functions.spawn(worker).ends(143)


DROPPING = """
import itertools
from tornado.iostream import IOStream
from dasktrain.cli.main import main

calls, start_tls = itertools.count(1), IOStream.start_tls

def dropping(stream, *arguments, **options):
    if next(calls) in (1, 3):  # the first greeting, and the registration after the second
        stream.close()
    return start_tls(stream, *arguments, **options)

IOStream.start_tls = dropping
main()
"""


def test_a_worker_outlives_a_connection_that_drops_before_tls_begins(functions):
    functions.pipeline(train("quick"))
    master = functions.start_master()
    said = functions.spawn(
        [sys.executable, "-c", DROPPING, "worker", functions.out / "join.json"]
    ).ends()
    assert "waiting up to" in said and "lost the master" in said
    master.ends()
