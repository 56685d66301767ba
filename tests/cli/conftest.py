import contextlib

import pytest

from tests.harness import Project

AWKWARD = ["[red]x[/red]", "<script>", "=1+1", "\x1b[31mred"]

# Each trial waits at epoch 2 for a file, so that a test can look at a run that stands still.
GATED = """
    import ctypes, pathlib, subprocess, time

    def train(trial):
        if trial.id == 1:
            raise ValueError("[bold]broken[/bold] \\x1b[2J")
        print("from python", trial.id)
        ctypes.CDLL(None).puts(b"from C")
        subprocess.run(["sh", "-c", "echo from a child >&2"])
        for epoch in (1, 2):
            trial.report({"loss": trial.id + 1 / epoch})
        while trial.id and not pathlib.Path(f"open/{trial.id}").exists():
            time.sleep(0.02)
        print("last words", trial.id)
"""


def _search(function, values):
    return {
        "name": "search",
        "type": "search",
        "function": function,
        "sampler": "grid",
        "space": {"params.x": {"choice": values}},
        "objectives": {"loss": "min"},
    }


@pytest.fixture
def gated(project):
    """Trial 0 finishes, 1 fails, and 2 and 3 wait for `open/2` and `open/3` in the project."""
    project.write("work.py", GATED)
    project.pipeline(
        _search("work:train", AWKWARD),
        {"name": "[b]again", "type": "train"},
        name="gated",
        writable=["open"],
    )
    return project


@pytest.fixture(scope="session")
def ended_run(tmp_path_factory):
    """A finished run, full of text that looks like markup. Tests only read it."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("ended"))) as project:
        code = """
            import sys

            def train(trial):
                sys.stdout.buffer.write(b"\\r10%\\r100%\\r\\n\\nbad \\xff byte\\n")
                print(trial.params["x"], end="")
                if trial.id == 4:
                    raise SystemError("\\n=cmd() \\x1b[2J")
                return {"loss": trial.id, "=sum": 1}
        """
        project.write("work.py", code)
        project.pipeline(_search("work:train", [*AWKWARD, "fails"]) | {"keep": "all"}, name="odd")
        project.run(cpus=1)
    return project.out
