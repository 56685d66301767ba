"""The project's packages and files look to a trial as they do to a script."""

import json
import sys

from tests.harness import write_files_in
from tests.machines import start_on_a_far_node

FILES = {
    "pkg/__init__.py": "",
    "pkg/a.py": "from . import b\nNAME = 'a' + b.NAME\nclass Thing: pass\ndef double(x): return 2 * x",
    "pkg/b.py": "NAME = 'b'",
    "pkg/sub/__init__.py": "",
    "pkg/sub/c.py": "from ..b import NAME",
    "pkg/table.txt": "package data",
    "spaced/d.py": "NAME = 'd'",
    "spaced/f.py": "NAME = __name__",
    "lib/e.py": "NAME = 'e'",
    "tool.py": "import pkg.a, sys, os\nprint(pkg.a.NAME, __name__, os.path.relpath(__file__), sys.argv[1:])",
    "data/x.txt": "x",
    "data/deep/y.txt": "y",
    "run.sh": "#!/bin/sh\ncat data/x.txt",
}
QUESTIONS = """
    import argparse, glob, importlib, importlib.resources, importlib.util, inspect, json
    import multiprocessing, os, pickle, pkgutil, runpy, subprocess, sys, traceback
    from pathlib import Path

    HERE = Path(__file__).resolve().parent

    def from_path(path):
        spec = importlib.util.spec_from_file_location("loose", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.NAME

    def in_pool(method):
        import pkg.a
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(pkg.a.double, [2])

    def printed(*command):
        return subprocess.check_output(command, text=True)

    def answers():
        import pkg.a, pkg.sub.c, spaced.d
        sys.path.insert(0, str(HERE / "lib"))
        import e
        resources = importlib.resources.files("pkg")
        return {
            "imports": [pkg.a.NAME, pkg.sub.c.NAME, spaced.d.NAME, e.NAME],
            "paths": [os.path.relpath(p) for p in (pkg.a.__file__, *pkg.__path__, *spaced.__path__)],
            "iter_modules": [(m.name, m.ispkg) for m in pkgutil.iter_modules(pkg.__path__)],
            "walk_packages": [m.name for m in pkgutil.walk_packages(pkg.__path__, "pkg.")],
            "top_level": [m.name for m in pkgutil.iter_modules([str(HERE)])],
            "finders": [os.path.relpath(m.module_finder.path) for m in pkgutil.iter_modules(pkg.__path__)],
            "get_data": pkgutil.get_data("pkg", "table.txt").decode(),
            "resources": (resources / "table.txt").read_text(),
            "resource_names": sorted(p.name for p in resources.iterdir() if p.name != "__pycache__"),
            "find_spec": [os.path.relpath(importlib.util.find_spec("pkg.b").origin), importlib.util.find_spec("pkg.z")],
            "reload": importlib.reload(pkg.a).NAME,
            "source": inspect.getsource(pkg.a.double),
            "pickle": type(pickle.loads(pickle.dumps(pkg.a.Thing()))).__qualname__,
            "from_path": from_path(HERE / "pkg" / "b.py"),
            "runpy": [runpy.run_path("pkg/b.py")["NAME"], runpy.run_module("spaced.f")["NAME"]],
            "glob": sorted(glob.glob("data/**/*.txt", recursive=True) + glob.glob("pkg/*.py")),
            "beside": (HERE / "data" / "x.txt").read_text(),
            "cwd": Path.cwd() == HERE,
            "script": printed(sys.executable, "tool.py", "a b"),
            "module": printed(sys.executable, "-m", "tool"),
            "shell_script": printed("./run.sh"),
            "pools": [in_pool(method) for method in ("fork", "spawn", "forkserver")],
            "arguments": vars(argparse.ArgumentParser().parse_args()),
            "stdout": [sys.stdout.fileno(), sys.stdout.name, sys.stdout.mode, sys.stdout.isatty()],
        }

    def ask(trial):
        (trial.folder / "answers.json").write_text(json.dumps(answers()))

    if __name__ == "__main__":
        print(json.dumps(answers()))
"""


def test_a_trial_finds_code_and_files_as_a_script_does_here_and_on_a_far_node(project):
    write_files_in(project.folder, FILES)
    (project.folder / "run.sh").chmod(0o755)
    project.write("questions.py", QUESTIONS)
    step = {"name": "ask", "type": "train", "function": "questions:ask"}
    project.pipeline(step, files=["data", "pkg/table.txt", "run.sh"])
    expected = json.loads(project.spawn([sys.executable, "questions.py"], project.folder).ends())
    assert expected["walk_packages"] == ["pkg.a", "pkg.b", "pkg.sub", "pkg.sub.c"]

    def answers():
        return json.loads((project.open()["ask"].best.folder / "answers.json").read_text())

    assert "leaves out" not in project.run()
    assert answers() == expected
    project.out = project.out.with_name("far")
    for process in start_on_a_far_node(project):
        process.ends()
    assert project.open()["ask"].best.host == "far"
    assert answers() == expected
