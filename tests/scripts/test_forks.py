"""A script that is forked from a template behaves as under `python train.py`."""

import json
import os
import re
import signal
import socket

import pytest

from dasktrain.project.code import ProjectCode
from dasktrain.scripts.forks.imports import preloading
from dasktrain.scripts.forks.template import Fork, Template
from dasktrain.scripts.hooks.template import SOCKET
from tests.harness import write_files_in
from tests.machines import allowing


def planned(tmp_path, line, files, *, trains=False):
    write_files_in(tmp_path, files)
    plan = preloading(line.split(), ProjectCode(tmp_path, tmp_path, ("src",)), trains=trains)
    return plan and [each.module for each in plan.imports]


@pytest.mark.parametrize(
    ("source", "ahead"),
    [
        ('"""Doc."""\nimport os, torch\nfrom torch import nn\nx = 1\nimport yaml', ["os", "torch", "torch"]),
        ("import os\nos.environ['A'] = '1'\nimport torch", ["os"]),
        ("import numpy\nimport comet_ml\nimport torch", ["numpy"]),
        ("import listing\nimport torch", ["numpy", "torch"]),
        ("import setting\nimport torch", ["os"]),
        ("from package import setting\nimport torch", ["yaml", "os"]),
        ("import package.setting\nimport torch", ["yaml", "os"]),
        ("import in_src\nimport torch", ["PIL", "torch"]),
        ("import train\nimport torch", ["torch"]),
        ("from . import listing\nimport torch", []),
        ("import torch\n)", []),
    ],
)  # fmt: skip
def test_only_the_first_imports_of_known_libraries_run_ahead(tmp_path, source, ahead):
    setting = "import os\nos.environ['A'] = '1'"
    files = {"listing.py": "import numpy", "setting.py": setting, "src/in_src.py": "import PIL"}
    files |= {"package/__init__.py": "import yaml", "package/setting.py": setting}
    assert planned(tmp_path, "python train.py", files | {"train.py": source}) == ahead


@pytest.mark.parametrize(
    ("line", "is_forked"),
    [
        ("python3 -u train.py --lr {params.lr}", True),
        ("python -m train", True),
        ("python -m package", True),
        ("python -m package.__main__", True),
        ("python -m torch.distributed.run train.py", False),
        ("python -I train.py", False),
        ("python -S train.py", False),
        ("python {params.script}.py", False),
        ("python missing.py", False),
        ("/usr/bin/python3 train.py", False),
        ("env A=1 python train.py", False),
        ("torchrun train.py", False),
        ("python", False),
    ],
)
def test_only_a_script_of_the_project_in_this_python_is_forked(tmp_path, line, is_forked):
    files = {"train.py": "import torch", "package/__init__.py": "", "package/__main__.py": "import torch"}  # fmt: skip
    assert planned(tmp_path, line, files) == (["torch"] if is_forked else None)


def test_the_optimizers_imports_wait_if_the_project_may_set_their_variables(tmp_path):
    files = {"train.py": "import torch"}
    assert planned(tmp_path, "python train.py", files, trains=True) == ["torch", "torch._dynamo"]
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"):
        files["setting.py"] = f"os.environ['{name}'] = 'here'"
        assert planned(tmp_path, "python train.py", files, trains=True) == ["torch"]


