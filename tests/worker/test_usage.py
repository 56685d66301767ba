"""What a worker learns of a real runner's imports and reads, with no cluster."""

import asyncio
import contextlib
import os
import subprocess

import pytest

from dasktrain.project.code import ProjectCode
from dasktrain.project.libraries import Library
from dasktrain.protocol.attempt_types import Assignment
from dasktrain.protocol.file_messages import Bundle, FileRef, FilesRead, GetFilesRead
from dasktrain.protocol.runner_messages import Ended, Probe, RunnerSetup, RunTrial
from dasktrain.protocol.slot_messages import Imported, Preload, SlotRequest
from dasktrain.worker import usage
from dasktrain.worker.downloads import NodeProject
from dasktrain.worker.file_watch import Edited
from dasktrain.worker.read_files import ReadFiles
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch
from tests.harness import write_files_in

LIBRARIES = {
    "outer.py": "import inner, shared",
    "inner.py": "",
    "shared.py": "",
    "lazy.py": "",
    "types_outer-1.dist-info/METADATA": "Name: types-outer\nVersion: 1\n",
    "types_outer-1.dist-info/RECORD": "outer-stubs/outer.pyi,,\n",
    "space/one/__init__.py": "",
    "space/two/__init__.py": "",
    **{
        f"{name}-1.dist-info/{file}": text
        for name, path in [
            *((name, f"{name}.py") for name in ("outer", "inner", "shared", "lazy")),
            *((f"space_{name}", f"space/{name}/__init__.py") for name in ("one", "two")),
        ]
        for file, text in (("METADATA", f"Name: {name}\nVersion: 1\n"), ("RECORD", f"{path},,\n"))
    },
}
CREDENTIALS = (".env", "kaggle.json", "conf/secrets.yaml")
TRIAL = """
import glob, importlib, os, pathlib, sqlite3, subprocess, sys
import outer, shared
from space import one

open("at-import.txt").read()

def fit(trial):
    exec(trial.params["code"])
"""


class Node:
    """One runner, and a master that accepts what is declared."""

    def __init__(self, base, runners):
        self.folder, self._runners = base / "project", runners
        self._base, self.files, self.direct = base, {}, set()
        write_files_in(base / "code", {"t.py": TRIAL})
        write_files_in(self.folder, {"t.py": TRIAL, "at-import.txt": "1"})

    async def call(self, call):
        self.files |= call.files if isinstance(call, FilesRead) else {}
        self.direct.update(call.libraries if isinstance(call, Imported) else ())
        return {} if isinstance(call, GetFilesRead) else None

    @contextlib.asynccontextmanager
    async def started(self):
        code = ProjectCode(self._base / "code", self.folder, writable=("cache",))
        stored = (FileRef("t.py", 0, ""),)
        bundle = Bundle(str(self.folder), 0, stored, (), None, writable=code.writable)
        project = NodeProject(code, None, None, ReadFiles(self, self.folder, bundle))
        order = SlotRequest("s", 1, 0, (), False, Preload.NOTHING, ({"function": "t:fit"},))
        self._runner = await self._runners.start(RunnerSetup(code), preload=order.preload)
        try:
            assert await self._runner.ask(Probe(order.descs)) is None
            await self._runner.usage.probed(order, project, self)
            yield
        finally:
            await self._runner.close()

    async def trial(self, code):
        """Returns the packages of its environment."""
        desc = {"function": "t:fit", "params": {"code": code}, "seed": 0, "data_seed": 0}
        keys = dict.fromkeys(("evaluates", "start_from_parent", "awaits_decision", "smoke"), False)
        job = Assignment("t", 0, desc, {}, timeout=None, **keys)
        (folder := self._base / f"trial-{os.urandom(4).hex()}").mkdir()
        self._runner.usage.begin_trial()
        self._runner.send(RunTrial(job, folder, folder))
        while not isinstance(ended := await self._runner.receive(), Ended):
            pass
        assert ended.outcome.error is None
        await self._runner.usage.check(before_saving=True)
        return self._runner.usage.environment.packages


@pytest.fixture
def node(tmp_path):
    write_files_in(tmp_path / "site", LIBRARIES)
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    with (
        contextlib.closing(Scratch(tmp_path / "scratch")) as scratch,
        contextlib.closing(Runners(scratch, variables)) as runners,
    ):
        yield Node(tmp_path, runners)


def test_a_trial_has_the_libraries_of_the_import_and_its_own(node, tmp_path):
    async def trials():
        async with node.started():
            site = str(tmp_path / "site")
            assert node.direct == {Library(n, "1", site) for n in ("outer", "shared", "space-one")}
            first = await node.trial("subprocess.run([sys.executable, '-c', 'import lazy'])")
            second = await node.trial("import space.two")
            return first, second, await node.trial("")

    first, second, third = asyncio.run(trials())
    assert first.keys() - third.keys() == {"lazy"}
    assert second.keys() - third.keys() == {"space-two"}
    assert {"outer", "inner", "space-one"} <= third.keys()
    assert "types-outer" not in third
    assert "lazy" in {library.name for library in node.direct}


