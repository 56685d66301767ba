"""Runs on someone else's Dask cluster."""

import json
import signal
import socket
import sys

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import dasktrain
from dasktrain.core.state.events import AttemptStarted, CheckpointSaved, TrialEnded
from dasktrain.errors import InputError
from dasktrain.nodes.credentials import new_credentials
from dasktrain.nodes.options import parse_scheduler
from dasktrain.worker.devices import LOCKS
from tests.harness import result_of, wait_until
from tests.machines import Lan, hiding
from tests.nodes.test_gpus import most_on_one_gpu, step, unique_ids
from tests.steps import open_gates, search, train
from tests.stock_dask import WITHOUT_DASKTRAIN, StockCluster, starting_with

QUICK = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}


def pid_at(project, gate):
    wait_until((project.gates / gate).exists, gate)
    pid = json.loads((project.gates / gate).read_text())
    (project.gates / gate).unlink()
    return pid


def test_hosts_that_reach_only_the_scheduler_give_the_local_result_through_kills(
    fixed, undisturbed
):
    lan, tickets = Lan(fixed, 3), fixed.base / "tickets"
    tickets.mkdir()
    fixed.out.parent.mkdir()
    fixed.env["FIXED_TICKETS"] = str(tickets)
    lan.shell(0, "for n in 1 2 3; do bridge link set dev to$n isolated on; done")
    cluster = StockCluster(fixed, "10.9.0.1", lan.inside(0))

    def start_workers():
        return [cluster.start_worker(prefix=lan.inside(n) + hiding(fixed, f"node{n}")) for n in (1, 2)]  # fmt: skip

    def let_it_get_on(master):
        """Returns with trials in mid-air, after two more validations."""
        for name in "ab":
            (tickets / name).touch()
        master.until(lambda: not any(tickets.iterdir()), "two validations")

    workers = start_workers()
    master = cluster.start_master(prefix=lan.inside(3))
    let_it_get_on(master)
    assert lan.shell(3, "ss --listening --tcp --udp --no-header") == ""
    knock = "import socket; print(socket.socket().connect_ex(('10.9.0.2', 1)))"
    assert lan.shell(3, f'{sys.executable} -c "{knock}"').strip() == "113", "no route to a worker"

    master.kill()
    master = cluster.start_master(prefix=lan.inside(3))
    let_it_get_on(master)

    master.until_it_says("node1 (worker")
    (under_the_nanny,) = (p for p in psutil.Process(workers[0].pid).children() if "spawn_main" in str(p.cmdline()))  # fmt: skip
    under_the_nanny.kill()
    master.until(lambda: master.output.count(" joined with") >= 3, "the Nanny's new worker")
    let_it_get_on(master)

    cluster.scheduler.kill()
    master.until_it_says("lost the Dask scheduler")
    master.until(lambda: "the master waits for it" in fixed.cli("status", fixed.out), "status")
    cluster.start_scheduler()
    start_workers()
    let_it_get_on(master)
    tickets.rmdir()
    assert "Traceback" not in master.ends()
    assert result_of(fixed.out) == result_of(undisturbed)
    records = fixed.open()["search"].records
    assert {each.host for each in fixed.events("search", AttemptStarted)} == {"node1", "node2"}
    assert sum(record.attempts - 1 for record in records) >= 3


