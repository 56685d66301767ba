"""The only module that imports MLflow. No master imports it, as it sets environment variables."""

from __future__ import annotations

import os

os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # A request whose answer is lost may have made a run, so only the sender may repeat one.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

__all__ = ["Metric", "MlflowClient", "MlflowException", "Param", "Run", "RunTag", "explain"]

_CREDENTIALS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")
_MAX_LETTERS = 300


def explain(error: BaseException) -> str:
    """One line on why a request has failed, without the credentials that it may quote."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    text = str(error) or type(error).__name__
    for name in _CREDENTIALS:
        for word in os.environ.get(name, "").split():
            text = text.replace(word, "***").replace(repr(word)[1:-1], "***")
    return " ".join(text.split())[:_MAX_LETTERS]
