"""The `track` key."""

import pytest

from dasktrain.errors import InputError
from dasktrain.spec.document import Document
from dasktrain.spec.load.overrides import apply_overrides
from dasktrain.spec.planning.changes import changes
from tests.core.simulation import inputs_of, pipeline, search


@pytest.mark.parametrize(
    ("track", "advice"),
    [
        ({"mlflow": "https://me:hunter2@localhost"}, "MLFLOW_TRACKING_PASSWORD"),
        ({"mlflow": "https://me:hunter2/@localhost"}, "MLFLOW_TRACKING_PASSWORD"),
        ({"mlflow": "https://localhost/?token=hunter2"}, "MLFLOW_TRACKING_TOKEN"),
        ({"mlflow": "postgresql://me:hunter2@localhost/db"}, "MLFLOW_TRACKING_PASSWORD"),
        ({"mlflow": "http://me:hunter2"}, "the address of an MLflow server"),
        ({"mlflow": "sqlite:///mlflow.db"}, "the address of an MLflow server"),
        ({"mlflow": "localhost:5000"}, "the address of an MLflow server"),
        ({"mlfow": "https://me:hunter2@localhost"}, 'did you mean "mlflow"'),
        ("https://me:hunter2@localhost", "{mlflow: URI}"),
    ],
)
def test_a_wrong_address_is_refused_and_not_repeated(track, advice):
    with pytest.raises(InputError, match=advice) as caught:
        inputs_of(pipeline(search(), track=track))
    assert "hunter2" not in str(caught.value)


def test_a_flag_with_a_credential_is_not_repeated(fixed):
    said = fixed.run("--set", "track.mlflow=https://me:hunter2@localhost", status=2)
    assert "--set track.mlflow: track.mlflow: must hold no user" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    "override",
    [
        "track.mlflow:https://me:hunter2@localhost",
        "track={mlflow: https://me:hunter2@localhost",
        "track={mlflow:https://me:hunter2@localhost}",
        "track..mlflow=https://me:hunter2@localhost",
    ],
)
def test_a_malformed_flag_with_a_credential_is_not_repeated(override):
    with pytest.raises(InputError, match=r"^--set track") as caught:
        apply_overrides(Document("the pipeline", {}), [override])
    assert "hunter2" not in str(caught.value)


def test_it_changes_no_result():
    tracked = inputs_of(pipeline(search(), track={"mlflow": "http://localhost:5000"}))
    assert changes(inputs_of(pipeline(search())).plans, tracked.plans) == []