OBSERVER = """
    import argparse, atexit, hashlib, json, os, random, signal, subprocess, sys, threading, time
    import traceback
    import numpy.random
    import torch

    is_forked = "torch._dynamo" in sys.modules
    os.environ["SET_BEFORE"] = "yes"
    import late

    parser = argparse.ArgumentParser()
    parser.add_argument("--x")
    end = parser.parse_args().x
    unseeded = [random.random(), numpy.random.random(), torch.rand(1).item()]
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(5):
        model(torch.rand(8, 4) + numpy.random.random() + random.random()).sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")
    main, here = sys.modules["__main__"], os.getcwd()
    own = ("DASKTRAIN_", "PET_MASTER_PORT", "_")
    seen = {
        "argv": [sys.argv, sys.orig_argv[1:]],
        "main": [__name__, __file__, __package__, type(__loader__).__name__, __spec__ and __spec__.name],
        "is_main": vars(main) is globals(),
        "path": sys.path,
        "variables": {k: v for k, v in os.environ.items() if not k.startswith(own)},
        "late": late.SEEN,
        "frames": len(traceback.extract_stack()),
        "handlers": [str(signal.getsignal(n)) for n in range(1, 32)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "streams": [(s.encoding, s.line_buffering, s.seekable()) for s in (sys.stdout, sys.stderr)],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": [torch.get_num_threads(), threading.active_count()],
        "weights": hashlib.sha256(open("model.pt", "rb").read()).hexdigest(),
    }
    print("seen", json.dumps(seen).replace(here, "HERE"))
    print("unseeded", json.dumps([is_forked, *unseeded]))
    print("val_loss: 1")
    atexit.register(print, "said: the exit handler")
    threading.Timer(0.05, print, ["said: a thread"]).start()
    subprocess.Popen(["sh", "-c", "sleep 0.2; echo said: an orphan"])
    if end == "exits":
        sys.exit(3)
    if end == "raises":
        raise ValueError("on purpose")
    if end == "is killed":
        time.sleep(0.4)
        os.kill(os.getpid(), signal.SIGUSR1)
    if end == "handles":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("said: terminated"))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
"""
ENDS = ["returns", "exits", "raises", "is killed", "handles", "returns too"]


def search(name, line, values):
    step = {"name": name, "type": "search", "command": {"run": line, "model": "model.pt"}}
    step |= {"sampler": "grid", "space": {"params.x": {"choice": values}}, "retries": 0}
    return step | {"objectives": {"val_loss": "min"}, "keep": "all"}


def log_of(record):
    return (record.folder / "log.txt").read_text()