def test_however_a_master_ends_its_trials_do_and_the_cluster_is_left_as_it_was(functions):
    (gpu,) = unique_ids(1)
    functions.pipeline(train("counting", params={"gated": True}), node_timeout=5, grace=60)
    cluster = StockCluster(functions)
    (worker,) = cluster.start_workers({"CUDA_VISIBLE_DEVICES": gpu}, threads=2)
    before = cluster.look()
    assert before["sum"] == 3
    for epoch, number in enumerate((signal.SIGKILL, signal.SIGSTOP, signal.SIGINT), 1):
        master = cluster.start_master()
        runner = psutil.Process(pid_at(functions, f"at-0-{epoch}"))
        open_gates(functions, f"go-{epoch}")
        pid_at(functions, f"at-0-{epoch + 1}")
        if epoch == 1:
            during = cluster.look()
            assert len(during["scheduler"][1]) == len(before["scheduler"][1]) + 1
            for address, ((_, _, _, loaded), settings) in during["workers"].items():
                assert (loaded, settings) == ([], before["workers"][address][1])
        master.signal(number)
        assert psutil.wait_procs([runner], timeout=5 + 5)[1] == []
        # A frozen master still holds its future, which Dask keeps until that client has gone.
        cluster.until_it_looks_like(before | {"tasks": int(number == signal.SIGSTOP)})
        if number == signal.SIGSTOP:
            master.signal(signal.SIGCONT)
            pid_at(functions, f"at-0-{epoch + 1}")
            master.kill()
    master.ends(130)
    open_gates(functions, "go-4")
    functions.cli("resume", functions.out)
    assert cluster.look() == before
    assert functions.open()["fit"].best.load_model().read_text().split() == list("1234")
    assert not list(LOCKS.glob(f"*{gpu}*"))
    assert "Traceback" not in worker.output + cluster.scheduler.output


