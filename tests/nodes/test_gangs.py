"""One trial in several processes, and over several nodes."""

import os
import signal

import pytest
import torch

from tests.documents import write_files
from tests.harness import wait_until
from tests.machines import Lan
from tests.nodes.test_gpus import unique_ids

TRAINER = {"epochs": 4, "batch_size": 8, "loss": "mse", "optimizer": {"type": "sgd", "lr": 0.1}}
TRAINER |= {"callbacks": ["line:Gate"], "checkpoint_seconds": 0}
SCRIPT = {"run": "torchrun line.py", "checkpoint": "last.pt", "resume": "{checkpoint}", "model": "model-0.pt"}  # fmt: skip
WORK = {
    "script": {"command": SCRIPT},
    "function": {"function": "line:function"},
    "trainer": {"model": "line:model", "data": "line:data", "trainer": TRAINER},
}


@pytest.fixture
def line(project, gates):
    project.copy("tests/sample_projects/ranks")
    return project


def step(name, **keys):
    return {"name": name, "type": "train", "from": None, "seed": 1, "objectives": {"val_loss": "min"}, **keys}  # fmt: skip


def assert_same(record, other):
    weights = [each.load_model() for each in (record, other)]
    torch.testing.assert_close(*(w if isinstance(w, dict) else w.state_dict() for w in weights))
    curves = [{row["epoch"]: row["val_loss"] for row in each.history} for each in (record, other)]
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert list(curves[0]) == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", WORK)
def test_two_nodes_match_one_process_though_each_is_killed_in_turn(line, gates, kind):
    alone = WORK["function" if kind == "script" else kind]
    line.pipeline(
        step("two", **WORK[kind], resources={"nodes": 2}, retries=0), step("one", **alone)
    )
    gates.hold(*(f"{kind}-{epoch}-{rank}" for epoch in (2, 4) for rank in (0, 1)))
    lan = Lan(line, 2)
    master = lan.start_master()
    workers = {host: lan.start_worker(host) for host in (1, 2)}
    for epoch, victim_rank in ((2, 1), (4, 0)):
        ranks = [gates.reached(master, f"{kind}-{epoch}-{rank}") for rank in (0, 1)]
        gates.saved(master, "two", 0, epoch - 1)
        hosts = [next(h for h in workers if pid in [p.pid for p in lan.processes_on(h)]) for pid in ranks]  # fmt: skip
        assert sorted(hosts) == [1, 2]
        victim = hosts[victim_rank]
        workers[victim].kill()
        gates.release(f"{kind}-{epoch}-{1 - victim_rank}")  # so that it runs into the loss
        wait_until(lambda: not lan.processes_on(victim), "an empty node")  # noqa: B023
        wait_until(lambda: not set(ranks) & {p.pid for p in line.processes()}, "the ranks' end")  # noqa: B023
        gates.release(f"{kind}-{epoch}-{victim_rank}")
        workers[victim] = lan.start_worker(victim)
    for process in (master, *workers.values()):
        process.ends()
    run = line.open()
    assert run["two"].best.attempts == 3
    assert_same(run["two"].best, run["one"].best)
    assert [sum(n.startswith(f"{kind} {epoch} 1 ") for n in gates.notes) for epoch in (1, 3)] == [1, 1]  # fmt: skip


MEET = """
    import os, socket, sys, time
    import gates

    place = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        with socket.create_server(place) as server:
            other = server.accept()[0].recv(100).decode()
        gates.note(*sorted([other, os.uname().nodename]))
        print("val_loss: 1")
    else:
        while (link := socket.socket()).connect_ex(place):
            time.sleep(0.02)
        link.sendall(os.uname().nodename.encode())
"""


