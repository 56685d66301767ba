import pytest


@pytest.fixture
def scripts(project, gates):
    project.copy("tests/sample_projects/scripts")
    return project
