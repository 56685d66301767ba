"""`notify` in real runs, and the process that runs its command."""

import http.server
import json
import sys
import threading

import pytest

from dasktrain.views import notification
from tests.documents import blocks
from tests.harness import has_exited, result_of, wait_until

TOKEN = "s3cr3t-0123456789-abcdef"
RECORD = ["sh", "-c", 'cat >> "$GATES/told"']
NOTE = {"event": "failed", "run": "r", "message": "m"}
FINE = {"name": "fit", "type": "train", "function": "work:fine", "objectives": {"loss": "min"}}


@pytest.fixture
def work(project, gates):
    code = """
        import os

        def fine(trial):
            return {"loss": 0.25}

        def leaks(trial):
            raise ValueError("$(touch hit) `touch hit` {run} " + os.environ["HOOK"])
    """
    project.write("work.py", code)
    return project


def told(gates):
    path = gates.folder / "told"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def log_of(project):
    return project.cli("logs", project.out)


def test_a_name_and_a_message_stay_text_and_secrets_are_masked(work, gates):
    name = "a'; touch hit; $(touch hit) \"é"
    work.pipeline(FINE | {"function": "work:leaks"}, name=name, notify=RECORD, secrets=["HOOK"])
    work.run(status=1, env={"HOOK": TOKEN})
    work.assert_no_process_is_left()
    (note,) = told(gates)
    assert (list(note), note["event"], note["run"]) == (list(NOTE), "failed", name)
    assert f"$(touch hit) `touch hit` {{run}} {'*' * len(TOKEN)}" in note["message"]
    assert not list(work.base.rglob("hit"))


def test_a_hanging_command_outlives_the_master_and_still_delivers(work, gates):
    gates.hold("notify")
    work.pipeline(FINE)
    work.cli("run", work.file, "--smoke", "--set", f"notify={json.dumps(RECORD)}")
    slow = ["sh", "-c", f"python -c 'import gates; gates.hold(\"notify\")'; {RECORD[2]}"]
    work.pipeline(FINE, notify=slow)
    work.run()
    assert not told(gates)
    gates.release("notify")
    wait_until(lambda: "notify: finished was sent" in log_of(work))
    assert ["fit: best #0, loss=0.25" in note["message"] for note in told(gates)] == [True]


def test_a_failing_or_missing_command_changes_nothing_and_is_free_to_change(work):
    work.pipeline(FINE, notify=["sh", "-c", "echo no route; exit 7"])
    work.run()
    result = result_of(work.out)
    wait_until(lambda: "finished ended with status 7: 'no route'" in log_of(work))
    work.pipeline(FINE | {"stall": 60}, notify="./gone")
    assert 'there is no executable "./gone"' in work.run()
    wait_until(lambda: "finished was not sent" in log_of(work))
    assert result_of(work.out) == result
    assert work.open()["fit"].records[0].attempts == 1
    assert 'no file "gone.py"' in work.cli("check", work.file, "--set", "notify=python gone.py")


def test_a_waiting_run_says_what_it_lacks_once_set_gives_it_a_command(work, gates):
    work.pipeline(FINE | {"resources": {"cpus": 2}})
    code = (
        "from dasktrain.master import notifier; notifier._TICK_SECONDS = 0.001;"
        "import dasktrain.__main__"
    )
    arguments = ("master", work.file, "--out", work.out, "--listen", "127.0.0.1:0")
    master = work.spawn([sys.executable, "-c", code, *arguments])
    master.until_it_says("dasktrain worker")
    work.start_worker(cpus=1)
    master.until(lambda: "idle: fit needs" in work.cli("status", work.out))
    work.cli("set", work.out, f"notify={json.dumps(RECORD)}")
    master.until(lambda: told(gates))
    work.cli("stop", work.out)
    master.ends(143)
    (note,) = told(gates)
    assert note["event"] == "waiting"
    assert "fit: waiting for a node with cpus: 2" in note["message"]
    assert "idle: fit needs cpus: 2" in note["message"]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (f"curl -d @- https://hooks.slack.com/services/T00/B00/{'x' * 24}", "secrets: ["),
        (f"curl -d @- https://discord.com/api/webhooks/123/{'x' * 24}", "secrets: ["),
        ("curl -d @- $HOOK", "no shell expands it"),
        ("echo {message}", "as JSON on its input"),
        ("cat | mail me", "no shell runs it"),
    ],
)
def test_a_command_that_cannot_work_or_holds_a_credential_is_refused(work, command, problem):
    work.pipeline(FINE, notify=command)
    said = work.cli("check", work.file, status=2)
    assert problem in said and "x" * 24 not in said


def test_a_command_that_floods_and_hangs_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(notification, "_TIMEOUT_SECONDS", 2)
    monkeypatch.setenv("HOOK", TOKEN)
    words = ["sh", "-c", 'sleep 1000 & echo $! > pid; yes "$HOOK"']
    outcome = notification.deliver(words, str(tmp_path), ["HOOK"], NOTE)
    assert "was killed after 2 s" in outcome and "*" * len(TOKEN) in outcome
    assert len(outcome) < 3000 and TOKEN not in outcome
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: has_exited(pid))


def test_the_manuals_script_posts_to_a_webhook(tmp_path, monkeypatch):
    bodies = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("SLACK_WEBHOOK", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        words = [sys.executable, "-c", blocks("reference/pipeline.md", "python")[0]]
        assert notification.deliver(words, str(tmp_path), [], NOTE) == "failed was sent"
    assert bodies == [{"text": "r failed: m"}]