def test_steps_of_two_node_trials_share_three_nodes_and_never_block_each_other(project, gates):
    project.write("meet.py", MEET)
    keys = {"command": "python meet.py", "resources": {"nodes": 2}, "repeats": 4, "after": []}
    project.pipeline(step("a", **keys), step("b", **keys))
    assert "use `dasktrain master`" in project.run(status=2)
    lan = Lan(project, 3)
    master = lan.start_master()
    lan.start_worker(1)
    master.until_it_says("waiting for 2 nodes with cpus: 1 and gpus: 0; 1 can take part")
    lan.start_worker(2)
    lan.start_worker(3, cpus=2)
    master.ends()
    assert [record.attempts for name in "ab" for record in project.open()[name].records] == [1] * 8
    assert [len(set(note.split())) for note in gates.notes] == [2] * 8


def test_a_failure_or_a_pruning_on_one_node_ends_the_other_and_names_the_cause(project, gates):
    project.write("t.py", """
        import os, signal, sys, gates

        x, rank = sys.argv[1].removeprefix("--x="), os.environ["RANK"]
        if rank == "0":
            print("val_loss:", 1 if x in ("fine", "fail", "die") else 2)
        if (x, rank) == ("fail", "1"):
            raise ValueError("the mistake of rank 1")
        if (x, rank) == ("die", "1"):
            os.kill(os.getpid(), signal.SIGKILL)
        if (x, rank) == ("die", "0"):
            sys.exit("it misses its partner")
        gates.hold(x)
        print("val_loss: 0")
    """)  # fmt: skip
    search = {"type": "search", "sampler": "grid", "pruner": "asha", "concurrency": 1}
    space = {"params.x": {"choice": ["fine", "fail", "die", "poor"]}}
    project.pipeline(step("s", command="python t.py", resources={"nodes": 2}, space=space, **search), grace=1)  # fmt: skip
    gates.hold("fail", "poor")
    master = project.start_master("--cpus", 1)
    project.start_worker().ends()
    master.ends()
    project.assert_no_process_is_left()
    fine, fail, die, poor = project.open()["s"].records
    assert (fine.status, poor.status, die.attempts) == ("finished", "pruned", 2)
    assert fail.message.endswith("ValueError: the mistake of rank 1")
    assert "killed by SIGKILL" in die.message


def test_a_node_that_cannot_reach_the_first_is_named(project, gates):
    project.pipeline(step("s", command="true", resources={"nodes": 2}))
    lan = Lan(project, 2)
    for host in (1, 2):
        lan.shell(host, f"ip route add unreachable 10.9.0.{4 - host}")
    master = lan.start_master()
    lan.start_worker(1), lan.start_worker(2)
    master.until_it_says("cannot reach the trial's first node at 10.9.0.")


def test_a_functions_ranks_each_get_a_gpu_the_checkpoint_and_the_verdict(line, gates):
    search = {"type": "search", "sampler": "grid", "pruner": "asha", "concurrency": 1}
    keys = {"function": "line:function", "space": {"params.penalty": {"choice": [0, 100]}}}
    line.pipeline(
        step("two", **search, **keys, processes=2, resources={"gpus": 2}),
        step("one", function="line:function"),
    )
    gates.hold("function-3-1")
    master = line.start_run("--gpu-ids", ",".join(unique_ids(2)))
    os.kill(gates.reached(master, "function-3-1"), signal.SIGKILL)
    gates.release("function-3-1")
    master.ends()
    run = line.open()
    assert [(r.status, r.attempts) for r in run["two"].records] == [("finished", 2), ("pruned", 1)]
    assert_same(run["two"].best, run["one"].best)
    assert (run["two"].best.folder / "writer").read_text() == "0 of 2 on cuda:0"
    assert {"stopped Pruned 0 cuda:0", "stopped Pruned 1 cuda:1"} <= set(gates.notes)


def test_the_manuals_function_runs_and_torchrun_shows_the_rank_that_failed(line, gates):
    write_files("distributed.md", line)
    line.cli("run", line.folder / "ddp.yaml", "--out", line.out)
    assert line.open()["fit"].best.performance["loss"] < 0.2
    line.pipeline(step("fit", command=SCRIPT, processes=2))
    (gates.folder / "fail-1").touch()
    said = line.run("--out", line.out.with_name("other"), status=1)
    assert "the mistake of rank 1" in said
    assert "ChildFailedError" not in said
