"""The top-level keys `env` and `secrets`: environment variables for every trial."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from dasktrain.spec.schema.settings import refuse

_SET_FOR_EACH_TRIAL = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE"
    r"|MASTER_(ADDR|PORT)"
)


def _check_name(name: Any, *below: str | int) -> None:
    """The errors do not repeat the name, which may be a secret's value, given by mistake."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise refuse("must be only the name of an environment variable, as in HF_TOKEN", *below)
    if _SET_FOR_EACH_TRIAL.fullmatch(name):
        raise refuse("is set for each trial; use a step's resources, or --gpu-ids", *below)


def _as_text(env: Any) -> Any:
    if not isinstance(env, dict):
        raise refuse("must be a mapping, as in {NAME: text}")
    for name, value in env.items():
        _check_name(name, name)
        if type(value) not in (str, int):
            raise refuse("must be text; put it in quotes", name)
        if "\0" in str(value) or len(str(value).encode(errors="replace")) > 100_000:
            raise refuse("must have no NUL and at most 100,000 bytes, as a variable", name)
    return {name: str(value) for name, value in env.items()}


def _names(secrets: Any) -> Any:
    if not isinstance(secrets, list):
        raise refuse("must be a list of names, as in [HF_TOKEN]; export their values")
    for position, name in enumerate(secrets):
        _check_name(name, position)
    return secrets


Env = Annotated[dict[str, str], BeforeValidator(_as_text)]
SecretNames = Annotated[list[str], BeforeValidator(_names)]
