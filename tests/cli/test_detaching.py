"""`--detach`, `ls --all` and `resume --crashed`, with real terminals and kills."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import dasktrain
from dasktrain.cli import detached
from dasktrain.errors import InputError
from dasktrain.store import registry
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import live_master
from tests.harness import DASKTRAIN, ROOT, has_exited, require, wait_until

WORK = """
    import os, signal, gates

    def train(trial):
        if trial.params.get("deaf"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for epoch in range(trial.restore() or 0, 2):
            gates.note(epoch, os.environ.get("PYTHONMARK"), oct(os.umask(0o077)))
            gates.hold(epoch)
            trial.report({"loss": 1 / (1 + epoch)}, checkpoint=epoch + 1)
"""
STEP = {"name": "fit", "type": "train", "function": "work:train", "retries": 0}
BARE = {"PATH": "/usr/bin:/bin", "GATES": None, "TMPDIR": None, "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def held(project, gates):
    """A project whose only trial waits in its second epoch."""
    project.write("work.py", WORK)
    project.pipeline(STEP, name="night", grace=0.2)
    gates.hold(1)
    return project


def reach_the_gate(gates):
    wait_until((gates.folder / "at-1").exists, "the gate")
    (gates.folder / "at-1").unlink()


def detach(project, gates, *arguments, **options):
    said = project.run("--detach", *arguments, **options)
    reach_the_gate(gates)
    return said


def master_of(out):
    return psutil.Process(live_master(RunFolder(out)).pid)


def signal_everything(project, number=signal.SIGKILL):
    """The master goes first, or it would record the deaths of the others."""
    holder, processes = live_master(RunFolder(project.out)), project.processes()
    for process in sorted(processes, key=lambda each: each.pid != holder.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    wait_until(lambda: all(has_exited(each.pid) for each in processes) and not project.processes())


def until_it_ends(out):
    wait_until(lambda: not live_master(RunFolder(out)), "the master's end")
    return dasktrain.open_run(out)


def statuses(project, **options):
    rows = [line.split() for line in project.cli("ls", "--all", **options).splitlines()[1:]]
    return {Path(row[0]).name: row[3] for row in rows}


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux, as a real terminal")
def test_a_detached_run_survives_its_terminal(held, gates):
    def tmux(*arguments):
        return held.spawn(["tmux", "-f", os.devnull, "-S", "tmux.socket", *arguments]).ends()

    line = shlex.join(map(str, [*DASKTRAIN, "run", held.file, "--out", held.out, "--detach"]))
    tmux("new-session", "-d", "-x", 200, f"{line}; echo status $?; exec sh")
    screen = wait_until(lambda: "status 0" in (text := tmux("capture-pane", "-p")) and text)
    assert f"dasktrain status {held.out} --watch" in screen
    assert f"dasktrain stop {held.out}" in screen
    reach_the_gate(gates)
    master = master_of(held.out)
    for process in (master, *master.children(recursive=True)):
        assert process.terminal() is None
        assert not any("/dev/pts" in os.path.realpath(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir())  # fmt: skip
    tmux("kill-server")
    master.send_signal(signal.SIGHUP)
    gates.release(1)
    assert until_it_ends(held.out).status == "finished"
    held.assert_no_process_is_left()


def test_a_detached_master_keeps_no_pipe_open_as_ssh_would_wait_for_it(held, gates):
    command = [*DASKTRAIN, "master", held.file, "--out", held.out, "--listen", "127.0.0.1:0"]
    ran = subprocess.run(
        [*command, "--cpus", "1", "--detach"], env=held.env, capture_output=True, text=True
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "dasktrain worker" in ran.stdout
    reach_the_gate(gates)
    assert "held by another master" in held.cli("resume", held.out, "--detach", status=2)
    held.cli("stop", held.out)
    gates.release(1)
    held.cli("resume", held.out, "--detach")
    assert until_it_ends(held.out).status == "finished"


def test_the_checks_are_made_in_the_foreground(held, gates):
    assert "leave out --detach" in held.run("--detach", "--smoke", status=2)
    held.write("work.py", "import gates; gates.hold(1); import no_such_module")
    command = held.start_run("--detach")
    gates.reached(command, 1)
    command.signal(signal.SIGINT)
    assert "Traceback" not in command.ends(130)
    held.assert_no_process_is_left()
    gates.release(1)
    assert "no_such_module" in held.run("--detach", status=2)
    assert not held.out.exists()
    assert "no runs" in held.cli("ls", "--all")


def test_cron_finishes_a_killed_run_as_it_was_started_and_only_once(held, gates):
    secret = {"MY_PATH": "/made/up/for/a/test"}
    held.pipeline(STEP, secrets=["MY_PATH"])
    started = secret | {"PYTHONMARK": "original", "PLAIN": "might-be-secret"}
    detach(held, gates, env=started, prefix=["sh", "-c", 'umask 027; exec "$@"', "sh"])
    signal_everything(held)
    assert statuses(held) == {"run": "crashed"}
    assert ": crashed (its master is gone)" in held.cli("status", held.out)
    assert (held.open().status, held.open().crashed) == ("stopped", True)
    (entry,) = (held.base / "state").rglob("*.json")
    assert entry.stat().st_mode & 0o077 == 0
    assert "made/up" not in entry.read_text() and "might-be" not in entry.read_text()

    assert "MY_PATH is not set" in held.cli("resume", "--crashed", env=BARE, status=1)
    assert "MY_PATH is not set" in held.cli("logs", held.out)

    home = held.base / "home"
    (home / ".config/dasktrain").mkdir(parents=True)
    (home / ".config/dasktrain/secrets.env").write_text("MY_PATH=/made/up/for/a/test\n")
    (home / "dasktrain").mkdir()
    (home / "dasktrain/.venv").symlink_to(sys.prefix)
    line = (ROOT / "cluster/crontab").read_text().partition("\n@reboot sleep 60;")[2]
    env = BARE | {"HOME": str(home), "PYTHONMARK": "other", "OMP_NUM_THREADS": "7"}
    both = [held.spawn(["sh", "-c", line], env=env) for _ in range(2)]
    assert sorted("in the background" in each.ends() for each in both) == [False, True]
    reach_the_gate(gates)
    environment = master_of(held.out).environ()
    assert environment["CUDA_VISIBLE_DEVICES"] == ""
    assert environment["PATH"] == held.env["PATH"]
    assert environment.get("OMP_NUM_THREADS") == held.env.get("OMP_NUM_THREADS")
    gates.release(1)
    assert until_it_ends(held.out).status == "finished"
    assert [note for note in gates.notes if "0o27" in note] == ["0 original 0o27", "1 original 0o27"]  # fmt: skip
    assert "No detached run has crashed" in held.cli("resume", "--crashed")


def test_a_run_is_resumed_after_a_shutdown_has_sent_sigterm_to_everything(held, gates):
    detach(held, gates)
    signal_everything(held, signal.SIGTERM)
    assert "night: crashed (stopped by SIGTERM)" in held.cli("status", held.out)
    gates.release(1)
    held.cli("resume", "--crashed", env=BARE)
    assert until_it_ends(held.out).status == "finished"


@pytest.mark.parametrize("how", ["stop", "killed stopping", "interrupted", "hung", "after a crash"])
def test_a_run_that_was_stopped_on_purpose_stays_stopped(held, gates, how):
    is_slow = how in ("killed stopping", "interrupted")
    held.pipeline(STEP | {"params": {"deaf": is_slow}}, grace=600 if is_slow else 0)
    detach(held, gates)
    master, folder = master_of(held.out), RunFolder(held.out)
    if how == "stop":
        held.cli("stop", held.out)
    elif how == "after a crash":
        signal_everything(held)
        assert "stays stopped" in held.cli("stop", held.out)
    else:
        if how == "hung":
            master.suspend()
        master.send_signal(signal.SIGINT) if how == "interrupted" else held.start("stop", held.out)
        wait_until(folder.stop_mark.exists)
        signal_everything(held)
    assert "No detached run has crashed" in held.cli("resume", "--crashed")
    assert statuses(held) == {"run": "stopped"}
    if how == "hung":  # a stop applies only until the next start
        late = {"out": str(held.out), "redo": None, "if_crashed": True}
        assert detached.start(late, print, env=held.env) == (2, f"{held.out} has not crashed")
        held.cli("resume", held.out, "--detach")
        signal_everything(held)
        assert held.open().crashed


def test_only_detached_runs_are_resumed_and_a_bad_one_holds_up_no_other(held, gates):
    runs = held.out.parent
    for name in ("a-damaged", "b-hung", "c-deleted", "d-good", "e-attached"):
        held.out = runs / name
        detach(held, gates)
        signal_everything(held)
    gates.reached(held.start_run(), 1)
    signal_everything(held)
    gates.release(1)
    shutil.copytree(runs / "d-good", runs / "copy")
    shutil.rmtree(runs / "c-deleted")
    (runs / "a-damaged/.reports").write_text("nonsense, and more than a header of it")
    (runs / "b-hung/.master.json").unlink()
    os.mkfifo(hung := runs / "b-hung/.master.json")
    command = held.start("resume", "--crashed")
    command.until(lambda: dasktrain.open_run(runs / "d-good").status == "finished")
    hung.rename(released := hung.with_name("released"))
    released.write_text("")
    said = command.ends(1)
    assert "a-damaged was not resumed" in said and "1 run could not" in said
    until_it_ends(runs / "b-hung")
    expected = {"b-hung": "finished", "d-good": "finished", "e-attached": "crashed"}
    assert statuses(held) == {"a-damaged": "unreadable", **expected}


def test_a_crash_leaves_its_traceback_in_the_log_without_secrets(held, gates):
    fault = """
        import os, dasktrain.master.serving as serving

        async def end(*_):
            raise KeyError(os.environ["WORD"])

        serving.Master._end = end
    """
    held.write("../faults/sitecustomize.py", fault)
    held.pipeline(STEP, secrets=["WORD"], grace=0)
    detach(held, gates, env={"WORD": "made-up-for-a-test"})
    master_of(held.out).send_signal(signal.SIGSEGV)
    assert until_it_ends(held.out).crashed
    assert "Segmentation fault" in held.cli("logs", held.out)
    gates.release(1)
    env = {"WORD": "made-up-for-a-test", "PYTHONPATH": str(held.base / "faults")}
    held.cli("resume", held.out, "--detach", env=env)
    assert until_it_ends(held.out).crashed
    held.assert_no_process_is_left()
    log = held.cli("logs", held.out)
    assert "Traceback" in log and "KeyError: '****" in log and "made-up" not in log


def test_smoke_runs_are_not_listed_and_an_unwritable_home_fails_nothing(held, gates):
    gates.release(1)
    held.run("--smoke")
    assert not (held.base / "state").exists()
    unwritable = {"XDG_STATE_HOME": str(held.file)}
    assert "ls --all" not in held.run(env=unwritable)
    assert "will not find this run" in held.run("--detach", env=unwritable)
    until_it_ends(held.out)
    assert "no runs" in held.cli("ls", "--all", env=unwritable)
    moved = held.out.rename(held.base / "moved")
    held.cli("resume", moved)
    assert statuses(held) == {"moved": "finished"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [("resume", "name the run"), ("resume x --crashed", "no RUN"), ("resume --crashed --dashboard 0", "no other flag"), ("ls . --all", "leave out")],
)  # fmt: skip
def test_contradicting_arguments_are_refused(project, words, cause):
    assert cause in project.cli(*words.split(), status=2)


@pytest.fixture
def registered(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = RunFolder(tmp_path / "disk" / "run")
    shutil.copytree(ROOT / "tests/fixtures/format-4-half-done", folder.root)
    registry.register(folder, None)
    return folder


def test_machines_that_share_a_home_have_their_own_runs(registered, monkeypatch):
    (entry,) = registry.entries()
    for damage in ("", "[]", "{}", json.dumps({"root": 1, "owner": 0, "startup": None})):
        entry.file.with_name("damaged.json").write_text(damage)
        assert registry.entries() == [entry]
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert registry.entries() == []


def test_a_deleted_run_is_forgotten_but_not_one_on_a_disk_that_is_not_mounted(registered):
    (entry,) = registry.entries()
    assert not registry.forget_if_gone(entry)
    shutil.rmtree(registered.root)
    assert not registry.forget_if_gone(entry)
    registered.root.with_name("neighbor").mkdir()
    assert registry.forget_if_gone(entry)
    assert registry.entries() == []


def test_no_credential_is_stored_with_the_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHON_INDEX", "https://me:made-up@example.org")
    monkeypatch.setenv("TORCH_API_KEY", "made-up-1234")
    for name in ("WEBHOOK_PATH", "PYTORCH_S3_KEY", "PYTHONANYWHERE_PASS", "LC_PIN"):
        monkeypatch.setenv(name, "/made-up")
    kept = {"DATA": str(tmp_path), "PYTHONPATH": "src", "CPATH": f"/gone:{tmp_path}", "LC_ALL": "C"}
    for name, value in kept.items():
        monkeypatch.setenv(name, value)
    startup = registry.Startup.here([])
    assert "made-up" not in str(startup)
    assert kept.items() <= startup.variables.items()
    assert startup.environment()["WEBHOOK_PATH"] == "/made-up"


@pytest.mark.parametrize(
    ("cgroup", "kills", "lingers", "expected"),
    [
        ("/user.slice/user-7.slice/session-3.scope", "no", "no", "stays"),
        ("/user.slice/user-7.slice/session-3.scope", "yes", "no", "refused"),
        ("/user.slice/user-7.slice/session-3.scope", "yes", "yes", "moves"),
        ("/user.slice/user-7.slice/user@7.service/app.slice/terminal.scope", "no", "no", "refused"),
        ("/user.slice/user-7.slice/user@7.service/app.slice/terminal.scope", "no", "yes", "moves"),
        ("/system.slice/cron.service", "yes", "no", "stays"),
    ],
)
def test_systemd_is_kept_from_ending_the_run(tmp_path, monkeypatch, cgroup, kills, lingers, expected):  # fmt: skip
    (tmp_path / "cgroup").write_text(f"0::{cgroup}\n")
    script = f'#!/bin/sh\ncase "$*" in *=Linger) echo {lingers};; *) echo {kills};; esac\n'
    (tmp_path / "loginctl").write_text(script)
    (tmp_path / "loginctl").chmod(0o755)
    monkeypatch.setattr(detached, "_CGROUP", tmp_path / "cgroup")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    if expected == "refused":
        with pytest.raises(InputError, match="enable-linger"):
            detached._outliving_logout()
    else:
        assert ("--scope" in detached._outliving_logout()) == (expected == "moves")


def test_systemd_accepts_the_unit(tmp_path):
    require("systemd-analyze", "--version")
    text = (ROOT / "cluster/dasktrain-resume.service").read_text()
    (unit := tmp_path / "a.service").write_text(text.replace("%h/dasktrain/.venv", sys.prefix))
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0 and "a.service" not in checked.stderr, checked.stderr
