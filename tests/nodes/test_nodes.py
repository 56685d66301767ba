import configparser
import contextlib
import json
import shlex
import shutil
import socket
import ssl
import sys
from pathlib import Path

import psutil
import pytest

import dasktrain
from dasktrain.nodes.credentials import new_credentials
from tests.harness import DASKTRAIN, ROOT, require, result_of, wait_until
from tests.machines import Lan, hiding
from tests.nodes.tunnel import Tunnel
from tests.steps import open_gates, search, train


def listening(pid):
    sockets = psutil.Process(pid).net_connections("inet")
    return [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]


def has_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def start_fixed(fixed, start_master, start_workers):
    """Returns once both workers hold a trial, which waits until `tickets` is gone."""
    tickets = fixed.base / "tickets"
    tickets.mkdir()
    fixed.env["FIXED_TICKETS"] = str(tickets)
    master = start_master()
    workers = start_workers(shutil.copy(fixed.out / "join.json", fixed.base))
    master.until(lambda: len(fixed.open()["search"].records) == 2, "two trials")
    return master, workers, tickets


def test_two_workers_on_loopback_give_the_local_result_and_only_runners_have_torch(
    fixed, undisturbed
):
    master, workers, tickets = start_fixed(
        fixed, fixed.start_master, lambda join: [fixed.start_worker(join=join) for _ in range(2)]
    )
    assert [has_torch(process.pid) for process in (master, *workers)] == [False] * 3
    assert has_torch(workers[0].runners()[0].pid)
    assert [len(listening(process.pid)) for process in (master, *workers)] == [1, 0, 0]
    tickets.rmdir()
    master.until_it_says("train: finished")
    with contextlib.suppress(FileNotFoundError):  # it may have ended by now
        assert not has_torch(master.pid)
    for process in (master, *workers):
        process.ends()
    assert result_of(fixed.out) == result_of(undisturbed)


def test_hosts_with_no_shared_folder_and_no_open_port_give_the_local_result(fixed, undisturbed):
    lan = Lan(fixed, 2)
    master, workers, tickets = start_fixed(
        fixed, lan.start_master, lambda join: [lan.start_worker(n) for n in (1, 2)]
    )
    for n, worker in enumerate(workers, 1):
        assert not list(Path(f"/proc/{worker.pid}/root{fixed.folder}").iterdir())
        assert lan.shell(n, "ss --listening --tcp --udp --no-header") == ""
    tickets.rmdir()
    for process in (master, *workers):
        process.ends()
    assert result_of(fixed.out) == result_of(undisturbed)
    assert {record.host for record in fixed.open()["search"].records} == {"node1", "node2"}


def test_a_named_file_is_sent_once_and_is_found_by_the_same_paths(functions):
    require("unshare", "--mount", "--uts", "true")
    functions.write("data/x.csv", "0.25" + " " * 3_000_000)
    functions.pipeline(search("reads_data", trials=4), files=["data/x.csv"])
    sent = []
    for _ in range(2):
        master = functions.start_master()
        join = shutil.copy(functions.out / "join.json", functions.base)
        with contextlib.closing(Tunnel(Path(join))) as tunnel:
            where = ("--address", tunnel.address, "--scratch", "scratch")
            functions.start_worker(
                *where, cpus=2, join=join, prefix=hiding(functions, "far")
            ).ends()
        master.ends()
        assert functions.open()["search"].best.performance == {"loss": 0.25}
        sent.append(round(tunnel.sent_down / 3e6))
        shutil.rmtree(functions.out)
    assert sent == [1, 0]


def test_a_worker_waits_for_a_master_follows_it_when_it_moves_and_ends_with_stop(functions):
    functions.pipeline(train("counting", params={"gated": True}))
    assert "no master after 0 s" in functions.start_worker("--wait", 0).ends(1)
    worker = functions.start_worker()
    worker.until_it_says("waiting up to 600 s")
    addresses = []
    for epoch, listen in enumerate(("127.0.0.1:0", None, "127.0.0.2:0"), 1):
        master = functions.start_master(listen=listen)
        addresses.append(json.loads((functions.out / "join.json").read_text())["address"])
        open_gates(functions, f"go-{epoch}")
        master.until((functions.gates / f"at-0-{epoch + 1}").exists)
        if epoch < 3:
            master.kill()
            wait_until(lambda: not worker.runners(), "the trial to end", seconds=10)
    assert addresses[0] == addresses[1] != addresses[2]
    functions.cli("stop", functions.out)
    master.ends(143)
    assert "the run has ended (stopped)" in worker.ends()


def test_without_the_credentials_or_the_version_nothing_can_be_done(functions):
    functions.pipeline(train("quick"))
    master = functions.start_master()
    master.until_it_says("waiting for a node")
    (address,) = listening(master.pid)
    with socket.create_connection(address) as plain, contextlib.suppress(ConnectionError):
        plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b"HTTP" not in plain.recv(1000)

    certificate, key = new_credentials()
    stranger = functions.write("stranger.pem", certificate + key)
    for own_certificate in (None, stranger):
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if own_certificate:
            context.load_cert_chain(own_certificate)
        with pytest.raises(OSError), context.wrap_socket(socket.create_connection(address)) as tls:
            if not tls.recv(1):  # a client that is let in gets Dask's handshake
                raise ConnectionError

    join = json.loads((functions.out / "join.json").read_text())
    forged = functions.write(
        "forged.json", json.dumps(join | {"certificate": certificate, "key": key})
    )
    assert "has other credentials than this join file" in functions.start_worker(join=forged).ends(
        2
    )
    older = "import dasktrain; dasktrain.__version__ = '0.0.1'; import dasktrain.__main__"
    said = functions.spawn(
        [sys.executable, "-c", older, "worker", functions.out / "join.json"]
    ).ends(2)
    assert "incompatible version (dasktrain" in said
    assert "0.0.1 here" in said
    assert " joined " not in master.output


