"""Real dasktrain processes for tests, and ways to look at what they leave."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import dasktrain
from dasktrain.spec.load.yaml_file import to_yaml
from dasktrain.store.journal import JournalReader

ROOT = Path(__file__).parent.parent
DASKTRAIN = [sys.executable, "-P", "-m", "dasktrain"]
PATIENCE = 240
"""The seconds after which a test counts as hung. On a busy machine imports can take minutes."""
_MARK = "DASKTRAIN_TEST_MARK"


def wait_until(condition, what="a condition", seconds=PATIENCE):
    """Poll `condition` until it is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def has_exited(pid):
    """Whether a process has let go of its locks, which a killed one does after its memory."""
    try:
        process = psutil.Process(pid)
        return process.status() == "zombie" and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


class Command:
    """A process whose stdout and stderr go to one file."""

    def __init__(self, argv, cwd, env, log):
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    def until(self, condition, what="a condition"):
        """Waits for `condition`, and fails with the output if the process ends first."""

        def met():
            running = self.running
            value = condition()
            assert value or running, f"it ended before {what}:\n{self.output}"
            return value

        return wait_until(met, what)

    def until_it_says(self, text):
        self.until(lambda: text in self.output, f"saying {text!r}")

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ends(self, status=0):
        """Waits for the end, checks the exit status, and returns the output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1.5 * PATIENCE)
        assert self.process.returncode == status, f"{self.process.returncode}:\n{self.output}"
        return self.output

    def runners(self):
        """The command's runners: children of supervisors, which are children of its fork servers."""
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for fork_server in psutil.Process(self.pid).children():
                for supervisor in fork_server.children():
                    found += supervisor.children()
        return found


class Project:
    """A project folder whose pipeline runs in `out`, and which ends each process that it started."""

    def __init__(self, base):
        self.base = base
        self.folder, self.out = base / "project", base / "runs" / "run"
        self.file = self.folder / "pipeline.yaml"
        for folder in (self.folder, base / "tmp", base / "said"):
            folder.mkdir(parents=True)
        self.env = {
            **os.environ,
            _MARK: secrets.token_hex(8),
            "TMPDIR": str(base / "tmp"),
            "XDG_STATE_HOME": str(base / "state"),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self._commands = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def pipeline(self, *steps, **keys):
        self.file.write_text(to_yaml({**keys, "steps": list(steps)}))

    def copy(self, source):
        ignored = shutil.ignore_patterns("runs", "__pycache__")
        shutil.copytree(ROOT / source, self.folder, dirs_exist_ok=True, ignore=ignored)

    def spawn(self, argv, cwd=None, env=None):
        log = self.base / "said" / f"{len(self._commands)}.txt"
        merged = {k: v for k, v in (self.env | (env or {})).items() if v is not None}
        self._commands.append(Command(list(map(str, argv)), cwd or self.base, merged, log))
        return self._commands[-1]

    def start(self, *arguments, prefix=(), **options):
        return self.spawn([*prefix, *DASKTRAIN, *arguments], **options)

    def cli(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).ends(status)

    def start_run(self, *arguments, cpus=2, **options):
        return self.start(
            "run", self.file, "--out", self.out, "--cpus", cpus, *arguments, **options
        )

    def run(self, *arguments, status=0, **options):
        return self.start_run(*arguments, **options).ends(status)

    def start_master(self, *arguments, listen="127.0.0.1:0", **options):
        where = ("--listen", listen) if listen else ()
        master = self.start("master", self.file, "--out", self.out, *where, *arguments, **options)
        master.until_it_says("dasktrain worker")
        return master

    def start_worker(self, *arguments, cpus=1, join=None, **options):
        join = join or self.out / "join.json"
        return self.start("worker", join, "--cpus", cpus, *arguments, **options)

    def open(self):
        return dasktrain.open_run(self.out)

    def reports(self):
        return json.loads((self.out / "output" / "reports.json").read_text())

    def events(self, step, kind=object):
        found = JournalReader(self.out / "output" / step / ".reports", "step").read()
        return [event for event in found if isinstance(event, kind)]

    def processes(self):
        """All living processes that descend from this project's commands."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self.env[_MARK]:
                    found.append(process)
        return found

    def assert_no_process_is_left(self):
        wait_until(lambda: not self.processes(), "the last process to end", seconds=10)

    def close(self):
        for command in self._commands:
            command.kill()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def result_of(run):
    """Each `output.csv` and each model's bytes, which no interruption of a run may change."""
    output = Path(run) / "output"
    tables = {str(p.relative_to(output)): p.read_text() for p in output.glob("*/output.csv")}
    models = {
        str(path.relative_to(output)): hashlib.sha256(path.read_bytes()).hexdigest()
        for model in output.glob("*/model_*")
        for path in (model.rglob("*") if model.is_dir() else [model])
        if path.is_file()
    }
    assert tables, f"{run} has no output.csv"
    return tables | models


def files_of(folder):
    """Every file's bytes, to show that nothing was changed."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def require(*command):
    """Skips the test unless `command` works here. CI sets a variable that fails it instead."""
    import pytest

    try:
        tried = subprocess.run(command, capture_output=True, text=True, check=False)
        problem = tried.returncode and (tried.stderr.strip() or f"status {tried.returncode}")
    except FileNotFoundError as error:
        problem = str(error)
    if problem:
        give_up = pytest.fail if os.environ.get("DASKTRAIN_REQUIRE_SYSTEM_TESTS") else pytest.skip
        give_up(f"`{' '.join(command)}` does not work here: {problem}")


def write_files_in(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