def line_of(record, start):
    return json.loads(re.search(f"^{start} (.*)", log_of(record), re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("script", "way", "ends"),
    [
        ("train.py", "overlay", ENDS),
        ("train.py", "links", ENDS[::5]),
        ("-m train", "links and Landlock", ENDS[::5]),
    ],
)
def test_a_fork_does_what_a_new_python_does(project, script, way, ends):
    project.write("train.py", OBSERVER)
    project.write("late.py", "import os\nSEEN = os.environ['SET_BEFORE']")
    project.pipeline(
        search("forked", f"python {script}", ends), search("plain", f"env python {script}", ends)
    )
    project.run(cpus=1, prefix=allowing(project, way))
    run, unseeded = project.open(), []
    for forked, plain in zip(run["forked"].records, run["plain"].records, strict=True):
        assert line_of(forked, "seen") == line_of(plain, "seen")
        assert [line_of(each, "unseeded")[0] for each in (forked, plain)] == [True, False]
        unseeded += line_of(forked, "unseeded")[1:]
        said = [sorted(re.findall("said: [a-z ]*", log_of(each))) for each in (forked, plain)]
        assert said[0] == said[1] != []
        assert forked.status == plain.status
        if forked.status != "finished":
            assert forked.message.splitlines()[0] == plain.message.splitlines()[0]
    assert len(set(unseeded)) == len(unseeded)
    if ends == ENDS:
        messages = [record.message or "" for record in run["forked"].records]
        assert "3" in messages[1]
        assert "on purpose" in messages[2]
        assert signal.SIGUSR1.name in messages[3]
    project.assert_no_process_is_left()


def library(project, name, source):
    """Install a stand-in for a library whose import may run ahead."""
    (folder := project.base / "site-packages").mkdir(exist_ok=True)
    write_files_in(folder, {f"{name}.py": source})
    project.env["PYTHONPATH"] = str(folder)


def test_an_import_that_a_fork_cannot_copy_is_left_to_the_script(project):
    library(project, "einops", "import os\nPID = os.getpid()\nprint('einops is here')")
    library(
        project,
        "timm",
        "import os, threading, time\nPID = os.getpid()\n"
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    )
    project.write(
        "train.py",
        """
        import os, einops, timm
        print("pids", [int(each.PID == os.getpid()) for each in (einops, timm)])
        open("model.pt", "w").close()
        print("val_loss: 1")
        """,
    )
    project.pipeline(search("s", "python train.py", [1, 2]))
    project.run(cpus=1)
    records = project.open()["s"].records
    assert [line_of(each, "pids") for each in records] == [[0, 1]] * 2
    assert all(log_of(each).count("einops is here") == 1 for each in records)
    assert "importing timm started a thread" in log_of(records[0])


def test_a_library_gets_the_projects_module_of_a_standard_name(project):
    library(project, "einops", "import colorsys")
    project.write("colorsys.py", "import sys\nX = sys.argv[1]")
    project.write(
        "train.py",
        "import einops\nopen('model.pt', 'w').close()\nprint('val_loss:', einops.colorsys.X[-1])",
    )
    project.pipeline(search("s", "python train.py", [1, 2]))
    project.run(cpus=1)
    assert [each.performance["val_loss"] for each in project.open()["s"].records] == [1, 2]


def test_a_librarys_own_generator_differs_between_forks(project):
    library(project, "einops", "import random\nOWN, FIXED = random.Random(), random.Random(1)")
    project.write(
        "train.py",
        """
        import einops
        print("drawn", [einops.OWN.random(), einops.FIXED.random()])
        open("model.pt", "w").close()
        print("val_loss: 1")
        """,
    )
    project.pipeline(search("s", "python train.py", [1, 2]))
    project.run(cpus=1)
    first, second = (line_of(each, "drawn") for each in project.open()["s"].records)
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_a_librarys_reference_to_open_is_watched_for_the_metrics_file(project):
    library(project, "einops", "OPEN = open")
    project.write(
        "train.py",
        """
        import einops
        assert einops.OPEN is open
        open("model.pt", "w").close()
        open("log.csv", "w").write("val_loss\\n1\\n")
        """,
    )
    step = search("s", "python train.py", [1])
    project.pipeline(step | {"command": step["command"] | {"metrics_file": "log.csv"}})
    project.run(cpus=1)
    assert project.open()["s"].best.performance == {"val_loss": 1}


def test_a_template_that_fails_never_runs_the_script(project):
    library(project, "einops", "import socket\nsocket.socket = None")
    project.write(
        "train.py",
        f"""
        import sys, einops
        print(sys.argv[1:], file=open({str(project.base / "starts")!r}, "a"))
        open("model.pt", "w").close()
        print("val_loss: 1")
        """,
    )
    project.pipeline(search("s", "python train.py", [1]))
    project.run(cpus=1)
    assert (project.base / "starts").read_text() == "['--x=1']\n"
    assert "TypeError" in log_of(project.open()["s"].best)


def test_a_fork_that_has_been_closed_still_answers(tmp_path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / SOCKET))
        server.listen()
        template = Template(os.getpid(), tmp_path, ["python", "t.py"], {}, b"")
        fork = Fork(template, template.words, tmp_path, {}, tmp_path / "output")
        with server.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(b"7\n8 9\n7 768\n")
    assert fork.descendants() == []
    fork.close()
    assert (fork.descendants(), fork.exit_code(), fork.ended_orphans()) == ([], 3, [(8, -9)])


def test_a_killed_template_costs_one_attempt(project):
    library(project, "einops", "")
    project.write(
        "train.py",
        f"""
        import os, signal, time, einops
        if not os.path.exists(marker := {str(project.base / "killed")!r}):
            open(marker, "w").close()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(99)
        open("model.pt", "w").close()
        print("val_loss: 1")
        """,
    )
    project.pipeline(search("s", "python train.py", [1, 2]) | {"retries": 1})
    project.run(cpus=1)
    records = project.open()["s"].records
    assert [(each.status, each.attempts) for each in records] == [("finished", 2), ("finished", 1)]
    project.assert_no_process_is_left()
