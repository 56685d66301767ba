"""The `track` key, which names the server that a run's trials are sent to."""

from __future__ import annotations

import importlib.util
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, model_validator

from dasktrain.errors import InputError
from dasktrain.spec.schema.settings import Settings


def server_address(uri: str) -> str:
    """Validate an MLflow server's URI. Errors never quote it, since it may hold a credential."""
    if any(mark in uri for mark in "@?#;"):
        raise ValueError(
            "must hold no user, password or query, since a run stores no credential; set "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"
        )
    problem = "must be the address of an MLflow server, such as http://localhost:5000"
    try:
        parts = urlsplit(uri)
        is_server = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        raise ValueError(problem) from None
    if not is_server or not uri.isprintable() or " " in uri:
        raise ValueError(problem)
    return uri


class Track(Settings):
    mlflow: Annotated[str, AfterValidator(server_address)]

    @model_validator(mode="before")
    @classmethod
    def _mapping(cls, value: Any) -> Any:
        if not isinstance(value, dict):  # pydantic's message would quote a possible credential
            raise ValueError("must be a mapping, as in {mlflow: URI}")
        return value


def require_mlflow() -> None:
    """Raise `InputError` unless MLflow's client is installed, without importing it."""
    if importlib.util.find_spec("mlflow") is None:
        raise InputError("track needs MLflow's client; run `pip install 'dasktrain[mlflow]'`")
