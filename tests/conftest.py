import contextlib
import fcntl
import os

import pytest

pytest.register_assert_rewrite("tests.harness", "tests.stock_dask")

from tests.gates import Gates  # noqa: E402
from tests.harness import Project  # noqa: E402

_STARTING_PROCESSES = {"project", "undisturbed", "browser", "server", "ended_run", "done", "folder"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark each test whose fixtures start processes as a system test, unless it is `quick`."""
    for item in items:
        if _STARTING_PROCESSES & set(item.fixturenames) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.system)


@pytest.fixture(scope="session", autouse=True)
def _own_registry(tmp_path_factory):
    """Keeps the runs that no `Project` starts out of the user's `ls --all` too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """A short temporary folder. The path of pytest's own is too long for a Unix socket in it."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as made:
        yield made


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The folder of a local run of the fixed pipeline, on one slot. Tests only read it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with (shared / "undisturbed.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "undisturbed").exists():
            with contextlib.closing(Project(shared / "undisturbed")) as made:
                made.copy("tests/sample_projects/fixed")
                made.run(cpus=1)
    return shared / "undisturbed" / "runs" / "run"


@pytest.fixture
def fixed(project):
    project.copy("tests/sample_projects/fixed")
    return project


@pytest.fixture
def functions(project):
    """A project with `trials.py`, whose gates are in `functions.gates`."""
    project.copy("tests/sample_projects/functions")
    project.gates = project.base / "gates"
    project.gates.mkdir()
    project.env["GATES"] = str(project.gates)
    return project


@pytest.fixture
def gates(project):
    return Gates(project)