def test_two_runs_on_workers_with_rotated_masks_share_the_cluster_and_no_gpu(functions):
    gpu_ids = unique_ids(3)
    functions.pipeline(step("fit", 3, 9, gpus=1), step("pair", 1, 2, gpus=2))
    cluster = StockCluster(functions)
    masks = [{"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids[n:] + gpu_ids[:n])} for n in range(3)]
    cluster.start_workers(*masks, threads=2)
    outs = [functions.out, functions.out.with_name("other")]
    # Trials of both runs count towards `together`, and their numbers alone would not differ.
    masters = [
        cluster.start_master("--set", f"steps.fit.params.run={out.name}", out=out) for out in outs
    ]
    for master in masters:
        master.ends()
    runs = [dasktrain.open_run(out) for out in outs]
    records = [record for run in runs for name in ("fit", "pair") for record in run[name].records]
    seen = [json.loads((record.folder / "seen.json").read_text()) for record in records]
    assert (len(seen), most_on_one_gpu(seen)) == (22, 1)
    assert {trial["mask"] for trial in seen[:9] + seen[11:20]} == set(gpu_ids)


def test_two_runs_whose_trials_need_most_threads_take_turns_and_a_kill_frees_them(functions):
    functions.pipeline(step("fit", 1, 3, cpus=3), node_timeout=5)
    cluster = StockCluster(functions)
    worker = cluster.start_worker("--no-nanny", "--resources", "ssd=1", threads=4)
    worker.until_it_says("Registered")
    before = cluster.look()

    def start(name, *keys):
        keys = (f"params.run={name}", *keys)
        flags = (word for key in keys for word in ("--set", f"steps.fit.{key}"))
        return cluster.start_master(*flags, out=functions.out.with_name(name))

    holder = start("holder", "params.together=99", "params.step=held")
    holder.until(lambda: list(functions.gates.glob("held-*")), "its trial")
    killed, *masters = (start(name, "resources.labels=[ssd]") for name in ("killed", "a", "b"))
    for master in (killed, *masters):
        master.until_it_says("has its threads taken by other work")
    assert not list(functions.gates.glob("fit-*"))
    said = functions.cli("set", functions.out.with_name("killed"), "steps.fit.resources.labels=[x]")
    assert "no node has cpus: 3 and labels: [x]" in said
    assert "4 cores, no GPU, labels ssd" in said
    killed.kill()
    holder.kill()
    for master in masters:
        master.ends()
    runs = [dasktrain.open_run(functions.out.with_name(name)) for name in "ab"]
    seen = [json.loads((r.folder / "seen.json").read_text()) for run in runs for r in run["fit"].records]  # fmt: skip
    assert (len(seen), most_on_one_gpu(seen)) == (6, 1), "no two trials ran at once"
    cluster.until_it_looks_like(before)
    assert "Traceback" not in worker.output + cluster.scheduler.output


def test_other_work_gets_a_thread_between_trials_and_a_step_does_not_wait_for_it(functions):
    functions.write("naps.py", """
        import os, time, trials

        def nap(trial):
            trials.note("napping")
            time.sleep(0.2)
            return {"loss": 1 - (trials.GATES / "other work").exists(), "threads": int(os.environ["OMP_NUM_THREADS"]), "hash": int(os.environ["PYTHONHASHSEED"])}
    """)  # fmt: skip
    naps = search("", trials=10_000, target=0, resources={"cpus": 2}) | {"function": "naps:nap"}
    functions.pipeline(naps)
    functions.env["OMP_NUM_THREADS"] = None
    cluster = StockCluster(functions)
    cluster.start_workers({}, threads=2)
    hog = f"""if True:
        import distributed, pathlib, sys, time
        def hog(name):
            pathlib.Path({str(functions.gates)!r}, name).touch()
            time.sleep(600)
        client = distributed.Client({cluster.address!r})
        client.submit(hog, sys.argv[1]).result()
    """
    master = cluster.start_master()
    master.until((functions.gates / "napping").exists)
    other = functions.spawn([sys.executable, "-c", hog, "other work"])
    other.until((functions.gates / "other work").exists)
    master.until_it_says("has its threads taken by other work")
    assert "waiting for a thread, as other work has them" in functions.cli("status", functions.out)
    cluster.start_worker(threads=2)
    master.ends()
    assert functions.open()["search"].best.performance == {"loss": 0, "threads": 2, "hash": 0}


@pytest.mark.parametrize(
    "retiring",
    [
        "c.retire_workers(list(c.nthreads()))",
        # The very call that a worker schedules for the end of its --lifetime.
        "c.run(lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully))",
    ],
    ids=["retired", "lifetime"],
)
def test_an_idle_slot_gives_its_thread_back_and_a_retired_worker_lets_its_trial_save(
    functions, retiring
):
    functions.write("patient.py", """
        import time, trials

        def wait(trial):
            if trial.id == 0 and not trial.restore():
                while not trial.stopping:
                    trials.note("waiting")
                    time.sleep(0.05)
                time.sleep(1)
                trial.report({"loss": 1}, checkpoint="saved")
            return {"loss": 0}
    """)  # fmt: skip
    functions.pipeline(
        search("", trials=4, reproducible=2) | {"function": "patient:wait"}, grace=60
    )
    cluster = StockCluster(functions)
    cluster.start_worker("--no-nanny", threads=2)
    master = cluster.start_master()
    master.until((functions.gates / "waiting").exists)
    master.until(lambda: functions.events("search", TrialEnded), "trial 1, whose slot is then idle")
    assert cluster.look()["sum"] == 3
    retire = f"import distributed; c = distributed.Client({cluster.address!r}); {retiring}"
    functions.spawn([sys.executable, "-c", retire]).ends()
    master.until(lambda: ") left" in master.output or " was lost" in master.output)
    assert len(functions.events("search", CheckpointSaved)) == 1
    cluster.start_worker("--no-nanny")
    master.ends()


def test_unfit_workers_are_named_and_stay_in_the_cluster_while_the_others_go_on(functions):
    functions.pipeline(search("counting", trials=2, params={"gated": True, "epochs": 1}))
    cluster = StockCluster(functions)
    bare = starting_with(functions, "bare", WITHOUT_DASKTRAIN)
    older = starting_with(functions, "older", "import dasktrain; dasktrain.__version__ = '0.0.1'")
    cluster.start_workers(older)
    master = cluster.start_master()
    master.until_it_says(f"it has dasktrain 0.0.1, and the master has {dasktrain.__version__}")
    cluster.start_worker("--no-nanny", env=bare)
    master.until_it_says('lacks the module "dasktrain"')
    cluster.start_worker("--no-nanny", "--name", "good")
    master.until((functions.gates / "at-0-1").exists)
    wait_until(lambda: "runs search #0" in functions.cli("status", functions.out))
    shown = functions.cli("status", functions.out)
    assert f"  {socket.gethostname()} (worker good): 1 core, no GPU\n    runs search #0\n" in shown
    assert shown.count("    not used: it") == 2
    open_gates(functions, "go-1")
    master.ends()
    assert len(cluster.look()["workers"]) == 3


def test_the_clusters_own_tls_settings_are_used_and_their_lack_is_named(functions):
    functions.pipeline(train("quick"))
    ours, theirs = (functions.write(f"../{n}.pem", "".join(new_credentials())) for n in "ab")
    flags = ("--tls-ca-file", ours, "--tls-cert", ours, "--tls-key", ours, "--protocol", "tls")
    cluster = StockCluster(functions, flags=flags)
    cluster.start_worker("--no-nanny")

    def settings(pem):
        keys = ("CA_FILE", "CLIENT__CERT", "CLIENT__KEY")
        return {f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(pem) for key in keys}

    assert "distributed.comm.tls must name" in cluster.start_master().ends(2)
    assert "certificate" in cluster.start_master(env=settings(theirs)).ends(2)
    assert not functions.out.exists()
    cluster.start_master(env=settings(ours)).ends()
    assert functions.open()["fit"].status == "finished"


def test_a_scheduler_that_cannot_be_used_is_named_with_the_cause(functions):
    functions.pipeline(train("quick"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        for arguments, cause in (
            ([address], f"cannot reach the Dask scheduler at {address}: Connection refused"),
            (["absent.json"], "absent.json: No such file or directory"),
            ([functions.file], "that file names no address"),
            (["nonsense://a:1"], "unknown address scheme"),
            ([address, "--cpus", 1], "--cpus does not go with --scheduler"),
        ):
            command = ("master", functions.file, "--out", functions.out, "--scheduler", *arguments)
            said = functions.cli(*command, status=2, env=QUICK)
            assert cause in said
            assert "Traceback" not in said
    assert not functions.out.exists()

    functions.env["DASK_DISTRIBUTED__SCHEDULER__BLOCKED_HANDLERS"] = '["register_scheduler_plugin"]'
    cluster = StockCluster(functions)
    assert "refuses dasktrain's plugin: The 'register_sch" in cluster.start_master().ends(1)
    cluster.scheduler.kill()
    assert "continue without one" in functions.cli("resume", functions.out, status=2, env=QUICK)
    functions.cli("resume", functions.out, "--cpus", 1)


NOTEBOOK = """
import copy, dask, dasktrain
from distributed import Client, LocalCluster

where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
with LocalCluster(n_workers=2, security=True, **where) as cluster, Client(cluster) as client:
    settings = copy.deepcopy(dask.config.config)
    run = dasktrain.run("pipeline.yaml", OUT, client=client)
    assert dask.config.config == settings
    assert not [name for name in (*cluster.scheduler.plugins, *cluster.scheduler.handlers) if "dasktrain" in name]
    assert client.submit(sum, [1, 2]).result() == 3
"""


def test_a_local_cluster_with_tls_in_a_notebook_gives_the_local_result(fixed, undisturbed):
    cell = nbformat.v4.new_code_cell(f"OUT = {str(fixed.out)!r}\n{NOTEBOOK}")
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=400)
    notebook.execute(cwd=fixed.folder, env=fixed.env | {"IPYTHONDIR": str(fixed.base / "tmp")})
    assert result_of(fixed.out) == result_of(undisturbed)
    assert not any(b"PRIVATE KEY" in p.read_bytes() for p in fixed.out.rglob("*") if p.is_file())


def test_a_client_that_the_master_could_not_use_is_refused(functions):
    functions.pipeline(train("quick"))
    with pytest.raises(InputError, match=r"client is a distributed\.Client"):
        dasktrain.run(functions.file, client="tcp://127.0.0.1:8786")
    with pytest.raises(InputError, match='give the cluster protocol="tcp://"'):
        parse_scheduler("inproc://127.0.0.1/1/1")