def test_what_any_program_reads_is_an_input_unless_the_trial_wrote_it(node, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_MAX_NOTES_BYTES", 100)
    names = (
        "plain.txt",
        "sub/cat.txt",
        "set/a.csv",
        "set/b.txt",
        "own.txt",
        "shell.txt",
        "log.txt",
    )
    others = ("unread.txt", "cache/c.txt", "run/.reports", "run/r.txt", "README.md", "data.db")
    write_files_in(node.folder, dict.fromkeys((*names, *others), ""))
    write_files_in(node.folder, {"main.py": "", "own.egg-info/PKG-INFO": "Name: own\nVersion: 1"})
    write_files_in(node.folder, dict.fromkeys((*CREDENTIALS, "passwords.txt", "job.out"), ""))
    write_files_in(tmp_path, {"elsewhere/far.txt": ""})
    (node.folder / "linked").symlink_to(tmp_path / "elsewhere")
    ways = [
        f"open({str(node.folder / 'plain.txt')!r}).read()",
        "os.system('cd sub; cat cat.txt ../README.md ../job.out')",
        f"[open(name).read() for name in {(*CREDENTIALS, 'passwords.txt')}]",
        "[open(name).read() for name in glob.glob('set/*.csv')]",
        "pathlib.Path('linked/far.txt').resolve().read_text()",
        "sqlite3.connect('data.db').execute('create table t (x)')",
        "open('own.txt', 'w').write('1'); open('own.txt').read()",
        "os.system('echo 1 > shell.txt'); open('shell.txt').read(); os.system('cat shell.txt')",
        "print(1, file=open('log.txt', 'a'))",
        "open('cache/c.txt').read(); open('run/r.txt').read()",
        "import importlib.metadata; importlib.metadata.version('own')",
        "import linecache; linecache.getline('main.py', 1)",
    ]

    async def trials():
        async with node.started():
            for way in ways:
                await node.trial(way)

    asyncio.run(trials())
    read = {"plain.txt", "sub/cat.txt", "set/a.csv", "set/*.csv", "linked/far.txt", "data.db"}
    assert node.files.keys() == {"at-import.txt", "passwords.txt", *read}


def test_a_files_imports_are_found_wherever_they_stand(tmp_path):
    source = "import a.b as c\nfrom . import own\nclass K:\n def f():\n  from d.e import f, g"
    (file := tmp_path / "m.py").write_text(source)
    assert usage._imports_in(file) == {"a", "a.b", "d", "d.e", "d.e.f", "d.e.g"}


def test_what_git_reads_for_a_logger_is_no_input(node, tmp_path):
    write_files_in(node.folder, {"todo.txt": "1", "rows.csv": "1", "rows.bin": "\0"})
    git = "git init -q && git add todo.txt && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(git, shell=True, cwd=node.folder, check=True)
    (node.folder / "todo.txt").write_text("2")

    async def trial():
        async with node.started():
            await node.trial(
                "os.system('git status; git diff; cat rows.bin'); open('rows.csv').read()"
            )

    asyncio.run(trial())
    assert node.files.keys() == {"at-import.txt", "rows.csv", "rows.bin"}
    assert not list(tmp_path.glob("trial-*/.git"))


@pytest.mark.parametrize("edited", ["at-import.txt", "set/a.csv", "set/new.csv"])
def test_an_edit_is_noticed_and_a_touch_is_none(node, edited):
    write_files_in(node.folder, {"set/a.csv": "1"})

    async def trials():
        async with node.started():
            await node.trial(read := "[open(name).read() for name in glob.glob('set/*.csv')]")
            write_files_in(node.folder, {"set/a.csv": "1", "set/notes.txt": ""})
            await node.trial(read)
            write_files_in(node.folder, {edited: "2"})
            with pytest.raises(Edited, match=edited.replace("new", r"\*")):
                await node.trial(read)

    asyncio.run(trials())


def test_a_relative_import_of_the_function_runs_no_top_level_module_of_that_name(node, tmp_path):
    marking = f"open({str(tmp_path / 'ran')!r}, 'w')"
    stored = {"helper.py": marking, "kit/helper.py": "x = 1", "t.py": "from kit.own import fit"}
    stored["kit/own.py"] = "def fit(trial):\n    from .helper import x"
    write_files_in(tmp_path / "code", stored)

    async def trial():
        async with node.started():
            await node.trial("")

    asyncio.run(trial())
    assert not (tmp_path / "ran").exists()