def test_the_dashboard_is_on_loopback_when_asked_for(functions):
    functions.pipeline(train("quick"))
    master = functions.start_master("--dashboard", 0)
    master.until_it_says("dashboard is at")
    port = int(master.output.split("http://127.0.0.1:")[1].split("/")[0])
    assert ("127.0.0.1", port) in listening(master.pid)
    with socket.create_connection(("127.0.0.1", port)) as plain:
        plain.sendall(b"GET /status HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert b" 200 OK" in plain.recv(1000)


@pytest.mark.parametrize("imported", ["at the top", "in the function"])
def test_a_node_that_lacks_a_library_says_so_once_and_good_nodes_finish(functions, imported):
    functions.write("../site/rare_library.py", "")
    top = "import rare_library\n" if imported == "at the top" else ""
    functions.write("needy.py", top + "def f(trial):\n    import rare_library\n    return 1\n")
    functions.pipeline(search("", trials=6, retries=0) | {"function": "needy:f"})
    has_it = {"PYTHONPATH": str(functions.base / "site")}
    master = functions.start_master(env=has_it)
    poor = functions.start_worker(cpus=2)
    master.until_it_says("no node that has joined can do this step")
    functions.start_worker(env=has_it).ends()
    poor.ends()
    complaint = (
        f'{socket.gethostname()} takes no trials of this step: it lacks the module "rare_library"'
    )
    assert master.ends().count(complaint) == 1
    assert [record.status for record in functions.open()["search"].records] == ["finished"] * 6


@pytest.mark.parametrize("end", ["", " || kill -KILL $$"], ids=["fails", "dies"])
def test_a_node_on_which_a_script_cannot_start_costs_the_search_no_trial(functions, end):
    functions.write("../bin/scorer", "#!/bin/sh\necho loss: 1\n").chmod(0o755)
    functions.write("score.sh", f'touch "$GATES/tried-$NODE"\nuntil [ -e "$GATES/tried-bad" ]; do sleep 0.1; done\nscorer{end}\n')  # fmt: skip
    step = search("", trials=8, retries=0) | {"command": "sh score.sh"}
    functions.pipeline({key: value for key, value in step.items() if key != "function"})
    master = functions.start_master()
    has_it = {"PATH": f"{functions.base / 'bin'}:{functions.env['PATH']}", "NODE": "good"}
    functions.start_worker(cpus=1, env=has_it)
    master.until((functions.gates / "tried-good").exists)
    functions.start_worker(cpus=2, env={"NODE": "bad"})
    said = master.ends()
    assert [record.status for record in functions.open()["search"].records] == ["finished"] * 8
    assert "takes no trials of this step" in said


def test_a_node_with_a_full_scratch_takes_no_trials_and_none_is_blamed(functions):
    require("unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/mnt")
    functions.pipeline(train("large", params={"megabytes": 8}, retries=0))
    open_gates(functions, "go")
    master = functions.start_master()
    script = 'mkdir small; mount -t tmpfs -o size=2m tmpfs small; exec "$@"'
    functions.start_worker(
        "--scratch", "small", prefix=["unshare", "--mount", "sh", "-ec", script, "-"]
    )
    master.until_it_says("small/dasktrain-0 is full")
    functions.start_worker().ends()
    master.ends()
    assert functions.open()["fit"].best.performance["intact"]


def test_a_backup_can_be_resumed_and_a_failed_one_loses_nothing(functions):
    steps = search("counting", trials=3), train("counting", params={"gated": True, "epochs": 1})
    backup = functions.base / "backup"
    functions.pipeline(*steps, backup=f"file://{backup}")
    run = functions.start_run()
    run.until(lambda: "backed up" in "".join(p.read_text() for p in functions.out.glob("logs/*")))
    midway = shutil.copytree(backup, functions.base / "midway")
    open_gates(functions, "go-1")
    run.ends()
    assert result_of(backup) == result_of(functions.out)
    assert not list(backup.rglob("join.json"))
    assert "is that backup itself" in functions.cli("resume", backup)
    assert dasktrain.open_run(backup).status == "finished"
    shutil.rmtree(backup)
    functions.write("../backup/thesis.tex", "not ours")
    said = functions.cli("resume", midway)
    assert "failed, and the run is unharmed: it holds other files" in said
    assert "search: 3 trials" not in said
    assert result_of(midway) == result_of(functions.out)
    assert [path.name for path in backup.iterdir()] == ["thesis.tex"]


def test_the_systemd_units_command_serves_a_run(functions):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "cluster" / "dasktrain-worker.service")
    functions.pipeline(train("quick"))
    master = functions.start_master()
    _, *arguments = shlex.split(unit["Service"]["ExecStart"])
    places = {"%h/dasktrain/join.json": functions.out / "join.json", "%C": functions.base / "cache"}
    functions.spawn([*DASKTRAIN, *(places.get(word, word) for word in arguments)]).ends()
    master.ends()
    assert (functions.base / "cache").is_dir()
    waiting = functions.spawn([*DASKTRAIN, *(places.get(word, word) for word in arguments)])
    waiting.until_it_says("waiting up to")
    waiting.process.terminate()
    assert str(waiting.process.wait()) in unit["Service"]["RestartPreventExitStatus"].split()
