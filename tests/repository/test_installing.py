"""dasktrain as a user gets it, away from the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.harness import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_dasktrain_runs_the_project_that_init_writes(project, source):
    def call(*argv, cwd=project.base):
        return project.spawn(argv, cwd=cwd).ends()

    tree = project.base / "tree"
    shutil.copytree(
        ROOT / "dasktrain", tree / "dasktrain", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=tree)
        (target,) = (tree / "dist").glob("*.whl")
        assert "dasktrain/py.typed" in zipfile.ZipFile(target).namelist()
    else:
        commit = (
            "git init -q && git add . && git -c user.name=test -c user.email=test commit -qm all"
        )
        subprocess.run(commit, shell=True, cwd=tree, check=True)
        target = f"git+file://{tree}"

    # The new environment borrows our dependencies, but not our .pth file for the checkout.
    venv = project.base / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    call(venv / "bin" / "python", "-m", "pip", "install", *offline, target)
    shutil.rmtree(tree)
    assert str(venv) in call(venv / "bin" / "python", "-c", "import dasktrain; print(dasktrain)")

    project.env["PATH"] = "/usr/bin:/bin"  # the environment is not activated
    call(venv / "bin" / "dasktrain", "init", "p")
    said = call(venv / "bin" / "dasktrain", "run", "p/pipeline.yaml")
    assert float(re.search(r"test_accuracy=([\d.]+)", said)[1]) > 0.9
    assert "exists already" in project.cli("init", "p", status=2)


def test_the_digits_example_reaches_095_on_the_test_set(project):
    project.copy("examples/digits")
    assert "search: 24 trials by gp" in project.cli("check", project.file)
    project.run()
    assert project.open()["test"].best.performance["test_accuracy"] >= 0.95
