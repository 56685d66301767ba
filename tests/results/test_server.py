"""What `dasktrain serve` gives and refuses, without a browser."""

import os
import shutil
import signal
import socket

import psutil
import pytest

from dasktrain.results.server.app import _listening
from tests.harness import ROOT, files_of
from tests.results.serving import Server
from tests.story import StoredStory, large_search

KEY = "the key of the run"


@pytest.fixture
def story(project):
    made = large_search(project.out, 3, StoredStory)
    made.folder.join.write_text(KEY)
    return made


def log_of(story, number):
    (folder := story.folder.workers("search") / str(number)).mkdir(parents=True)
    return folder / "log.txt"


def test_it_listens_on_loopback_and_needs_its_token_and_its_own_name(project, story):
    server = Server(project, project.base)
    assert [each.laddr.ip for each in psutil.Process(server.command.pid).net_connections()] == [
        "127.0.0.1"
    ]
    for path in ("/", "/run?name=runs/run", "/compare?name=runs/run&name=runs/run"):
        address = server.address(path)
        assert server.ask(address)[0] == server.ask(address, Host="localhost:1")[0] == 200
        for body in (None, {}):
            refused = [
                server.ask(each, body)
                for each in (server.base + path, address[:-1], f"{address}%FF")
            ]
            refused += [
                server.ask(address, body, Host=host)
                for host in ("lab.example", "localhost.example")
            ]
            assert {status for status, _ in refused} <= {403, 405}
            assert not any("story" in text for _, text in refused)
    assert server.ask(server.address("/run?name=runs/run"), {"cursor": 5})[0] == 400
    assert f"port {server.port}" in project.cli("serve", "--port", server.port, status=2)
    server.command.signal(signal.SIGINT)
    assert "Traceback" not in server.command.ends(130)

    assert Server(project, project.base, server.port).token == server.token
    assert Server(project, project.base).token != server.token
    assert (project.base / "state/dasktrain/serve.key").stat().st_mode & 0o777 == 0o600


def test_it_gives_no_file_but_the_logs_and_changes_nothing(project, story):
    large_search(project.base / "elsewhere" / "run", 1, StoredStory)
    log_of(story, 0).write_bytes("\x1b[31mé and half of é".encode()[:-1])
    log_of(story, 1).symlink_to(story.folder.join)
    story.folder.logs.mkdir()
    os.mkfifo(story.folder.master_log)
    (project.base / "log.txt").write_text(KEY)
    (story.folder.workers("search") / "2").symlink_to(project.base)
    before, server = files_of(project.out), Server(project, project.out.parent)
    for path in ("/join.json", "/run/join.json", "/static/../run/join.json", "/run", "/run?name=run/join.json", "/run?name=../elsewhere/run", f"/run?name={project.base}/elsewhere/run", "/compare?name=run&name=.."):  # fmt: skip
        status, text = server.ask(server.address(path))
        assert status == 404 and KEY not in text, path
    wanted = [
        [0, "search", 0],
        [0, "search", 1],
        [0, "search", 2],
        [0],
        [0, "../..", 0],
        [0, "search", 0, 7],
    ]
    first, *others = server.post("/run?name=run", logs=wanted)["live"]["logs"]
    assert first == [0, 20, "é and half of "] and others == [[0, 0, ""]] * 5
    assert files_of(project.out) == before


def test_a_damaged_run_is_shown_as_such_and_runs_of_every_format_still_open(project, story):
    runs = project.out.parent
    for stored in (ROOT / "tests/fixtures").glob("*/.reports"):
        shutil.copytree(stored.parent, runs / stored.parent.name)
    journal = shutil.copytree(project.out, runs / "damaged") / "output/search/.reports"
    whole = journal.read_bytes()
    journal.write_bytes(whole[:100] + b"!" + whole[101:])
    server = Server(project, runs)
    listed = {run["name"]: run for run in server.post("/")["runs"]}
    assert (
        listed["damaged"]["status"] == "unreadable"
        and "damaged at byte" in listed.pop("damaged")["best"]
    )
    status, text = server.ask(server.address("/run?name=damaged"))
    assert status == 409 and "damaged at byte" in text
    assert len(listed) > 10
    assert all(server.post(f"/run?{run['query']}")["steps"] for run in listed.values())
    journal.write_bytes(whole)
    assert len(server.post("/run?name=damaged")["steps"][0]["trials"]["rows"]) == 3


def test_a_folder_that_gets_another_run_is_read_anew(project, story):
    server = Server(project, project.out)
    cursor = server.post("/run?name=.")["cursor"]
    shutil.rmtree(project.out)
    assert server.ask(server.address("/run?name=."), {})[0] == 409
    other = StoredStory(project.out, name="another")
    other.open()
    update = server.post("/run?name=.", cursor=cursor)
    assert update["name"] == "another" and update["steps"][0]["isWhole"]


def test_without_a_port_it_takes_the_first_free_one():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        port = taken.getsockname()[1]
        (found,) = _listening(range(port, port + 50))
        with found:
            assert port < found.getsockname()[1] < port + 50
