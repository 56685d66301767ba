import contextlib
import os
import secrets

import pytest

from tests.harness import Project
from tests.views.tracking.server import Door, Server


@pytest.fixture(autouse=True)
def no_account_of_the_user(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith("MLFLOW_TRACKING_") or name == "MLFLOW_EXPERIMENT_NAME":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("mlflow"))) as project:
        yield Server(project)


@pytest.fixture
def door(server):
    with contextlib.closing(Door(server)) as made:
        yield made


@pytest.fixture
def name():
    """A pipeline's name, and so an experiment, that no other test has."""
    return f"test-{secrets.token_hex(4)}"
