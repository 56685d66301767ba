"""dasktrain on the oldest versions that pyproject.toml allows. `make oldest` installs and runs it.

Run as a module, it prints those versions. torch is left out, since its old builds are gigabytes.
"""

import os
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.harness import ROOT


def lower_bounds():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return {
        each.name: next(bound.version for bound in each.specifier if bound.operator == ">=")
        for each in map(Requirement, listed)
        if each.name != "torch"
    }


@pytest.fixture
def old(project):
    project.env["PYTHONPATH"] = os.environ["DASKTRAIN_OLDEST"]
    return project


def test_the_lower_bounds_are_what_is_installed(old):
    code = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    found = old.spawn([sys.executable, "-c", code, *lower_bounds()]).ends().split()
    assert list(map(Version, found)) == list(map(Version, lower_bounds().values()))


def test_the_commands_work(old):
    assert "resume" in old.cli("--help")
    assert "--redo" in old.cli("run", "--help")
    for command in ("run", "check", "status", "worker"):
        assert "Missing argument" in old.cli(command, status=2)
    assert "Invalid value for '--cpus'" in old.cli("run", "p", "--cpus", "x", status=2)
    old.cli("init", old.folder)
    for number in range(200):
        old.write(f"many/{number}", "")
    more = (
        "files=[many]",
        "backup=../backup",
        "steps.search.sampler=tpe",
        "steps.search.trials=12",
    )
    assert "backup to" not in old.run(*(f"--set={each}" for each in more))
    for command in (("status",), ("logs",), ("report",), ("resume",)):
        old.cli(*command, old.out)
    assert "finished" in old.cli("ls", old.out.parent)
    assert "definitions" in old.cli("schema")
    code = f"import dasktrain; print(len(dasktrain.open_run('{old.out}').dataframe()) > 12)"
    assert old.spawn([sys.executable, "-c", code]).ends().strip() == "True"


def test_tables_and_images_train(old):
    from PIL import Image

    old.copy("examples/csv")
    old.run("--smoke")
    for number in range(10):
        (folder := old.folder / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 20 * number).save(folder / f"{number}.png")
    data = {"type": "images", "path": "images"}
    old.pipeline({"name": "fit", "type": "train", "model": "cnn", "data": data})
    old.run("--smoke")


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in lower_bounds().items()))
